"""Acts on a library when the program imports it, so that flashloss never has to."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[], None]]] = {}


def when_imported(name: str, action: Callable[[], None]) -> None:
    """Runs `action` once, as soon as the module of this full name has been imported."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is not None and not getattr(spec, "_initializing", False):
        action()
        return
    if action not in _waiting.setdefault(name, []):
        _waiting[name].append(action)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    if spec is not None:  # With FLASHLOSS_ENABLE, that module's `import torch` brought us here.
        _watch(spec)


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(_Finder) + 1 :]:
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                _watch(spec)
                return spec
        return None


def _watch(spec: Any) -> None:
    """Python has no hook for the end of an import that is under way, but it marks the spec then."""

    class WatchedSpec(type(spec)):  # type: ignore[misc]
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if name == "_initializing" and not value:
                self.__class__ = WatchedSpec.__base__  # type: ignore[assignment]
                if self.name in sys.modules:  # It is not there if its import failed.
                    for action in _waiting.pop(self.name, []):
                        action()

    spec.__class__ = WatchedSpec
