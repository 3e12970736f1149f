"""Reads flashloss's environment variables, and acts on FLASHLOSS_ENABLE and FLASHLOSS_REPORT.

Every `import torch` runs this, so it stays outside the package.
"""

import atexit
import importlib
import os
import re
import sys
import warnings
from collections.abc import Callable
from typing import TypeVar

_Value = TypeVar("_Value")

DEVICES = ("cuda", "cpu")
INTEGRATIONS = ("transformers", "trl")
"""Each is a module of `flashloss.integrations`, a word of FLASHLOSS_ENABLE and a key of `stats`."""

_SWITCH = {
    **dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True),
    **dict.fromkeys(("0", "false", "f", "no", "n", "off"), False),
}
_MEANINGS = {
    **{word: ("cuda",) if is_on else () for word, is_on in _SWITCH.items()},
    "all": ("cuda", *INTEGRATIONS),
    **{name: (name,) for name in (*DEVICES, *INTEGRATIONS)},
}
# Names the process that was asked for a report. Its children inherit the request.
_REPORTER = "_FLASHLOSS_REPORTER"


def _read(variable: str, meaning: Callable[[str], _Value], expected: str) -> _Value | None:
    """The meaning of a variable's words, in lower case and joined by commas. None if it has none.

    Quotes and brackets arrive from env files and YAML, which no shell has unwrapped.
    """
    text = os.environ.get(variable, "")
    words = ",".join(re.findall(r"""[^\s,;'"\[\]]+""", text.lower()))
    try:
        return None if words in ("", "none") else meaning(words)
    except (KeyError, ValueError):
        raise ValueError(f"{variable} is {text!r}, but must be {expected}") from None


def read_switch(variable: str) -> bool | None:
    return _read(variable, _SWITCH.__getitem__, "0 or 1, false or true, no or yes, or off or on")


def read_byte_count(variable: str) -> int | None:
    def count(digits: str) -> int:
        if not 0 <= int(digits) < 2**63:
            raise ValueError
        return int(digits)

    return _read(variable, count, "a number of bytes in digits alone, such as 4000000000")


def enable_from_environment() -> None:
    _arrange_report()
    names = _read(
        "FLASHLOSS_ENABLE",
        lambda words: [name for word in words.split(",") for name in _MEANINGS[word]],
        f"0, 1, all, or a list such as {','.join(DEVICES + INTEGRATIONS)}",
    )
    if not names:
        return

    try:
        import flashloss
    except ImportError as error:
        # torch must still import, and not least for the tools that would rebuild flashloss.
        warnings.warn(f"FLASHLOSS_ENABLE has no effect, because {error}", stacklevel=1)
        return

    # If it is flashloss that is importing torch, the package is still empty here. It calls this
    # function again as its last step.
    if hasattr(flashloss, "enable"):
        for name in names:
            if name in DEVICES:
                flashloss.enable(name)
            else:
                importlib.import_module(f"flashloss.integrations.{name}").enable()


def _arrange_report() -> None:
    if read_switch("FLASHLOSS_REPORT"):
        os.environ.setdefault(_REPORTER, str(os.getpid()))
        atexit.unregister(_print_report)
        atexit.register(_print_report)


def _print_report() -> None:
    flashloss = sys.modules.get("flashloss")
    lines = []
    for name, entry in flashloss.stats().items() if flashloss else ():
        left = entry["fallbacks"]
        if entry["fused"] or left:
            lines.append(f"  {name}: {entry['fused']} served, {sum(left.values())} left to stock")
            if name == "fuse_head":
                heads = sys.modules["flashloss._runtime.stats"].describe_heads()
                lines += [f"  {line}" for line in heads]
            else:
                lines += [f"    {count}: {reason}" for reason, count in left.items()]
    if not lines:
        # Data loaders and compilers start processes that import torch and compute no loss.
        if os.environ.get(_REPORTER) != str(os.getpid()):
            return
        is_on = flashloss and any(map(flashloss.is_enabled, DEVICES))
        hint = "" if is_on else " The override is off: FLASHLOSS_ENABLE=all turns it on."
        lines = [f"  No loss of stock code reached flashloss.{hint}"]
    rank = f", rank {os.environ['RANK']}" if "RANK" in os.environ else ""
    title = f"flashloss report ({os.path.basename(sys.argv[0])}{rank})"
    sys.stderr.write("\n".join([title, *lines, ""]))
