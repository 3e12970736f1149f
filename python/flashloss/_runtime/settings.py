"""Process-wide switches that trade speed against memory or host syncs.

The keywords of `configure` are the only list of them. Each is a switch or a count of bytes.
"""

import inspect
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from _flashloss_autoload import read_byte_count, read_switch

from .._torch.compiler import uncompiled
from .library import ops

_UNSET = -1

# The native library keeps the others.
_kept_here = {"compiled_code": 1, "fuse_heads": 1}


@uncompiled
def read_setting(name: str) -> Any:
    value = _kept_here[name] if name in _kept_here else ops._get_setting(name)
    if name in _SWITCHES:
        return bool(value)
    return None if value == _UNSET else value


@uncompiled
def write_setting(name: str, value: int | None) -> None:
    number = _UNSET if value is None else int(value)
    if name in _kept_here:
        _kept_here[name] = number
    else:
        ops._set_setting(name, number)


def settings() -> dict[str, Any]:
    """Returns the present value of each argument of `configure`."""
    return {name: read_setting(name) for name in _NAMES}


def traced_settings() -> tuple[Any, ...]:
    """Those that decide which graph a call of a head is traced to."""
    return read_setting("max_saved_bytes"), read_setting("low_memory")


@uncompiled
def configure(
    *,
    one_pass_gradient: bool | None = None,
    check_targets: bool | None = None,
    skip_ignored_tokens: bool | None = None,
    compiled_code: bool | None = None,
    fuse_heads: bool | None = None,
    max_saved_bytes: int | None = None,
    low_memory: bool | None = None,
) -> AbstractContextManager[object]:
    """Changes the settings that are not None, at once and for the whole process.

    In a `with` statement, they get their earlier values back at the end. Each one's first value
    comes from an environment variable such as `FLASHLOSS_CHECK_TARGETS`.

    Args:
        one_pass_gradient: Cross entropy writes its gradient during the forward pass. That saves a
            read of the logits, and holds a buffer of their size until the backward. On by default.
        check_targets: On CUDA, a target out of range raises IndexError at the call instead of
            ending the CUDA context, at the cost of a host sync. Off by default.
        skip_ignored_tokens: `linear_cross_entropy` spends no arithmetic on ignored tokens, at the
            cost of a host sync. On by default.
        compiled_code: flashloss rewrites the graphs of `torch.compile`. On by default.
        fuse_heads: The transformers switch fuses the heads that gain by it. On by default.
        max_saved_bytes: How much a head may keep for its backward, to save it a GEMM. Until this
            is set, the head chooses, and `settings` shows None.
        low_memory: Every head works as if it had been given `low_memory=True`, unless its call
            says otherwise. Off by default.
    """
    changes = {name: value for name, value in locals().items() if value is not None}
    for name, value in changes.items():
        _check(name, value)
    restore = ExitStack()
    for name, value in changes.items():
        restore.callback(write_setting, name, read_setting(name))
        write_setting(name, value)
    return restore


_NAMES = tuple(inspect.signature(configure).parameters)
_SWITCHES = tuple(name for name in _NAMES if configure.__annotations__[name] == bool | None)


def _check(name: str, value: Any) -> None:
    if name in _SWITCHES:
        if value not in (True, False):
            raise TypeError(f"{name} must be True, False or None, not {value!r}")
    elif isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int or None, not {value!r}")
    elif not 0 <= value < 2**63:
        raise ValueError(f"{name} must be from 0 to 2**63 - 1, not {value}")


def _from_environment(name: str) -> Any:
    read = read_switch if name in _SWITCHES else read_byte_count
    return read(f"FLASHLOSS_{name.upper()}")


configure(**{name: _from_environment(name) for name in _NAMES})
