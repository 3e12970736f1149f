"""Every private name of torch that flashloss needs in order to work with torch.compile."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from .._imports import when_imported
from .._library import build_identity

_Function = TypeVar("_Function", bound=Callable[..., Any])

_has_warned = False


@contextlib.contextmanager
def _unless_moved() -> Iterator[None]:
    global _has_warned
    try:
        yield
    except (AttributeError, ImportError) as error:
        if not _has_warned:
            _has_warned = True
            warnings.warn(
                f"flashloss cannot work with the compiler of torch {torch.__version__} ({error})",
                stacklevel=1,
            )


def uncompiled(function: _Function) -> _Function:
    """Makes a compiled caller leave its graph to call `function`, or raise under `fullgraph`.

    Dynamo would take the operators that hold our state for pure, and run them only while it traces.
    `torch.compiler.disable` would prevent that too, but it imports Dynamo, which takes seconds.
    """

    @_unless_moved()
    def mark() -> None:
        torch._dynamo.decorators.skip(function)

    when_imported("torch._dynamo", mark)
    return function


@_unless_moved()
def put_build_in_cache_keys() -> None:
    """The keys of Inductor's and AOTAutograd's caches hold an operator's name, but not its body."""
    from torch._inductor.codecache import FxGraphHashDetails

    stock = FxGraphHashDetails.__init__

    @functools.wraps(stock)
    def gather_key(self: Any, gm: Any, *arguments: Any, **keywords: Any) -> None:
        stock(self, gm, *arguments, **keywords)
        graphs = [m.graph for m in gm.modules() if hasattr(m, "graph")] if gm is not None else []
        if any(str(n.target).startswith("flashloss") for graph in graphs for n in graph.nodes):
            self.flashloss_build = build_identity()

    FxGraphHashDetails.__init__ = gather_key  # type: ignore[method-assign]
