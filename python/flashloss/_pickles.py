"""Pickles name a function or a class by its module, and earlier releases had these names."""

import sys

from ._losses import class_losses, distillation, log_probs, pointwise

sys.modules |= {
    "flashloss._functional": class_losses,
    "flashloss._distillation": distillation,
    "flashloss._log_probs": log_probs,
    "flashloss._pointwise": pointwise,
}
