"""The aten overrides: declarations of guards and fused kernels, and their registration."""

from collections.abc import Iterator

from torchgen.model import FunctionSchema

from . import cpp
from .model import Manifest, Override


def _declarations(entry: Override) -> Iterator[str]:
    arguments = cpp.arguments(entry.schema)
    yield cpp.declaration("const char*", entry.guard, arguments)
    yield cpp.declaration(cpp.return_type(entry.schema), entry.fused, arguments)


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
    parameters = f"c10::DispatchKeySet keys, {cpp.declared(cpp.arguments(schema))}"
    yield (
        f'static override::Site {identifier}_site("{name.name}", "{name.overload_name}", '
        f"override::Key::{key}, override::Fallback::{entry.fallback_by_key[key]});"
    )
    yield f"static {cpp.return_type(schema)} {identifier}({parameters}) {{"
    yield f"  return override::route<{cpp.return_type(schema)}>("
    yield f"      {identifier}_site, keys, {entry.guard}, {entry.fused},"
    yield f"      std::tie({outputs}), {inputs});"
    yield "}"


def _registration(manifest: Manifest) -> Iterator[str]:
    installs = []
    for entry in manifest.overrides:
        for schema, key in _sites(entry):
            yield from _kernel(entry, schema, key)
            identifier = _identifier(schema, key)
            installs.append(f"  {identifier}_site.install(aten, device, TORCH_FN({identifier}));")
    yield "void override::install(torch::Library& aten, c10::DeviceType device) {"
    yield from installs
    yield "}"


def files(manifest: Manifest) -> dict[str, str]:
    declarations = [line for entry in manifest.overrides for line in _declarations(entry)]
    return {
        "Overrides.h": cpp.header(["<ATen/core/Tensor.h>"], dict.fromkeys(declarations)),
        "RegisterOverrides.cpp": cpp.source(
            ['"generated/Overrides.h"', '"override/route.h"'], _registration(manifest)
        ),
    }
