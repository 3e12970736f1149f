"""Torch's private names for hooking into torch.compile, and for asking Dynamo about its trace."""

import functools
import importlib
import pkgutil
import warnings
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch.fx import GraphModule

from .eager import version_of
from .imports import when_imported

_Function = TypeVar("_Function", bound=Callable[..., Any])

_NAMES = (
    "torch:_TorchCompileInductorWrapper.compiler_name",
    "torch:_C.DisableTorchFunction",
    "torch:_C._autograd._top_saved_tensors_default_hooks",
    "torch:_C._functorch.is_functorch_wrapped_tensor",
    "torch:_C._set_grad_enabled",
    "torch.amp:_enter_autocast",
    "torch.amp:_exit_autocast",
    "torch._dynamo.config:caching_precompile",
    "torch._dynamo.decorators:skip",
    "torch._dynamo.exc:RestartAnalysis",
    "torch._dynamo.exc:Unsupported",
    "torch._dynamo.guards:GuardBuilder.EQUALS_MATCH",
    "torch._dynamo.guards:install_guard",
    "torch._dynamo.source:AttrSource",
    "torch._dynamo.symbolic_convert:InstructionTranslator.import_source",
    "torch._dynamo.symbolic_convert:tls",
    "torch._functorch.config:bundled_autograd_cache",
    "torch._guards:TracingContext.try_get",
    "torch._subclasses:FakeTensor",
)


@functools.cache
def warn_once() -> None:
    warnings.warn(
        f"torch {torch.__version__} has moved a private name that flashloss needs, so "
        "torch.compile runs as stock",
        stacklevel=1,
    )


def _exist(*names: str) -> bool:
    try:
        for name in names:
            pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        warn_once()
        return False
    return True


def runs_while_tracing(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without its slow import of Dynamo.

    If Dynamo traced a counter, it would compile again for each of its values.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@runs_while_tracing
def knows_dynamo() -> bool:
    return _exist(*_NAMES)


@runs_while_tracing
def is_exporting() -> bool:
    """An exported program stays stock. Dynamo itself would take any trace for an export."""
    return torch.compiler.is_exporting()


def uncompiled(function: _Function) -> _Function:
    """Makes a compiled caller leave its graph to call `function`, or raise under `fullgraph`.

    Dynamo would take the operators that hold our state for pure, and run them only while it traces.
    `torch.compiler.disable` would prevent that too, but it imports Dynamo, which takes seconds.
    """

    def mark() -> None:
        if _exist("torch._dynamo.decorators:skip"):
            torch._dynamo.decorators.skip(function)

    when_imported("torch._dynamo", mark)
    return function


def only_inlined(function: _Function) -> _Function:
    """Lets Dynamo trace `function` as a part of its caller, but never compile it alone."""

    def mark() -> None:
        if _exist("torch._dynamo.eval_frame:skip_code"):
            torch._dynamo.eval_frame.skip_code(function.__code__)

    when_imported("torch._dynamo", mark)
    return function


def hook_into_compiler(compile_graph: Callable[..., Any], identity: Callable[[], str]) -> None:
    when_imported("torch._dynamo", lambda: intercept_graphs(compile_graph))
    when_imported("torch._inductor.codecache", lambda: _put_build_in_cache_keys(identity))


def _put_build_in_cache_keys(build_identity: Callable[[], str]) -> None:
    """The keys of Inductor's and AOTAutograd's caches hold an operator's name, but not its body."""
    if not _exist("torch._inductor.codecache:FxGraphHashDetails"):
        return
    details: Any = importlib.import_module("torch._inductor.codecache").FxGraphHashDetails
    stock = details.__init__

    @functools.wraps(stock)
    def gather_key(self: Any, gm: GraphModule | None, *arguments: Any, **keywords: Any) -> None:
        stock(self, gm, *arguments, **keywords)
        parts = [part for part in (gm.modules() if gm else []) if isinstance(part, GraphModule)]
        if any(str(n.target).startswith("flashloss") for part in parts for n in part.graph.nodes):
            self.flashloss_build = build_identity()

    details.__init__ = gather_key


def intercept_graphs(compile_graph: Callable[..., Any]) -> None:
    """Sends the graphs of torch.compile's default backend to `compile_graph`."""
    if not knows_dynamo():
        return
    backend: Any = torch._TorchCompileInductorWrapper
    stock = backend.__call__

    @functools.wraps(stock)
    def call(self: Any, module: GraphModule, *arguments: Any, **keywords: Any) -> Any:
        compile_with_inductor = functools.partial(stock, self, module, *arguments, **keywords)
        if self.compiler_name != "inductor" or _outlives_process():
            return compile_with_inductor()
        uses_cuda_graphs = self.get_compiler_config()["triton.cudagraphs"]
        return compile_graph(module, compile_with_inductor, uses_cuda_graphs)

    backend.__call__ = call


def _current_frame() -> Any:
    return getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)


@runs_while_tracing
def forbids_graph_breaks() -> bool:
    """Whether Dynamo is tracing with `fullgraph=True`, or the like."""
    frame = _current_frame()
    return any(getattr(frame, name, False) for name in ("one_graph", "error_on_graph_break"))


def current_trace() -> Any:
    """An object that lives as long as Dynamo's present trace."""
    return _current_frame().output


@runs_while_tracing
def graph_being_traced() -> str:
    """A name for Dynamo's current graph. A custom Function's forward is a graph of its own."""
    output = _current_frame().output
    return f"{output.dynamo_compile_id} at depth {len(output.tracers)}"


@runs_while_tracing
def last_traced_node() -> str:
    """The name of the operation that Dynamo has just traced."""
    return next(iter(reversed(_current_frame().output.graph.nodes))).name


@runs_while_tracing
def writes_traced_to(node_name: str) -> int:
    """How often the trace has so far written to the result of a node of the current graph."""
    (node,) = (each for each in _current_frame().output.graph.nodes if each.name == node_name)
    return version_of(node.meta["example_value"])


def break_graph(reason: str) -> NoReturn:
    raise torch._dynamo.exc.Unsupported(reason)


def trace_again() -> NoReturn:
    """Makes Dynamo start its present frame anew."""
    _current_frame().speculation_log.clear()  # The new trace takes another path.
    raise torch._dynamo.exc.RestartAnalysis


def _outlives_process() -> bool:
    """Export ships its result, and precompilation finds a frame by its source, not its graph."""
    return (
        torch.compiler.is_exporting()
        or torch._dynamo.config.caching_precompile
        or torch._functorch.config.bundled_autograd_cache
        or _current_frame() is None
        or getattr(_current_frame().output, "package", None) is not None
    )


def guard_frame_on(module: str, *attributes: str) -> None:
    """Makes Dynamo use the frame that it is compiling only while this attribute keeps its value."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    source = functools.reduce(AttrSource, attributes, _current_frame().import_source(module))
    install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))


def is_tracing() -> bool:
    return torch._guards.TracingContext.try_get() is not None


def without_torch_function() -> Any:
    """Dynamo has already applied every `__torch_function__` to the nodes of its graph."""
    return torch._C.DisableTorchFunction()
