"""Two hooks on a model, between which its head returns `DeferredLogits`.

The head is examined at each call, so it can be resized, wrapped, sharded or copied at any time.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ._deferred_logits import DeferredLogits, warn_unfused


def install_hooks(model: Any) -> None:
    if _before_forward in model._forward_pre_hooks.values():
        return
    model.register_forward_pre_hook(_before_forward, with_kwargs=True)
    # First in line, so that other hooks, FSDP's among them, see only tensors.
    model.register_forward_hook(_after_forward, prepend=True, always_call=True)
    _reset(model.get_output_embeddings())


class _HeadForward:
    """A linear head's `forward`, which can be told to defer.

    One object stays on the head for good: torch.compile misses a `forward` that appears within a
    graph, and compiles again for each new one.
    """

    def __init__(self, head: nn.Linear) -> None:
        self.head = head
        self.defers = False
        self.hook_after_fsdp: RemovableHandle | None = None
        self.pending: tuple[torch.dtype, Tensor, Tensor | None] | None = None

    def start_deferring(self) -> None:
        self.defers = True
        if self.head._forward_hooks:  # any but FSDP's would have been an obstacle
            self.hook_after_fsdp = self.head.register_forward_hook(self._defer_after_fsdp)

    def stop_deferring(self) -> None:
        if self.defers:
            if self.hook_after_fsdp is not None:
                self.hook_after_fsdp.remove()
            self.defers, self.hook_after_fsdp, self.pending = False, None, None

    def __call__(self, input: Tensor) -> Any:
        if not (self.defers and torch.is_grad_enabled()):
            return type(self.head).forward(self.head, input)
        weight, bias = self.head.weight, self.head.bias
        # A subclass, such as a DTensor or a quantised weight, has a linear of its own.
        if type(input) is not Tensor or type(weight) not in (Tensor, nn.Parameter):
            warn_unfused("the head's input or weight is a tensor subclass")
            return F.linear(input, weight, bias)
        if self.hook_after_fsdp is None:
            return DeferredLogits.of_linear(input, weight, bias)
        # When this head returns, FSDP may free its parameters, and prepares the backward by hooking
        # the tensors returned. So we keep copies, and show it the hidden states as the output.
        self.pending = input.dtype, weight.clone(), None if bias is None else bias.clone()
        return input.clone()

    def _defer_after_fsdp(self, head: nn.Module, arguments: Any, output: Tensor) -> Any:
        if self.pending is None:
            return output
        (dtype, weight, bias), self.pending = self.pending, None
        logits: Any = DeferredLogits.of_linear(output.to(dtype), weight, bias)
        return logits if output.dtype == dtype else logits.to(output.dtype)  # FSDP's output_dtype


def _is_from_fsdp(hook: Any) -> bool:
    return getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")


def _is_plain_linear(head: Any) -> bool:
    patched = "forward" in head.__dict__ and not isinstance(head.forward, _HeadForward)
    return not patched and type(head).forward is nn.Linear.forward


def _obstacle(head: Any) -> str | None:
    """Why this head must really run, if it must."""
    if not _is_plain_linear(head):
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


def _reset(head: Any) -> None:
    """Leaves a plain linear head with a `_HeadForward` of its own that does not defer."""
    # A DataParallel replica starts with the original's.
    if isinstance(head.forward, _HeadForward) and head.forward.head is head:
        head.forward.stop_deferring()
    elif _is_plain_linear(head):
        head.forward = _HeadForward(head)


def _before_forward(model: Any, arguments: Any, keywords: dict[str, Any]) -> None:
    head = model.get_output_embeddings()
    _reset(head)  # it may be new, and KeyboardInterrupt skips even a hook that is "always called"
    if model.training and torch.is_grad_enabled() and keywords.get("labels") is not None:
        obstacle = _obstacle(head)
        if obstacle is None:
            head.forward.start_deferring()
        else:
            warn_unfused(obstacle)


def _after_forward(model: Any, arguments: Any, output: Any) -> Any:
    _reset(model.get_output_embeddings())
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
