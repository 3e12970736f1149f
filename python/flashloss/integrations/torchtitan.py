"""A loss for torchtitan that runs the head too: `config.loss = FusedHeadLoss.Config(...)`."""

import inspect
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import spmd_types
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torchtitan.components.loss import IGNORE_INDEX, BaseLoss, ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.distributed.batch_invariant import is_in_batch_invariant_mode
from torchtitan.distributed.spmd_types import current_spmd_mesh, spmd_mesh_size
from torchtitan.models.common.decoder_sharding import lm_head_sharding_config
from torchtitan.models.common.linear import Linear

from .. import distributed
from .._losses.class_losses import linear_cross_entropy
from .._runtime.devices import device_obstacle
from .._runtime.stats import count_fallback, count_fused
from ._loss_in_head import forward_replaced, hook_obstacle, is_unpatched, is_written_in

__all__ = ["FusedHeadLoss"]


class FusedHeadLoss(ChunkedLossWrapper):
    """Takes the place of `ChunkedLossWrapper`, and takes its options.

    It fuses a plain `Linear` head with `CrossEntropyLoss`. Anything else runs as in
    `ChunkedLossWrapper`, and `stats()["torchtitan"]` gives the reason.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(ChunkedLossWrapper.Config):
        pass

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        # Our head makes its own chunks. The wrapper still gathers, reduces and frees the weight.
        self._whole = ChunkedLossWrapper.Config(num_chunks=1, loss_fn=_Summed.Config()).build()

    def __call__(
        self, pred: Any, labels: Any, global_loss_token_counts: Any = None, **loss_inputs: Any
    ) -> tuple[Tensor, dict[str, Tensor]]:
        if self.lm_head is None:
            raise RuntimeError("flashloss: FusedHeadLoss needs set_lm_head before its first call")
        if reason := self._obstacle(self.lm_head, pred):
            count_fallback("torchtitan", reason, f"FusedHeadLoss computes the logits: {reason}")
            return super().__call__(pred, labels, global_loss_token_counts, **loss_inputs)
        count_fused("torchtitan")
        self._whole.set_lm_head(self.lm_head)
        with forward_replaced(self.lm_head, partial(_summed_loss, self.lm_head, labels)):
            return self._whole(pred, labels, global_loss_token_counts)

    def _obstacle(self, head: Any, pred: Any) -> str | None:
        if type(self.loss_fn) is not CrossEntropyLoss:
            return f"the loss is a {type(self.loss_fn).__name__}"
        kind = next(each for each in type(head).__mro__ if not issubclass(each, FSDPModule))
        if kind is not Linear or head.num_linears != 1:
            return f"the head is a {kind.__name__}, and no single plain Linear"
        if _is_patched(head):
            return "the head has a forward of its own"
        if not _has_usual_sharding(head):
            return "the head has a sharding of its own"
        if not isinstance(pred, Tensor) or hasattr(pred, "placements"):
            return "the model's output is not one plain tensor"
        if spmd_types.is_type_checking() or is_in_batch_invariant_mode():
            return "SPMD type checking or batch invariance is on"
        return hook_obstacle(head) or device_obstacle(pred.device)


class _Summed(BaseLoss):
    """The loss of a head that has summed it already. `BaseLoss` divides it by the tokens."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseLoss.Config):
        pass

    def __init__(self, config: Config) -> None:
        self.fn = lambda loss, labels: loss


def _is_patched(head: Any) -> bool:
    if not is_written_in("torchtitan", head.forward):
        return True
    # Sharding wraps the forward that the head had, which the wrapper knows as `fn`.
    inner = inspect.getclosurevars(head.forward).nonlocals.get("fn", head.forward)
    return not is_unpatched(head, Linear, inner, head._linear)


def _has_usual_sharding(head: Any) -> bool:
    """Another may need the collectives around the head's forward, which we replace."""
    own, usual = head._sharding_config, lm_head_sharding_config()
    if own is None:
        return spmd_mesh_size("tp") == 1
    return replace(own, state_shardings=usual.state_shardings) == usual


def _summed_loss(head: Any, labels: Tensor, hidden: Tensor) -> Tensor:
    if type(hidden) is not Tensor:  # A gather that is under way. Its copy is a plain tensor.
        hidden = hidden.clone()
    options = {"linear_bias": head.bias, "ignore_index": IGNORE_INDEX, "reduction": "sum"}
    if spmd_mesh_size("tp") == 1:
        return linear_cross_entropy(hidden, head.weight, labels, **options)
    return distributed.linear_cross_entropy(
        hidden,
        head.weight,
        labels,
        group=current_spmd_mesh().get_group("tp"),
        total_classes=head.out_features,
        sum_input_gradient=False,  # The backward of the decoder's last norm does that.
        **options,
    )
