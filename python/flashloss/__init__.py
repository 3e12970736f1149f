"""PyTorch's losses at GPU memory speed."""

import _flashloss_autoload

from . import _pickles, distributed, integrations, nn  # noqa: F401
from ._fuse import fuse_head, unfuse_head
from ._fusion import compiled as _compiled  # noqa: F401  (hooks into torch.compile)
from ._losses.class_losses import cross_entropy, linear_cross_entropy, nll_loss
from ._losses.distillation import distillation_loss, linear_distillation_loss
from ._losses.log_probs import linear_log_probs, log_probs
from ._losses.pointwise import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    sigmoid_focal_loss,
    smooth_l1_loss,
    soft_margin_loss,
)
from ._losses.results import CrossEntropyStats, DistillationStats
from ._losses.token_loss import linear_token_loss
from ._override.switch import disable, enable, enabled, is_enabled
from ._runtime.library import build_info
from ._runtime.settings import configure, settings
from ._runtime.stats import reset_stats, stats

__version__ = build_info().version

__all__ = [
    "CrossEntropyStats",
    "DistillationStats",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "build_info",
    "configure",
    "cross_entropy",
    "disable",
    "distillation_loss",
    "distributed",
    "enable",
    "enabled",
    "fuse_head",
    "huber_loss",
    "integrations",
    "is_enabled",
    "kl_div",
    "l1_loss",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_log_probs",
    "linear_token_loss",
    "log_probs",
    "mse_loss",
    "nll_loss",
    "nn",
    "reset_stats",
    "settings",
    "sigmoid_focal_loss",
    "smooth_l1_loss",
    "soft_margin_loss",
    "stats",
    "unfuse_head",
]

_flashloss_autoload.enable_from_environment()
