"""A `forward` for one model, which wraps the one that it had."""

import inspect
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

REPLICA = "_fuse_head_replica"
"""The keyword that tells a `ModelForward` to run a copy of its model."""


class ModelForward:
    """A model's `forward`: a bound method, but for holding its model weakly and being picklable."""

    def __init__(self, model: Any, patched: Callable[..., Any] | None) -> None:
        self.model = weakref.ref(model)
        self.patched = patched
        self.__func__ = self.wrap(type(model), patched)

    @staticmethod
    def wrap(model_type: Any, patched: Callable[..., Any] | None) -> Callable[..., Any]:
        """The method's function. `patched` is the model's own `forward`, if it had one."""
        raise NotImplementedError

    def __getstate__(self) -> tuple[Any, ...]:
        return self.__self__, self.patched

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        ModelForward.__init__(self, *state)

    @property
    def __self__(self) -> Any:
        model = self.model()
        if model is None:
            raise ReferenceError("the fused model of this forward is gone; keep a reference to it")
        return model

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.patched or MethodType(self.__func__, self.__self__))

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__code__", "__annotations__"):
            raise AttributeError(name)
        return getattr(self.__func__, name)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        model = keywords.pop(REPLICA) if REPLICA in keywords else self.__self__
        return self.__func__(model, *arguments, **keywords)
