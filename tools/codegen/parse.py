"""Reads codegen.yaml, and rejects a bad entry by name."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import yaml
from torchgen.model import Argument, FunctionSchema

from . import aten
from .model import (
    DeviceKernel,
    Group,
    GroupUse,
    Manifest,
    Operator,
    Override,
    Parameter,
    PointwiseLoss,
    StockPointwise,
)

Entry = dict[str, Any]

COMPOSITE_KEYS = ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition")
DISPATCH_KEYS = ("CPU", "CUDA", "Meta", "Autograd", *COMPOSITE_KEYS)
BUILT_IN_KERNELS = {
    "fallthrough": "torch::CppFunction::makeFallthrough()",
    "not_implemented": "torch::autograd::autogradNotImplementedFallback()",
}
POINTWISE_ARGUMENTS = ("input", "target", "weight", "pos_weight", "reduction")
MAX_POINTWISE_OPTIONS = 2
STOCK_TARGETS = ("like_input", "floating", "numbers", "numbers_or_bool")
STOCK_DTYPES = ("input", "target", "promoted")
STOCK_LAYOUTS = ("input", "target")
STOCK_GRADIENT_LAYOUTS = (*STOCK_LAYOUTS, "contiguous", "upstream")
_AT_BACKEND = {"Backend": "previous_kernel"}


class BadEntry(Exception):
    pass


class _UniqueKeyLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise BadEntry(f"line {node.start_mark.line + 1}: duplicate key '{repeated[0]}'")
        return super().construct_mapping(node, deep)


def _split(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _require_known(what: str, values: Iterable[str], known: Collection[str]) -> None:
    for value in values:
        if value not in known:
            raise ValueError(f"unknown {what} '{value}' (expected one of: {', '.join(known)})")


def _match(pattern: str, text: str, form: str) -> tuple[str, ...]:
    if not (match := re.fullmatch(pattern, text)):
        raise ValueError(f"expected {form}, got '{text}'")
    return match.groups()


def _cpp_name(text: str) -> str:
    return _match(r"(\w+::\w+)", text, "namespace::function")[0]


def _expand(text: str, groups: dict[str, Group]) -> tuple[str, tuple[Parameter, ...]]:
    """The argument list with its groups written out, and as a kernel receives it."""
    pieces: list[str] = []
    parameters: list[Parameter] = []
    for item in _split(text):
        if item.startswith("$"):
            group, name = _match(r"\$(\w+) (\w+)", item, "$Group name")
            _require_known("group", [group], groups)
            pieces.append(groups[group].text)
            parameters.append(GroupUse(name, groups[group]))
        else:
            pieces.append(item)
            if item != "*":
                parameters.append(Argument.parse(item))
    return ", ".join(pieces), tuple(parameters)


def _operator(text: str, dispatch: dict[str, str], manifest: Manifest) -> Operator:
    name, arguments, returns = _match(r"(\w+)\((.*)\) -> (.+)", text, "name(arguments) -> returns")
    arguments, parameters = _expand(arguments, manifest.groups)
    signature = f"({arguments}) -> {returns}"
    # torchgen holds names to aten's conventions, which a custom op need not follow.
    schema = FunctionSchema.parse("op" + signature)
    return Operator(name, name + signature, schema, parameters, dispatch)


def _add_group(entry: Entry, manifest: Manifest) -> None:
    name = entry["group"]
    text, parameters = _expand(entry["arguments"], manifest.groups)
    manifest.groups[name] = Group(name, text, parameters)


def _add_func(entry: Entry, manifest: Manifest) -> None:
    dispatch: dict[str, str] = {}
    for keys, kernel in entry["dispatch"].items():
        _require_known("dispatch key", _split(keys), DISPATCH_KEYS)
        for key in _split(keys):
            if key in dispatch:
                raise ValueError(f"duplicate dispatch key '{key}'")
            dispatch[key] = kernel if kernel in BUILT_IN_KERNELS else _cpp_name(kernel)
    manifest.operators.append(_operator(entry["func"], dispatch, manifest))


def _add_pointwise(entry: Entry, manifest: Manifest) -> None:
    dispatch = dict.fromkeys(COMPOSITE_KEYS, "autograd::pointwise_loss")
    operator = _operator(entry["pointwise"], dispatch, manifest)
    arguments = operator.schema.arguments.flat_all
    options = tuple(each.name for each in arguments if str(each.type) in ("float", "bool"))
    names = [each.name for each in arguments if each.name not in options]
    _require_known("argument", names, POINTWISE_ARGUMENTS)
    if not {"input", "target", "reduction"} <= set(names):
        raise ValueError("a pointwise loss takes input, target and reduction")
    if len(options) > MAX_POINTWISE_OPTIONS:
        raise ValueError(f"a pointwise loss takes at most {MAX_POINTWISE_OPTIONS} scalar options")
    loss = PointwiseLoss(operator, entry["functor"], options)
    manifest.pointwise_losses.append(loss)
    if "stock" in entry:
        manifest.overrides += _pointwise_overrides(loss, entry["stock"])


def _pointwise_overrides(loss: PointwiseLoss, entry: Entry) -> Iterator[Override]:
    """Replaces aten's operator of the loss's name, and optionally the operator of its backward."""
    keys = ("targets", "dtype", "layout", "gradient_layout", "out", "backward_out")
    _require_known("key", entry, keys)
    _require_known("kind of targets", [entry["targets"]], STOCK_TARGETS)
    _require_known("dtype", [entry["dtype"]], STOCK_DTYPES)
    layout = entry.get("layout", "input")
    _require_known("layout", [layout], STOCK_LAYOUTS)
    gradient_layout = entry.get("gradient_layout", "input")
    _require_known("gradient layout", [gradient_layout], STOCK_GRADIENT_LAYOUTS)
    name = loss.operator.name
    stock = StockPointwise(loss, entry["targets"], entry["dtype"], layout, gradient_layout)

    def override(schema: FunctionSchema, out: str | None, keys: dict[str, str]) -> Override:
        given = {argument.name for argument in schema.arguments.flat_all} - {"grad_output", "self"}
        ours = [parameter.name for parameter in loss.operator.parameters]
        _require_known(f"argument of aten::{schema.name}", sorted(given), ours)
        if missing := sorted(set(loss.options) - given):
            raise ValueError(f"aten::{schema.name} has no option '{missing[0]}'")
        out_schema = aten.out_schema(schema, out) if out else None
        functions = "override::refuse_pointwise", "override::serve_pointwise"
        return Override(schema, out_schema, keys, *functions, stock)

    # The Autograd key gives the loss our node, and with it the one-pass gradient. The other serves
    # calls that skip autograd, and at a backend's key a composite would stop being decomposed.
    below = {"BackendSelect": "redispatch"} if aten.is_composite(name) else _AT_BACKEND
    yield override(aten.schema(name), entry.get("out"), {"Autograd": "previous_kernel"} | below)
    if "backward_out" in entry:
        yield override(aten.schema(f"{name}_backward"), entry["backward_out"], _AT_BACKEND)


def _add_kernel(entry: Entry, manifest: Manifest) -> None:
    name, call = _match(r"(\w+)\((\w+)\)", entry["kernel"], "name(ParameterStruct)")
    backends = _split(entry["backends"])
    _require_known("backend", backends, ("CPU", "CUDA"))
    manifest.device_kernels.append(DeviceKernel(name, call, tuple(backends)))


def _add_override(entry: Entry, manifest: Manifest) -> None:
    schema = FunctionSchema.parse(entry["override"])
    installed = aten.schema(str(schema.name))
    if installed != schema:
        raise ValueError(f"the signature differs from the installed torch's aten::{installed}")
    keys = entry["keys"]
    _require_known("dispatch key", keys, ("Autograd", "Backend", "BackendSelect"))
    _require_known("fallback", keys.values(), ("previous_kernel", "redispatch"))
    if "out" in entry and "Backend" not in keys:
        raise ValueError("an out= overload is served at the Backend key, which 'keys' lacks")
    out_schema = aten.out_schema(schema, entry["out"]) if "out" in entry else None
    guard, fused = _cpp_name(entry["guard"]), _cpp_name(entry["fused"])
    manifest.overrides.append(Override(schema, out_schema, keys, guard, fused))


# By an entry's first key: what adds it, the namespace of its name, and its other keys.
_KINDS: dict[str, tuple[Callable[[Entry, Manifest], None], str, tuple[str, ...]]] = {
    "group": (_add_group, "group", ("arguments",)),
    "func": (_add_func, "operator", ("dispatch",)),
    "pointwise": (_add_pointwise, "operator", ("functor", "stock")),
    "kernel": (_add_kernel, "kernel", ("backends",)),
    "override": (_add_override, "override", ("out", "keys", "guard", "fused")),
}


def parse_manifest(text: str) -> Manifest:
    manifest = Manifest()
    seen: set[tuple[str, str]] = set()
    for entry in yaml.load(text, _UniqueKeyLoader):
        kind, *keys = entry
        name = str(entry[kind]).partition("(")[0]
        try:
            _require_known("kind of entry", [kind], _KINDS)
            add, namespace, known_keys = _KINDS[kind]
            _require_known("key", keys, known_keys)
            if (namespace, name) in seen:
                raise ValueError(f"duplicate {namespace}")
            seen.add((namespace, name))
            add(entry, manifest)
        except KeyError as key:
            raise BadEntry(f"{kind} '{name}': missing key {key}") from None
        # torchgen reports a malformed schema by the last two.
        except (ValueError, AssertionError, RuntimeError) as error:
            raise BadEntry(f"{kind} '{name}': {error}") from None
    return manifest
