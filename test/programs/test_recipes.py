"""The manual's recipes against their plain formulas in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from recipes import RECIPES, assert_same_loss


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


def plain_arcface(faces, centres, person):
    cosines = F.cosine_similarity(faces[:, None], centres, dim=-1)
    angles = cosines.acos() + 0.5 * F.one_hot(person, len(centres))
    return F.cross_entropy(64 * angles.cos(), person)


@pytest.mark.parametrize("people", [200, 3])
@pytest.mark.parametrize("noise", [10.0, 0.9], ids=["untrained", "trained"])
def test_arcface(noise, people, normal, device):
    centres, person = normal(people, 64), torch.randint(people, (32,), device=device)
    noise *= 1 if people == 200 else 3  # or so few would leave no loss
    faces = centres[person] + noise * normal(32, 64)
    assert_same_loss("arcface", plain_arcface, [faces, centres], person)


@pytest.mark.parametrize("dtype, tolerance", [(torch.float16, 5e-3), (torch.bfloat16, 4e-2)])
def test_arcface_of_easy_and_hard_faces_in_16_bits(dtype, tolerance, normal, device):
    centres, person = normal(500, 128), torch.randint(500, (64,), device=device)
    noise = torch.tensor([0.01, 1.0, 1.5, 10.0], device=device).repeat(16)[:, None]
    learned = (centres[person] + noise * normal(64, 128)).to(dtype), centres.to(dtype)

    def gradients(function, dtype):
        leaves = [each.to(dtype).detach().requires_grad_() for each in learned]
        return torch.autograd.grad(function(*leaves, person), leaves)

    expected = gradients(plain_arcface, torch.float64)
    for ours, exact in zip(gradients(RECIPES["arcface"], dtype), expected, strict=True):
        assert (ours - exact).norm() <= tolerance * exact.norm()


def test_dino(normal):
    def formula(student, student_head, teacher, teacher_head, centre):
        wanted = ((teacher @ teacher_head.T - centre) / 0.04).softmax(-1)
        entropy = torch.special.entr(wanted).sum(-1).mean()
        return F.cross_entropy(student @ student_head.T / 0.1, wanted) - entropy

    student, teacher = F.normalize(normal(2, 12, 16), dim=-1)
    heads = F.normalize(normal(2, 200, 16), dim=-1)
    assert_same_loss("dino", formula, [student, heads[0]], teacher, heads[1], normal(1, 200) / 10)


def test_weighted_denoising(normal):
    def formula(predicted, noise, weights):
        return ((predicted - noise).square().mean((1, 2, 3)) * weights).mean()

    predicted, noise = normal(2, 5, 4, 8, 8)
    assert_same_loss("weighted_denoising", formula, [predicted], noise, normal(5).exp())
