"""The manual's RNN-T recipe against torchaudio's loss of whole logits."""

import pytest
import torch

from frameworks import require_framework
from recipes import assert_same_loss

require_framework("torchaudio")

from torchaudio.functional import rnnt_loss


@pytest.mark.parametrize("blank", [0, -1])
def test_transducer(blank, device):
    def formula(joint, weight, labels, frames, lengths, blank):
        return rnnt_loss(joint @ weight.T, labels.int(), frames, lengths, blank=blank)

    learned = [torch.randn(3, 7, 5, 16, device=device), torch.randn(40, 16, device=device) / 4]
    labels = torch.randint(1, 39, (3, 4), device=device)
    frames, lengths = torch.tensor([[7, 5, 6], [2, 4, 3]], dtype=torch.int32, device=device)
    given = labels, frames, lengths
    assert_same_loss("transducer", formula, learned, *given, dtype=torch.float32, blank=blank)
