"""The C++ spelling of schemas, and the frame of a generated file."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

from torchgen import local
from torchgen.api import dispatcher
from torchgen.model import Argument, FunctionSchema

from .model import GroupUse, Parameter


def _dispatcher_conventions() -> AbstractContextManager[None]:
    return local.parametrize(
        use_const_ref_for_mutable_tensors=False, use_ilistref_for_tensor_lists=False
    )


def _spelt(cpp_type: str) -> str:
    """The same under every torch, of which the older ones have a name of their own for this."""
    return cpp_type.replace("c10::string_view", "::std::string_view")


def parameter_type(parameter: Parameter) -> str:
    if isinstance(parameter, GroupUse):
        return f"const {parameter.group.name} &"
    with _dispatcher_conventions():
        return _spelt(dispatcher.argument_type(parameter, binds=parameter.name).cpp_type())


def return_type(schema: FunctionSchema) -> str:
    with _dispatcher_conventions():
        result = _spelt(dispatcher.returns_type(schema.returns).cpp_type())
    return result.replace("::std::string_view", "std::string")  # A result owns its text.


def arguments(schema: FunctionSchema) -> list[Argument]:
    return list(schema.schema_order_arguments())


def declared(parameters: Iterable[Parameter]) -> str:
    return ", ".join(f"{parameter_type(parameter)} {parameter.name}" for parameter in parameters)


def names(parameters: Iterable[Parameter]) -> str:
    return ", ".join(parameter.name for parameter in parameters)


def function_type(schema: FunctionSchema) -> str:
    return f"{return_type(schema)}({', '.join(map(parameter_type, arguments(schema)))})"


def declaration(result: str, qualified_name: str, parameters: Iterable[Parameter]) -> str:
    namespace, name = qualified_name.split("::")
    return f"namespace {namespace} {{ {result} {name}({declared(parameters)}); }}"


def source(includes: Iterable[str], body: Iterable[str]) -> str:
    lines = [
        "// Generated from codegen.yaml. Do not edit.",
        *(f"#include {include}" for include in includes),
        "",
        "namespace flashloss {",
        *body,
        "}  // namespace flashloss",
    ]
    return "\n".join(lines) + "\n"


def header(includes: Iterable[str], body: Iterable[str]) -> str:
    return "#pragma once\n" + source(includes, body)
