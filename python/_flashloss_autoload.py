"""Acts on FLASHLOSS_ENABLE and FLASHLOSS_REPORT.

Every `import torch` runs this, so it stays outside the package.
"""

import atexit
import importlib
import os
import sys
import warnings

_DEVICES = ("cuda", "cpu")
_LIBRARIES = ("transformers", "trl")
_MEANINGS = {
    "": (),
    "0": (),
    "1": ("cuda",),
    "all": ("cuda", *_LIBRARIES),
    **{name: (name,) for name in (*_DEVICES, *_LIBRARIES)},
}
# Names the process that was asked for a report. Its children inherit the request.
_REPORTER = "_FLASHLOSS_REPORTER"


def enable_from_environment() -> None:
    _arrange_report()
    setting = os.environ.get("FLASHLOSS_ENABLE", "")
    try:
        names = [name for word in setting.split(",") for name in _MEANINGS[word.strip()]]
    except KeyError:
        raise ValueError(
            f"FLASHLOSS_ENABLE is {setting!r}, but must be 0, 1, all, or a list such as "
            "cuda,cpu,transformers,trl"
        ) from None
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
            if name in _DEVICES:
                flashloss.enable(name)
            else:
                importlib.import_module(f"flashloss.integrations.{name}").enable()


def _arrange_report() -> None:
    setting = os.environ.get("FLASHLOSS_REPORT", "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"FLASHLOSS_REPORT is {setting!r}, but must be 0 or 1")
    if setting == "1":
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
            lines += [f"    {count}: {reason}" for reason, count in left.items()]
    if not lines:
        # Data loaders and compilers start processes that import torch and compute no loss.
        if os.environ.get(_REPORTER) != str(os.getpid()):
            return
        is_on = flashloss and any(map(flashloss.is_enabled, _DEVICES))
        hint = "" if is_on else " The override is off: FLASHLOSS_ENABLE=all turns it on."
        lines = [f"  No loss of stock code reached flashloss.{hint}"]
    rank = f", rank {os.environ['RANK']}" if "RANK" in os.environ else ""
    title = f"flashloss report ({os.path.basename(sys.argv[0])}{rank})"
    sys.stderr.write("\n".join([title, *lines, ""]))
