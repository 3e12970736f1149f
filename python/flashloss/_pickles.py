"""Pickles name a function or a class by its module, and earlier releases had these names."""

import sys

from ._losses import class_losses, distillation, log_probs, pointwise
from ._runtime import library

sys.modules |= {
    "flashloss._library": library,
    "flashloss._functional": class_losses,
    "flashloss._distillation": distillation,
    "flashloss._log_probs": log_probs,
    "flashloss._pointwise": pointwise,
}
