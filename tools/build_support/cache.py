"""A compiler launcher that keeps object files from one install to the next.

pip's folders, for the source, the build and even nvcc, can be new each time. So an object is known
by the contents of its sources, by its flags and by its tools, and never by a path or a date.
"""

import argparse
import hashlib
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

LIMIT_BYTES = 500_000_000
_SEAL_BYTES = hashlib.sha256().digest_size


def digest(sources: Iterable[Path]) -> str:
    """Of the names and the contents of these files, and of all in these folders."""
    total = hashlib.sha256()
    for source in sources:
        for path in sorted(filter(Path.is_file, [source, *source.rglob("*")])):
            total.update(_seal(str(path.relative_to(source)), path.read_bytes()))
    return total.hexdigest()


def _seal(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(ascii(name).encode() + contents).digest()


def _fetch(entry: Path) -> bytes | None:
    try:
        stored = entry.read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        entry.touch()
    seal, contents = stored[:_SEAL_BYTES], stored[_SEAL_BYTES:]
    return contents if seal == _seal(entry.name, contents) else None


def _store(entry: Path, contents: bytes) -> None:
    """Then drops the entries that have been unused for longest. A torn one fails its seal."""
    with suppress(OSError):
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        entry.write_bytes(_seal(entry.name, contents) + contents)
        size = 0
        for path in sorted(entry.parent.iterdir(), key=lambda path: -path.stat().st_mtime_ns):
            size += path.stat().st_size
            if size > LIMIT_BYTES:
                path.unlink()


def compile_once(command: list[str], folder: Path, tools: str, sources: list[Path]) -> int:
    output, dependencies = (Path(command[command.index(flag) + 1]) for flag in ("-o", "-MF"))
    flags = [word for word in command if "/" not in word and word != "-isystem"]
    if any(flag.endswith("=native") for flag in flags):  # Machines can share a home folder.
        return subprocess.call(command)

    def current_entry() -> Path:
        return folder / _seal(repr([tools, flags, str(output), digest(sources)]), b"").hex()

    entry = current_entry()
    if contents := _fetch(entry):
        output.write_bytes(contents)
        # No such file exists, so a build folder that is kept asks again each time.
        dependencies.write_text(f"{output}: {output}.cached\n")
        return 0
    status = subprocess.call(command)
    if status == 0 and current_entry() == entry:  # A source may have been edited meanwhile.
        _store(entry, output.read_bytes())
    return status


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--tools", required=True, help="a digest of what is not in the sources")
    parser.add_argument("--sources", type=Path, nargs="+", required=True)
    parser.add_argument("--command", nargs=argparse.REMAINDER, required=True)
    sys.exit(compile_once(**vars(parser.parse_args())))
