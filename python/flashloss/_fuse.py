"""`fuse_head` for any module that has a linear head."""

import sys
from typing import TypeVar

from torch import nn

from ._fusion.eager import fused_linear
from ._losses.errors import check_type
from .integrations import _fused_head
from .integrations.transformers import fuse_models

_Module = TypeVar("_Module", bound=nn.Module)


def fuse_head(
    module: _Module, *, fuse_evaluation: bool = True, token_metrics: bool = False
) -> _Module:
    """Makes a head return deferred logits, and returns `module`.

    Deferred logits are a tensor that is computed only if something needs its values. A cross
    entropy, log-probabilities and their statistics do not: they run on `linear_cross_entropy`,
    wherever the program takes them.

    Args:
        module: An `nn.Linear`, an adapter of peft around one, a transformers model, or a wrapper
            that holds such a model.
        fuse_evaluation: For a transformers model, whether calls in evaluation mode or under
            `no_grad` defer too. Those of `generate` never do.
        token_metrics: For a transformers model, adds `token_accuracy` and `entropy` to the output
            of a call with `labels`.
    """
    check_type("module", module, nn.Module)
    layer = module.get_base_layer() if hasattr(type(module), "get_base_layer") else module  # type: ignore[operator]
    if isinstance(layer, nn.Linear):
        if token_metrics or not fuse_evaluation:
            raise ValueError(
                "flashloss: fuse_evaluation and token_metrics are for a transformers model. A "
                "linear layer defers in every call, and its logits give their own statistics"
            )
        fused_linear.install(module, layer)
    elif "transformers" not in sys.modules or not fuse_models(
        module, _fused_head.Options(fuse_evaluation, token_metrics, drops_logits=False)
    ):
        raise ValueError(
            "flashloss: fuse_head takes an nn.Linear, or a transformers model whose "
            f"get_output_embeddings() gives its head, and {type(module).__name__} is neither. For "
            "a model of your own, pass its last layer, as in fuse_head(model.lm_head)"
        )
    return module


def unfuse_head(module: _Module) -> _Module:
    """Undoes `fuse_head` in `module` and in all that it holds, and returns it.

    Logits that were deferred before stay valid.
    """
    check_type("module", module, nn.Module)
    for each in module.modules():
        _fused_head.uninstall(each)
        fused_linear.uninstall(each)
    return module
