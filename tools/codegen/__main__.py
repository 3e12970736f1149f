"""python -m tools.codegen codegen.yaml --output DIRECTORY"""

import argparse
import sys
from pathlib import Path

from . import device_kernels, operators, overrides, pointwise
from .model import Manifest
from .parse import BadEntry, parse_manifest


def generate(manifest: Manifest) -> dict[str, str]:
    """The text of each generated file, by its path below the output directory."""
    writers = (operators.files, overrides.files, device_kernels.files, pointwise.files)
    return {path: text for files in writers for path, text in files(manifest).items()}


def write(files: dict[str, str], directory: Path) -> None:
    for path in directory.rglob("*"):
        is_source = path.suffix in (".h", ".cpp", ".cu")
        if is_source and path.relative_to(directory).as_posix() not in files:
            path.unlink()
    for name, text in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        # An untouched file is not compiled again.
        if not path.exists() or path.read_text() != text:
            path.write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    arguments = parser.parse_args()
    try:
        manifest = parse_manifest(arguments.manifest.read_text())
    except BadEntry as error:
        sys.exit(f"{arguments.manifest}: {error}")
    write(generate(manifest), arguments.output)


if __name__ == "__main__":
    main()
