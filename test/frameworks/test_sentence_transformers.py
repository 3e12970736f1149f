"""The manual's recipe for in-batch negatives against the loss of sentence-transformers."""

import pytest
import torch

from frameworks import require_framework
from recipes import assert_same_loss

require_framework("sentence-transformers")

from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss


@pytest.mark.parametrize("negatives", [0, 2])
def test_in_batch_negatives(negatives, device):
    def formula(*embeddings):
        return MultipleNegativesRankingLoss(None).compute_loss_from_embeddings([*embeddings], None)

    embeddings = torch.randn(2 + negatives, 12, 16, device=device)
    assert_same_loss("in_batch_negatives", formula, [*embeddings])
