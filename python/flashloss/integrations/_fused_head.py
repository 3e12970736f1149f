"""Makes a transformers model's head defer its logits for the length of a call.

The head is examined at each call, so it can be resized, wrapped, sharded or copied at any time.
A call is opened both by hooks and by a wrapper of `forward`, because callers skip each: peft before
0.21 calls `forward` directly, and TRL replaces it.

Pickled models name `Options`, `_ModelForward` and the two hooks.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._fusion.eager import reasons
from .._fusion.eager.deferred_logits import settle
from .._fusion.eager.head_forward import HeadForward, forward_of
from .._fusion.eager.model_forward import REPLICA, ModelForward
from .._fusion.eager.token_metrics import TokenMetrics, with_metrics
from .._torch.compiler import forbids_graph_breaks, only_inlined
from .._torch.eager import forward_hooks, outside_dynamo, remove_hooks
from ._trl_internals import came_through_switch

_HeadForward = HeadForward  # The pickles of earlier releases look for it here.


class Options(NamedTuple):
    """The keywords of `fuse_head`."""

    fuse_evaluation: bool = False
    token_metrics: bool = False
    drops_logits: bool = True
    """A call with `labels` returns None for the logits."""


def _options(model: Any) -> Options:
    return getattr(model, "_fuse_head_options", Options())


def name_of_head(model: Any) -> str:
    head = model.get_output_embeddings()
    path = next((name for name, module in model.named_modules() if module is head), "head")
    return f"{type(model).__name__}.{path}"


def is_generating(keywords: dict[str, Any]) -> bool:
    """`generate` passes a cache, or asks for the last token's logits alone."""
    if torch.is_grad_enabled() or keywords.get("labels") is not None:
        return False
    kept = keywords.get("logits_to_keep")
    cache = keywords.get("cache", keywords.get("past_key_values"))  # its new and old names
    return cache is not None or (type(kept) is int and kept == 1)


def install(model: Any, options: Options) -> None:
    if _after_forward not in forward_hooks(model):
        model.register_forward_pre_hook(_before_forward, with_kwargs=True)
        # First in line, so that other hooks see the output as the caller will.
        model.register_forward_hook(_after_forward, prepend=True, always_call=True)
    if "_fuse_head_options" not in model.__dict__ or "forward" not in model.__dict__:
        model.forward = _ModelForward(model, model.__dict__.get("forward"))
    model._fuse_head_options = options
    model._fuse_head_is_open = False
    forward_of(model.get_output_embeddings(), "").history.name = name_of_head(model)


def uninstall(model: Any) -> None:
    """A `forward` that another library has wrapped since stays, and does nothing."""
    remove_hooks(model, _before_forward, _after_forward)
    forward = model.__dict__.get("forward")
    if isinstance(forward, _ModelForward):
        del model.forward
        if forward.patched is not None:
            model.forward = forward.patched
    for name in ("_fuse_head_options", "_fuse_head_is_open"):
        model.__dict__.pop(name, None)


def _forward_of_head(model: Any) -> HeadForward:
    return forward_of(model.get_output_embeddings(), f"the head of {type(model).__name__}")


def _open(model: Any, keywords: dict[str, Any]) -> None:
    """Starts a call of the model, or starts it anew closer to the model's own `forward`."""
    options = model.__dict__.get("_fuse_head_options")
    if options is None:
        return
    forward = _forward_of_head(model)
    drops_logits = options.drops_logits and keywords.get("labels") is not None
    evaluates = options.fuse_evaluation and (drops_logits or not options.drops_logits)
    is_wanted = evaluates or (model.training and torch.is_grad_enabled())
    is_nested = forward.mode != "idle" and not _is_open(model)  # in a model with the same head
    if not is_wanted or is_nested or is_generating(keywords):
        return
    # Logits that leave a graph are computed, so one that may break does so at the head.
    traces = torch.compiler.is_compiling() and (drops_logits or forbids_graph_breaks())
    model._fuse_head_is_open = True
    forward.start("traced" if traces else "eager", options.token_metrics, drops_logits)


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
    forward = _forward_of_head(model)
    is_eager = forward.mode == "eager"
    if forward.is_awaited and output is not None and not came_through_switch(output):
        forward.history.count_unfused(reasons.NEVER_CALLED)
    forward.stop()
    metrics: list[TokenMetrics] = []
    output = settle(output, forward.drops_logits, metrics)
    if is_eager and output is not None:
        forward.history.end_capture()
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
