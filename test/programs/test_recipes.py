"""The manual's recipes against their plain formulas in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from recipes import assert_same_loss


@pytest.fixture
def normal(device):
    return partial(torch.randn, device=device)


def test_full_softmax(normal, device):
    def formula(users, items, clicked):
        return F.cross_entropy((users @ items.T).mT, clicked, ignore_index=0)

    clicked = torch.randint(300, (4, 9), device=device).triu()
    assert_same_loss("full_softmax", formula, [normal(4, 9, 16), normal(300, 16)], clicked)


def test_sampled_softmax(normal, device):
    def formula(users, items, clicked, sampled, log_q):
        is_candidate = torch.isin(
            torch.arange(len(items), device=device), torch.cat([clicked, sampled])
        )
        logits = users @ items.T / 0.05 - log_q
        return F.cross_entropy(logits.masked_fill(~is_candidate, -torch.inf), clicked)

    clicked, sampled = torch.randint(60, (2, 24), device=device)
    embeddings = [normal(24, 16) / 4, normal(60, 16) / 4]
    assert_same_loss(
        "sampled_softmax", formula, embeddings, clicked, sampled, normal(60).log_softmax(0)
    )


def test_in_batch_negatives(normal):
    def formula(queries, *documents):
        scores = 20 * F.cosine_similarity(queries[:, None], torch.cat(documents), dim=-1)
        return -scores.log_softmax(1).diagonal().mean()

    assert_same_loss("in_batch_negatives", formula, [*normal(3, 12, 16)])


@pytest.mark.parametrize("noise", [10.0, 0.9], ids=["untrained", "trained"])
def test_arcface(noise, normal, device):
    def formula(faces, centres, person):
        cosines = F.cosine_similarity(faces[:, None], centres, dim=-1)
        angles = cosines.acos() + 0.5 * F.one_hot(person, len(centres))
        return F.cross_entropy(64 * angles.cos(), person)

    centres, person = normal(200, 64), torch.randint(200, (32,), device=device)
    assert_same_loss(
        "arcface", formula, [centres[person] + noise * normal(32, 64), centres], person
    )


def test_dino(normal):
    def formula(student, student_head, teacher, teacher_head, centre):
        wanted = ((teacher @ teacher_head.T - centre) / 0.04).softmax(-1)
        entropy = torch.special.entr(wanted).sum(-1).mean()
        return F.cross_entropy(student @ student_head.T / 0.1, wanted) - entropy

    student, teacher = F.normalize(normal(2, 12, 16), dim=-1)
    heads = F.normalize(normal(2, 200, 16), dim=-1)
    assert_same_loss("dino", formula, [student, heads[0]], teacher, heads[1], normal(200) / 10)


def test_weighted_denoising(normal):
    def formula(predicted, noise, weights):
        return ((predicted - noise).square().mean((1, 2, 3)) * weights).mean()

    predicted, noise = normal(2, 5, 4, 8, 8)
    assert_same_loss("weighted_denoising", formula, [predicted], noise, normal(5).exp())
