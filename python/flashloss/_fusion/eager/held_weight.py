"""Keeps a head's weight as it was at the forward, for logits that are still to be computed.

A copy at every forward would cost memory when it is scarcest. So the parameter is only watched: for
as long as logits depend on it, it has a class that tells us before anything else touches it. A
write through an older alias, such as an optimizer's flat buffer, would go unseen. Those follow a
backward, so the end of a backward through a fused head ends every watch too.
"""

import sys
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._torch.compiler import only_inlined, runs_while_tracing, trace_again
from ..._torch.eager import (
    outside_dynamo,
    private_queries,
    tree_map_only,
    version_of,
    without_dispatch_modes,
    without_subclass_functions,
    without_transforms,
)

_PROPERTIES = """shape ndim dtype device layout requires_grad retains_grad is_leaf grad_fn
    is_cuda is_cpu is_meta is_sparse is_nested is_quantized is_mkldnn itemsize nbytes"""
_QUERIES = """size dim ndimension numel nelement stride storage_offset __len__ element_size
    get_device is_contiguous is_floating_point is_complex is_inference"""
READS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _QUERIES.split()),
    *private_queries,
    torch.is_floating_point,
    torch.is_complex,
    torch.numel,
}
_LEAVES_THE_WEIGHT = {*READS_NO_VALUES, Tensor.grad.__get__, Tensor.grad.__set__}  # type: ignore[union-attr]

# By the identity of the parameter.
_watched: "weakref.WeakValueDictionary[int, HeldWeight]" = weakref.WeakValueDictionary()


class WatchedParameter(nn.Parameter):
    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:  # as `deepcopy` calls it
        return nn.Parameter(*arguments, **keywords)

    @classmethod
    @only_inlined
    def __torch_function__(  # type: ignore[override]
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            _give_up_watching()
        return _before_use(function, arguments, keywords)


@runs_while_tracing
def _give_up_watching() -> None:
    """Compiled code would be compiled anew for each watch, so later forwards copy at once."""
    HeldWeight.has_met_dynamo = True
    secure_all()
    trace_again()


@outside_dynamo
def _before_use(function: Any, arguments: Any, keywords: Any) -> Any:
    keywords = keywords or {}
    is_lookup = function is F.embedding and keywords.get("max_norm") is None  # if it is tied
    if function in _LEAVES_THE_WEIGHT or is_lookup:
        with without_subclass_functions():
            return function(*arguments, **keywords)
    tree_map_only(WatchedParameter, _end_watch, (arguments, keywords))
    return function(*arguments, **keywords)


def _end_watch(parameter: Tensor) -> None:
    held = _watched.get(id(parameter))
    if held is not None:
        held.secure()
    parameter.__class__ = nn.Parameter


def secure_all() -> None:
    for held in list(_watched.values()) if _watched else ():
        held.secure()


class HeldWeight:
    """A weight in the head's dtype. All calls that meet the same values share one."""

    has_met_dynamo = False

    def __init__(self, weight: Tensor, dtype: torch.dtype, may_watch: bool) -> None:
        self.parameter: Tensor | None = None
        self.readers: weakref.WeakSet[Any] = weakref.WeakSet()
        """The calls whose logits depend on this."""
        self.awaited_by: weakref.WeakSet[Any] = weakref.WeakSet()
        """Results whose backward reads this, where stock's would not, or would not see a write."""
        may_watch = may_watch and type(weight) is nn.Parameter and not self.has_met_dynamo
        self.is_own = weight.dtype != dtype or not may_watch
        if self.is_own:
            self._tensor = weight.to(dtype, copy=True)
        elif torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
            self._tensor = weight[...]
        else:
            with torch.inference_mode(False), torch.enable_grad():
                self._tensor = weight[...]
        self._version, self.nbytes = version_of(self._tensor), self._tensor.nbytes
        # A cast is watched only so that calls can share it, where autocast would share its own.
        if not self.is_own or (may_watch and self._tensor.requires_grad):
            self.parameter, _watched[id(weight)] = weight, self
            weight.__class__ = WatchedParameter

    @staticmethod
    def of(weight: Tensor, dtype: torch.dtype, may_watch: bool) -> "HeldWeight":
        held = _watched.get(id(weight))
        if held is not None:
            if held._tensor.dtype == dtype and held._version == version_of(held._tensor):
                return held
            held.secure()
        return HeldWeight(weight, dtype, may_watch)

    def get(self) -> Tensor:
        if version_of(self._tensor) != self._version:
            raise RuntimeError(
                "the weight of a fused head was changed through an older alias, between its "
                "forward and this use of its logits. Read the logits first, or change the "
                "parameter itself"
            )
        return self._tensor

    def secure(self) -> None:
        """Makes the logits independent of the parameter, by the smaller of them and a copy."""
        self._unwatch()
        readers = [call for call in self.readers if call.depends_on_operands()]
        is_needed = readers or self.awaited_by
        if self.is_own or not is_needed or version_of(self._tensor) != self._version:
            return
        is_smaller = sum(call.bytes_of_stock() for call in readers) < self.nbytes
        if is_smaller and not self.awaited_by and all(call.gave_result for call in readers):
            for call in readers:
                call.play()
            return
        with without_dispatch_modes(), without_transforms():
            with torch.inference_mode(False), torch.enable_grad():
                alias, self._tensor = self._tensor, self._tensor.clone()
            if self.awaited_by:  # They have saved the alias.
                alias.data = self._tensor.data
        self._version, self.is_own = 0, True

    def _unwatch(self) -> None:
        if self.parameter is not None:
            _watched.pop(id(self.parameter), None)
            if type(self.parameter) is WatchedParameter:
                self.parameter.__class__ = nn.Parameter  # type: ignore[assignment]
            self.parameter = None

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing():
            self._unwatch()
