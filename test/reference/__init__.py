"""Every loss and its gradients in float64, from closed formulas that share no code with flashloss.

Stock float64 will not do: it loses a confident token, and makes NaN of zero times infinity.

Each function takes its namesake's arguments and `upstream`, the gradients of its outputs by name.
It returns the outputs and the gradients ("grad_<argument>") by name, each as an `Exact`.
"""

# ruff: noqa: F403
from .class_losses import *
from .distillation import *
from .exact import *
from .heads import *
from .pointwise_losses import *
