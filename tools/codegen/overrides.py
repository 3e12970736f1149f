"""The aten overrides: declarations of guards and fused kernels, and their registration."""

from collections.abc import Iterator

from torchgen.model import FunctionSchema

from . import cpp
from .model import Manifest, Override, StockPointwise

# The members of an AtenPointwiseCall that aten's arguments of the same names fill, in its order.
_POINTWISE_MEMBERS = ("grad_output", "self", "target", "weight", "pos_weight", "reduction")


def _declarations(entry: Override) -> Iterator[str]:
    arguments = cpp.arguments(entry.schema)
    yield cpp.declaration("const char*", entry.guard, arguments)
    yield cpp.declaration(cpp.return_type(entry.schema), entry.fused, arguments)


def _pointwise_adapter(schema: FunctionSchema, stock: StockPointwise) -> Iterator[str]:
    """A function that gathers the operator's arguments for the pointwise guard and kernel."""
    arguments = cpp.arguments(schema)
    names = [argument.name for argument in arguments]
    options = ", ".join(f"double({name})" for name in stock.loss.options)
    members = [
        f'.loss = "{stock.loss.operator.name}"',
        f".targets = override::StockTargets::{stock.targets}",
        f".dtype = override::StockDtype::{stock.dtype}",
        f".layout = ops::Layout::k{stock.layout.title()}",
        f".gradient_layout = ops::Layout::k{stock.gradient_layout.title()}",
        *(f".{name} = {name}" for name in _POINTWISE_MEMBERS if name in names),
        f".options = {{{options}}}",
    ]
    yield "template <auto function>"
    yield f"static auto adapt_{schema.name}({cpp.declared(arguments)}) {{"
    yield f"  return function({{{', '.join(members)}}});"
    yield "}"


def _sites(entry: Override) -> Iterator[tuple[FunctionSchema, str]]:
    """Each overload and key at which the entry is registered."""
    for key in entry.fallback_by_key:
        yield entry.schema, key
    if entry.out_schema:
        yield entry.out_schema, "Backend"


def _identifier(schema: FunctionSchema, key: str) -> str:
    return f"{schema.name.unambiguous_name()}_at_{key}"


def _kernel(entry: Override, schema: FunctionSchema, key: str) -> Iterator[str]:
    identifier, name = _identifier(schema, key), schema.name
    inputs = cpp.names(cpp.arguments(entry.schema))
    outputs = cpp.names(schema.arguments.out)
    guard, fused = (
        f"adapt_{entry.schema.name}<{function}>" if entry.pointwise else function
        for function in (entry.guard, entry.fused)
    )
    parameters = f"c10::DispatchKeySet keys, {cpp.declared(cpp.arguments(schema))}"
    yield (
        f'static override::Site {identifier}_site("{name.name}", "{name.overload_name}", '
        f"override::Key::{key}, override::Fallback::{entry.fallback_by_key[key]});"
    )
    yield f"static {cpp.return_type(schema)} {identifier}({parameters}) {{"
    yield f"  return override::route<{cpp.return_type(schema)}>("
    yield f"      {identifier}_site, keys, {guard}, {fused},"
    yield f"      std::tie({outputs}), {inputs});"
    yield "}"


def _registration(manifest: Manifest) -> Iterator[str]:
    installs = []
    for entry in manifest.overrides:
        if entry.pointwise:
            yield from _pointwise_adapter(entry.schema, entry.pointwise)
        for schema, key in _sites(entry):
            yield from _kernel(entry, schema, key)
            identifier = _identifier(schema, key)
            installs.append(f"  {identifier}_site.install(aten, device, TORCH_FN({identifier}));")
    yield "void override::install(torch::Library& aten, c10::DeviceType device) {"
    yield from installs
    yield "}"


def files(manifest: Manifest) -> dict[str, str]:
    written_by_hand = [entry for entry in manifest.overrides if not entry.pointwise]
    declarations = [line for entry in written_by_hand for line in _declarations(entry)]
    includes = ['"generated/Overrides.h"', '"override/pointwise_losses.h"', '"override/route.h"']
    return {
        "Overrides.h": cpp.header(["<ATen/core/Tensor.h>"], dict.fromkeys(declarations)),
        "RegisterOverrides.cpp": cpp.source(includes, _registration(manifest)),
    }
