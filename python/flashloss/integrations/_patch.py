"""Replaces a name in another library, as soon as the program has imported that library."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from .._stats import Route, count_fallback


class HasMoved(Exception):
    """The library is not as the patch expects it. The message says how."""


class Patch:
    """A switch that `change`s a module of a library. It is also the import hook that waits for it.

    Args:
        change: Patches the module, and returns the function that undoes that. If the module is not
            as it expects, it changes nothing and raises `HasMoved`.
    """

    def __init__(
        self, library: Route, module: str, change: Callable[[ModuleType], Callable[[], None]]
    ) -> None:
        self._library, self._module, self._change = library, module, change
        self._undo: Callable[[], None] | None = None

    @property
    def is_enabled(self) -> bool:
        return self in sys.meta_path

    def enable(self) -> None:
        if self.is_enabled:
            return
        sys.meta_path.insert(0, self)
        for name in (self._library, self._module):
            spec = getattr(sys.modules.get(name), "__spec__", None)
            # With FLASHLOSS_ENABLE, this very module's `import torch` may have brought us here.
            if getattr(spec, "_initializing", False):
                _after_import(spec, self._imported)
            elif spec is not None:
                self._imported(name)

    def disable(self) -> None:
        if self.is_enabled:
            sys.meta_path.remove(self)
        if self._undo is not None:
            self._undo()
            self._undo = None

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in (self._library, self._module):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                _after_import(spec, self._imported)
                return spec
        return None

    def _imported(self, name: str) -> None:
        if not self.is_enabled or name not in sys.modules:  # It is not there if its import failed.
            return
        library = sys.modules[self._library]
        try:
            if name == self._module:
                self._undo = self._change(sys.modules[name])
            elif not _has_module(library, self._module):
                raise HasMoved(f"it has no module {self._module}")
        except HasMoved as difference:
            version = getattr(library, "__version__", "of an unknown version")
            reason = f"{self._library} {version} is not supported"
            warning = f"{reason} by flashloss and runs as it is, because {difference}"
            count_fallback(self._library, reason, warning)


def _after_import(spec: Any, callback: Callable[[str], None]) -> None:
    """Python has no hook for the end of an import that is under way, but it marks the spec then."""

    class WatchedSpec(type(spec)):  # type: ignore[misc]
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if name == "_initializing" and not value:
                self.__class__ = WatchedSpec.__base__  # type: ignore[assignment]
                callback(self.name)

    spec.__class__ = WatchedSpec


def _has_module(library: ModuleType, name: str) -> bool:
    """Looks for the module's file, and imports nothing."""
    folders = library.__path__
    for part in name.split(".")[1:]:
        spec = PathFinder.find_spec(part, folders)
        if spec is None:
            return False
        folders = spec.submodule_search_locations or []
    return True
