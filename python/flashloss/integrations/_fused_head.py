"""Makes a transformers model's head defer its logits for the length of a call with `labels`.

The head is examined at each call, so it can be resized, wrapped, sharded or copied at any time.
A call is opened both by hooks and by a wrapper of `forward`, because callers skip each: peft before
0.21 calls `forward` directly, and TRL replaces it.

Pickled models name `Options`, `_ModelForward` and the two hooks.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._fusion.eager.deferred_logits import count_unfused, settle
from .._fusion.eager.head_forward import HeadForward, Mode, forward_of
from .._fusion.eager.model_forward import REPLICA, ModelForward
from .._fusion.eager.obstacles import head_obstacle
from .._fusion.eager.token_metrics import TokenMetrics, with_metrics
from .._runtime.stats import count_fallback
from .._torch.compiler import only_inlined
from .._torch.eager import forward_hooks, outside_dynamo

_HeadForward = HeadForward  # The pickles of earlier releases look for it here.


class Options(NamedTuple):
    """The keywords of `fuse_head`."""

    fuse_evaluation: bool = False
    token_metrics: bool = False


def _options(model: Any) -> Options:
    return getattr(model, "_fuse_head_options", Options())


def install(model: Any, options: Options) -> None:
    if _after_forward not in forward_hooks(model):
        model.register_forward_pre_hook(_before_forward, with_kwargs=True)
        # First in line, so that other hooks, FSDP's among them, see only plain tensors.
        model.register_forward_hook(_after_forward, prepend=True, always_call=True)
    if "_fuse_head_options" not in model.__dict__ or "forward" not in model.__dict__:
        model.forward = _ModelForward(model, model.__dict__.get("forward"))
    head = model.get_output_embeddings()
    path = next(name for name, module in model.named_modules() if module is head)
    model._fuse_head_path = tuple(path.split(".")[:-1])
    model._fuse_head_options = options
    model._fuse_head_is_open = False
    forward_of(_linear_of(model))


def _linear_of(model: Any) -> Any:
    """The module that computes the logits. peft's `modules_to_save` trains a copy of the head."""
    head = model.get_output_embeddings()
    if "modules_to_save" not in head._modules:
        return head
    names = [] if head.disable_adapters else head.active_adapters
    if names and all(name in head.modules_to_save for name in names):
        return head.modules_to_save[names[0]]
    return head.original_module


def _modules_around(model: Any, head: Any) -> list[Any]:
    holders = [model]
    for name in model.__dict__.get("_fuse_head_path", ()):
        holders.append(getattr(holders[-1], name))
    if model.get_output_embeddings() is not head:
        holders.append(model.get_output_embeddings())
    return holders[1:]


def _open(model: Any, keywords: dict[str, Any]) -> None:
    """Starts a call of the model, or starts it anew closer to the model's own `forward`."""
    head = _linear_of(model)
    forward = forward_of(head)
    options = _options(model)
    is_training = model.training and torch.is_grad_enabled()
    if keywords.get("labels") is None or not (is_training or options.fuse_evaluation):
        return
    obstacle: str | None
    if forward is None:
        obstacle = f"the head, a {type(head).__name__}, does not run torch.nn.Linear's forward"
    else:
        around = _modules_around(model, head)
        obstacle = forward.lasting_obstacle or head_obstacle(head, around, _after_forward)
    is_counted = _is_open(model) and (forward is None or forward.mode == "blocked")
    if obstacle is not None and not is_counted:
        count_unfused(obstacle)
    model._fuse_head_is_open = True
    if forward is not None:
        mode: Mode = "traced" if torch.compiler.is_compiling() else "eager"
        forward.start("blocked" if obstacle else mode, options.token_metrics)


def _is_open(model: Any) -> bool:
    return getattr(model, "_fuse_head_is_open", False)


def _close(model: Any, outputs: list[Any]) -> Any:
    """Ends the call, if one is open, and returns its output.

    That comes in a list, and is taken out, so that the caller does not count as holding its
    logits. The output of a call that failed is None.
    """
    output = outputs.pop()
    if not _is_open(model):
        return output
    model._fuse_head_is_open = False
    forward = forward_of(_linear_of(model))
    if forward is not None:
        missed_the_head = forward.is_awaited and output is not None
        forward.stop()
        if missed_the_head:
            reason = "the model's forward never calls its head"
            cure = "for TRL's trainers, call flashloss.integrations.trl.enable() instead"
            count_fallback("fuse_head", reason, f"fuse_head does nothing, because {reason}; {cure}")
    metrics: list[TokenMetrics] = []
    output = settle(output, metrics)
    if forward is not None and forward.lazy_calls:
        forward.end_lazy_calls(has_failed=output is None)
    if not _options(model).token_metrics:
        return output
    return with_metrics(output, metrics[0] if metrics else TokenMetrics())


# For callers that Dynamo is not tracing, perhaps after a graph break. It must not trace these then.
_UNTRACED = outside_dynamo(_open), outside_dynamo(_close)
_untraced_install = outside_dynamo(install)


@only_inlined
def _before_forward(model: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    start, stop = (_open, _close) if torch.compiler.is_compiling() else _UNTRACED
    stop(model, [None])  # KeyboardInterrupt skips even a hook that is "always called"
    forward = model.__dict__.get("forward")
    if not torch.compiler.is_compiling() and "_fuse_head_options" not in model.__dict__:
        _untraced_install(model, Options())  # A pickle of flashloss 0.1.0 has only hooks.
    if not isinstance(forward, _ModelForward):
        start(model, keywords)
    elif forward.model() is not model:  # a DataParallel replica, or a shallow copy
        return arguments, keywords | {REPLICA: model}
    return None


@only_inlined
def _after_forward(model: Any, arguments: Any, output: Any) -> Any:
    return (_close if torch.compiler.is_compiling() else _UNTRACED[1])(model, [output])


class _ModelForward(ModelForward):
    @staticmethod
    def wrap(model_type: Any, patched: Callable[..., Any] | None) -> Callable[..., Any]:
        def forward(model: Any, /, *arguments: Any, **keywords: Any) -> Any:
            start, stop = (_open, _close) if torch.compiler.is_compiling() else _UNTRACED
            start(model, keywords)
            try:
                if patched is None:
                    outputs = [type(model).forward(model, *arguments, **keywords)]
                else:
                    outputs = [patched(*arguments, **keywords)]
            except BaseException:
                stop(model, [None])
                raise
            return stop(model, outputs)

        return functools.wraps(model_type.forward)(forward)
