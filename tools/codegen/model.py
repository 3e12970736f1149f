"""The entries of codegen.yaml, once parsed and checked."""

from dataclasses import dataclass, field
from typing import TypeAlias

from torchgen.model import Argument, FunctionSchema


@dataclass(frozen=True)
class Group:
    """Arguments that several schemas share and that kernels receive as one struct."""

    name: str
    text: str
    parameters: tuple["Parameter", ...]


@dataclass(frozen=True)
class GroupUse:
    name: str
    group: Group


Parameter: TypeAlias = Argument | GroupUse


@dataclass(frozen=True)
class Operator:
    name: str
    text: str
    schema: FunctionSchema
    parameters: tuple[Parameter, ...]
    dispatch: dict[str, str]


@dataclass(frozen=True)
class PointwiseLoss:
    operator: Operator
    functor: str
    options: tuple[str, ...]  # the scalar arguments, which the functor's constructor takes


@dataclass(frozen=True)
class StockPointwise:
    """How aten treats a pointwise loss, from which its guard and its adapter are generated."""

    loss: PointwiseLoss
    targets: str
    dtype: str
    layout: str
    gradient_layout: str


@dataclass(frozen=True)
class DeviceKernel:
    name: str
    call: str
    backends: tuple[str, ...]


@dataclass(frozen=True)
class Override:
    schema: FunctionSchema
    out_schema: FunctionSchema | None
    fallback_by_key: dict[str, str]
    guard: str
    fused: str
    pointwise: StockPointwise | None = None  # if set, `guard` and `fused` take one struct


@dataclass
class Manifest:
    groups: dict[str, Group] = field(default_factory=dict)
    operators: list[Operator] = field(default_factory=list)
    pointwise_losses: list[PointwiseLoss] = field(default_factory=list)
    device_kernels: list[DeviceKernel] = field(default_factory=list)
    overrides: list[Override] = field(default_factory=list)
