"""The losses over which the tests of the override run."""

import pytest
import torch

from reference import POINTWISE_LOSSES
from stock import LOSSES

CROSS_ENTROPY = LOSSES["cross_entropy"]
POINTWISE = [name for name, loss in LOSSES.items() if loss.forward_op in POINTWISE_LOSSES]
GUESSING = ["one_pass_cross_entropy", "one_pass_bce_with_logits", "one_pass_l1"]


@pytest.fixture(params=[*LOSSES, *GUESSING])
def loss(request, override):
    if request.param.startswith("one_pass_"):
        torch.ops.flashloss._set_setting("one_pass_min_bytes", 0)
    return LOSSES[request.param.removeprefix("one_pass_")]
