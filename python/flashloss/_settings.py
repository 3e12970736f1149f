"""Process-wide switches that trade speed against memory or host syncs."""

import os
from contextlib import AbstractContextManager, ExitStack

import torch

from . import _library  # noqa: F401  (registers the operators)
from ._compile.torch_internals import uncompiled

_NAMES = ("one_pass_gradient", "check_targets", "skip_ignored_tokens")


@uncompiled
def _read(name: str) -> bool:
    return bool(torch.ops.flashloss._get_setting(name))


@uncompiled
def _write(name: str, value: int) -> None:
    torch.ops.flashloss._set_setting(name, int(value))


def settings() -> dict[str, bool]:
    """Returns the present value of each argument of `configure`."""
    return {name: _read(name) for name in _NAMES}


@uncompiled
def configure(
    *,
    one_pass_gradient: bool | None = None,
    check_targets: bool | None = None,
    skip_ignored_tokens: bool | None = None,
) -> AbstractContextManager[object]:
    """Changes the settings that are not None, at once and for the whole process.

    In a `with` statement, they get their earlier values back at the end. Each one's first value
    comes from an environment variable, 0 or 1, such as `FLASHLOSS_CHECK_TARGETS`.

    Args:
        one_pass_gradient: Cross entropy writes its gradient during the forward pass. That saves a
            read of the logits, and holds a buffer of their size until the backward. On by default.
        check_targets: On CUDA, a target out of range raises IndexError at the call instead of
            ending the CUDA context, at the cost of a host sync. Off by default.
        skip_ignored_tokens: `linear_cross_entropy` spends no arithmetic on ignored tokens, at the
            cost of a host sync. On by default.
    """
    wanted = zip(_NAMES, (one_pass_gradient, check_targets, skip_ignored_tokens), strict=True)
    changes = {name: value for name, value in wanted if value is not None}
    for name, value in changes.items():
        if value not in (True, False):
            raise TypeError(f"{name} must be True, False or None, not {value!r}")
    restore = ExitStack()
    for name, value in changes.items():
        restore.callback(_write, name, _read(name))
        _write(name, value)
    return restore


def _from_environment(name: str) -> bool | None:
    variable = f"FLASHLOSS_{name.upper()}"
    text = os.environ.get(variable, "")
    if text not in ("", "0", "1"):
        raise ValueError(f"{variable} is {text!r}, but must be 0 or 1")
    return text == "1" if text else None


configure(**{name: _from_environment(name) for name in _NAMES})
