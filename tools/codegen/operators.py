"""The torch.ops.flashloss operators: argument structs, kernel declarations and registration."""

from collections import defaultdict
from collections.abc import Iterator

from . import cpp
from .model import Group, GroupUse, Manifest, Operator, Parameter, PointwiseLoss
from .parse import BUILT_IN_KERNELS, POINTWISE_ARGUMENTS

# A struct owns its members, and an absent tensor is an undefined one.
_MEMBER_TYPES = {"Tensor": "at::Tensor", "Tensor?": "at::Tensor", "str": "std::string"}


def _member(parameter: Parameter) -> str:
    if isinstance(parameter, GroupUse):
        return f"  {parameter.group.name} {parameter.name};"
    member_type = _MEMBER_TYPES.get(str(parameter.type)) or cpp.parameter_type(parameter)
    default = "" if parameter.default in (None, "None") else parameter.default
    default = default.lower() if default in ("True", "False") else default
    return f"  {member_type} {parameter.name}{{{default}}};"


def _packed(parameter: Parameter) -> str:
    """The expression that makes a struct member from the dispatcher's arguments."""
    if isinstance(parameter, GroupUse):
        return f"{parameter.group.name}{{{', '.join(map(_packed, parameter.group.parameters))}}}"
    conversions = {"Tensor?": "{}.value_or(at::Tensor())", "str": "std::string({})"}
    return conversions.get(str(parameter.type), "{}").format(parameter.name)


def _members(group: Group, prefix: str) -> Iterator[tuple[str, str]]:
    """The path and schema type of each argument in a struct."""
    for parameter in group.parameters:
        if isinstance(parameter, GroupUse):
            yield from _members(parameter.group, f"{prefix}.{parameter.name}")
        else:
            yield f"{prefix}.{parameter.name}", str(parameter.type)


def _unpacked(operator: Operator) -> str:
    """The dispatcher's arguments, from the structs that hold them."""
    members = {
        path.rpartition(".")[2]: f"if_defined({path})" if schema_type == "Tensor?" else path
        for use in operator.parameters
        if isinstance(use, GroupUse)
        for path, schema_type in _members(use.group, use.name)
    }
    return ", ".join(members.get(each.name, each.name) for each in cpp.arguments(operator.schema))


def _struct(group: Group) -> Iterator[str]:
    yield f"struct {group.name} {{"
    yield from map(_member, group.parameters)
    yield "  template <class Self, class Visit>"
    yield "  static void for_each_member(Self& self, Visit&& visit) {"
    for path, _ in _members(group, "self"):
        yield f'    visit("{path.rpartition(".")[2]}", {path});'
    yield "  }"
    yield "};"


def _kernels(operator: Operator) -> list[str]:
    kernels = dict.fromkeys(operator.dispatch.values())
    return [kernel for kernel in kernels if kernel not in BUILT_IN_KERNELS]


def _is_traced_primitive(operator: Operator) -> bool:
    return operator.dispatch.get("Autograd") == "not_implemented"


def _declarations(operator: Operator) -> Iterator[str]:
    result = cpp.return_type(operator.schema)
    for kernel in _kernels(operator):
        yield cpp.declaration(result, kernel, operator.parameters)
    if _is_traced_primitive(operator):
        yield cpp.declaration(result, f"dispatch::{operator.name}", operator.parameters)


def _dispatcher_call(operator: Operator) -> Iterator[str]:
    result = cpp.return_type(operator.schema)
    yield f"{result} dispatch::{operator.name}({cpp.declared(operator.parameters)}) {{"
    yield "  static const auto op = c10::Dispatcher::singleton()"
    yield f'      .findSchemaOrThrow("flashloss::{operator.name}", "")'
    yield f"      .typed<{cpp.function_type(operator.schema)}>();"
    yield f"  return op.call({_unpacked(operator)});"
    yield "}"


def _wrapper_name(operator: Operator, kernel: str) -> str:
    return f"{operator.name}_to_{kernel.replace('::', '_')}"


def _wrappers(operator: Operator, passed: str) -> Iterator[str]:
    result, arguments = cpp.return_type(operator.schema), cpp.arguments(operator.schema)
    for kernel in _kernels(operator):
        yield f"static {result} {_wrapper_name(operator, kernel)}({cpp.declared(arguments)}) {{"
        # The dispatcher lets None stand for any tensor.
        required = [argument.name for argument in arguments if str(argument.type) == "Tensor"]
        yield from (f'  require_tensor("{name}", {name});' for name in required)
        yield f"  return {kernel}({passed});"
        yield "}"


def _passed(operator: Operator) -> str:
    return ", ".join(
        _packed(parameter) if isinstance(parameter, GroupUse) else parameter.name
        for parameter in operator.parameters
    )


def _pointwise_problem(loss: PointwiseLoss) -> str:
    given = {parameter.name: _packed(parameter) for parameter in loss.operator.parameters}
    members = ", ".join(given.get(name, "{}") for name in POINTWISE_ARGUMENTS)
    options = "".join(f", double({name})" for name in loss.options)
    return f'PointwiseProblem{{"{loss.operator.name}", {members}{options}}}'


def _libraries(operators: list[Operator]) -> Iterator[str]:
    yield "TORCH_LIBRARY(flashloss, m) {"
    by_key = defaultdict(list)
    for operator in operators:
        yield f'  m.def(R"({operator.text})", {{at::Tag::pt2_compliant_tag}});'
        for key, kernel in operator.dispatch.items():
            function = BUILT_IN_KERNELS.get(kernel, f"TORCH_FN({_wrapper_name(operator, kernel)})")
            by_key[key].append(f'  m.impl("{operator.name}", {function});')
    yield "}"
    for key, lines in by_key.items():
        yield from (f"TORCH_LIBRARY_IMPL(flashloss, {key}, m) {{", *lines, "}")


def _registration(manifest: Manifest) -> Iterator[str]:
    yield "static std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {"
    yield "  return tensor.defined() ? std::optional(tensor) : std::nullopt;"
    yield "}"
    yield "static void require_tensor(const char* name, const at::Tensor& tensor) {"
    yield '  TORCH_CHECK_TYPE(tensor.defined(), "flashloss: ", name, " must not be None");'
    yield "}"
    for operator in manifest.operators:
        yield from _wrappers(operator, _passed(operator))
        if _is_traced_primitive(operator):
            yield from _dispatcher_call(operator)
    for loss in manifest.pointwise_losses:
        yield from _wrappers(loss.operator, _pointwise_problem(loss))
    pointwise = [loss.operator for loss in manifest.pointwise_losses]
    yield from _libraries(manifest.operators + pointwise)


def files(manifest: Manifest) -> dict[str, str]:
    structs = [line for group in manifest.groups.values() for line in _struct(group)]
    declarations = [line for operator in manifest.operators for line in _declarations(operator)]
    includes = [
        "<torch/csrc/autograd/autograd_not_implemented_fallback.h>",
        "<torch/library.h>",
        '"autograd/pointwise.h"',
        '"generated/Operators.h"',
    ]
    return {
        "Operators.h": cpp.header(["<ATen/core/Tensor.h>"], structs + declarations),
        "RegisterOperators.cpp": cpp.source(includes, _registration(manifest)),
    }
