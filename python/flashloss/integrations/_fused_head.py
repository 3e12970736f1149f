"""Two hooks on a model, between which its head returns `DeferredLogits`.

The head is examined at each call, so it can be resized, wrapped, sharded or copied at any time.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._deferred_logits import DeferredLogits, warn_unfused


def install_hooks(model: Any) -> None:
    if _before_forward not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_before_forward, with_kwargs=True)
        # First in line, so that other hooks, FSDP's among them, see only tensors.
        model.register_forward_hook(_after_forward, prepend=True, always_call=True)
        model.get_output_embeddings().register_forward_pre_hook(_look_up_forward)


def _look_up_forward(head: nn.Module, arguments: Any) -> None:
    """Acts by existing: for a module with no hooks, torch.compile takes its class's forward."""


class _DeferringForward:
    """Takes the place of a head's `forward` for one call of the model."""

    def __init__(self, head: nn.Linear) -> None:
        self.head = head
        self.is_active = True

    def retire(self) -> None:
        self.is_active = False

    def __call__(self, input: Tensor) -> Any:
        weight, bias = self.head.weight, self.head.bias
        if self.is_active and torch.is_grad_enabled():
            # A subclass, such as a DTensor or a quantised weight, has a linear of its own.
            if type(input) is Tensor and type(weight) in (Tensor, nn.Parameter):
                return self.defer(input, weight, bias)
            warn_unfused("the head's input or weight is a tensor subclass")
        return F.linear(input, weight, bias)

    def defer(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        return DeferredLogits.of_linear(hidden, weight, bias)


class _ShardedDeferringForward(_DeferringForward):
    """For a head that `fully_shard` was applied to, alone or in a group.

    When such a head returns, FSDP may free its parameters, and prepares its backward by hooking the
    tensors returned. So the parameters are copied, and the hidden states pass FSDP's hook as the
    output, to become logits in a hook after it.
    """

    def __init__(self, head: nn.Linear) -> None:
        super().__init__(head)
        self.pending: tuple[torch.dtype, Tensor, Tensor | None] | None = None
        self.hook = head.register_forward_hook(self.finish)

    def retire(self) -> None:
        super().retire()
        self.hook.remove()

    def defer(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self.pending = hidden.dtype, weight.clone(), None if bias is None else bias.clone()
        return hidden.clone()

    def finish(self, head: nn.Module, arguments: Any, output: Tensor) -> Any:
        if self.pending is None:
            return output
        (dtype, weight, bias), self.pending = self.pending, None
        logits: Any = DeferredLogits.of_linear(output.to(dtype), weight, bias)
        return logits if output.dtype == dtype else logits.to(output.dtype)  # FSDP's output_dtype


def _is_from_fsdp(hook: Any) -> bool:
    return getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")


def _obstacle(head: Any) -> str | None:
    """Why this head must really run, if it must."""
    patched = "forward" in head.__dict__ and not isinstance(head.forward, _DeferringForward)
    if patched or type(head).forward is not nn.Linear.forward:
        return f"the head, a {type(head).__name__}, does not run torch.nn.Linear's forward"
    everywhere = nn.modules.module
    if (
        not all(_is_from_fsdp(hook) for hook in head._forward_hooks.values())
        or head._backward_hooks
        or head._backward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
    ):
        return "a hook waits for the head's output or its gradient"
    return None


def _restore(head: nn.Module) -> None:
    if isinstance(head.forward, _DeferringForward):
        head.forward.retire()
        # torch.compile fails on an attribute that is set and deleted within one graph.
        if not torch.compiler.is_compiling():
            del head.forward


def _before_forward(model: Any, arguments: Any, keywords: dict[str, Any]) -> None:
    head = model.get_output_embeddings()
    _restore(head)  # KeyboardInterrupt skips even a hook that is "always called"
    if not (model.training and torch.is_grad_enabled() and keywords.get("labels") is not None):
        return
    obstacle = _obstacle(head)
    if obstacle is not None:
        warn_unfused(obstacle)
    elif head._forward_hooks:
        head.forward = _ShardedDeferringForward(head)
    else:
        head.forward = _DeferringForward(head)


def _after_forward(model: Any, arguments: Any, output: Any) -> Any:
    _restore(model.get_output_embeddings())
    return _settle(output)


def _settle(output: Any) -> Any:
    """Replaces deferred logits by real ones, or by None if the loss did without them."""
    if isinstance(output, DeferredLogits):
        if output.gave_loss and not output.is_computed:
            return None
        return output.compute()
    if type(output) in (tuple, list):
        return type(output)([_settle(item) for item in output])
    if isinstance(output, dict):
        for key, value in list(output.items()):
            settled = _settle(value)
            if settled is not value:
                output[key] = settled
    return output
