"""Replaces a name in another library, as soon as the program has imported that library."""

import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from types import ModuleType

from .._runtime.stats import count_fallback
from .._torch.imports import when_imported


class HasMoved(Exception):
    """The library is not as the patch expects it. The message says how."""


class Patch:
    """A switch that `change`s a module of a library.

    Args:
        change: Patches the module, and returns the function that undoes that. If the module is not
            as it expects, it changes nothing and raises `HasMoved`.
        part: What the module is, if few programs use it. Only those are warned when it has changed.
        releases: Those of the library that we serve, for the warning.
    """

    def __init__(
        self,
        library: str,
        module: str,
        change: Callable[[ModuleType], Callable[[], None]],
        part: str | None = None,
        releases: str | None = None,
    ) -> None:
        self._part, self._releases = part, releases
        self._library, self._module, self._change = library, module, change
        self._undo: Callable[[], None] | None = None
        self.is_enabled = False

    def enable(self) -> None:
        if not self.is_enabled:
            self.is_enabled = True
            if self._part is None:
                when_imported(self._library, self._look_for_module)
            when_imported(self._module, self._apply)

    def disable(self) -> None:
        self.is_enabled = False
        if self._undo is not None:
            self._undo()
            self._undo = None

    def _look_for_module(self) -> None:
        if self.is_enabled and not _has_module(sys.modules[self._library], self._module):
            self._give_up(f"it has no module {self._module}")

    def _apply(self) -> None:
        try:
            if self.is_enabled:
                self._undo = self._change(sys.modules[self._module])
        except HasMoved as difference:
            self._give_up(str(difference))

    def _give_up(self, difference: str) -> None:
        version = getattr(sys.modules[self._library], "__version__", "of an unknown version")
        reason = f"{self._library} {version} is not supported"
        if self._part is not None:
            reason = f"{self._part} of {reason}"
        warning = f"{reason} by flashloss and runs as it is, because {difference}"
        if self._releases is not None:
            warning += f". flashloss supports {self._library} {self._releases}"
        count_fallback(self._library, reason, warning)


def _has_module(library: ModuleType, name: str) -> bool:
    """Looks for the module's file, and imports nothing."""
    folders = library.__path__
    for part in name.split(".")[1:]:
        spec = PathFinder.find_spec(part, folders)
        if spec is None:
            return False
        folders = spec.submodule_search_locations or []
    return True
