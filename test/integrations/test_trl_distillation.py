"""What we answer to TRL's distillation and GKD trainers, against TRL's own code."""

import pytest
import torch

import flashloss
from distilling import BETAS
from flashloss.integrations import trl as switch
from problems import normal, random_head
from stock import assert_agree, with_gradients

distillation = pytest.importorskip("trl.trainer.distillation_trainer")
gkd = pytest.importorskip("trl.experimental.gkd.gkd_trainer")

every_beta = pytest.mark.parametrize("beta", BETAS)


@pytest.fixture(autouse=True)
def switched_off_afterwards():
    yield
    switch.disable()


def compare(function, *arguments, counters, precision=torch.float32, **options):
    expected = with_gradients(function)(*arguments, **options)
    flashloss.reset_stats()
    switch.enable()
    got = with_gradients(function)(*arguments, **options)
    assert flashloss.stats()["trl"] == counters
    assert_agree(got, expected, precision)


SERVED = {"fused": 1, "fallbacks": {}}


@every_beta
@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize("rows", [None, 67], ids=["whole", "padded"])
def test_divergence_of_two_heads(beta, autocasts, rows, device):
    hidden, weight, _ = random_head(12, 75, torch.float32, device, 16)
    teacher_hidden, teacher_weight, _ = random_head(12, 75, torch.float32, device, 24)
    bias, teacher_bias = normal((2, 75), torch.float32, device)
    mask = (torch.arange(12, device=device) % 3).view(2, 6)

    def loss(hidden, weight, bias):
        with torch.autocast(device, torch.bfloat16, autocasts):
            total, entropy, _ = distillation._chunked_divergence_loss(
                hidden.view(2, 6, 16),
                teacher_hidden.view(2, 6, 24),
                weight,
                torch.nn.Parameter(teacher_weight),
                mask,
                beta,
                student_lm_head_bias=bias,
                teacher_lm_head_bias=teacher_bias,
                student_logit_scale=1.5,
                teacher_final_logit_softcapping=5.0,
                temperature=0.8,
                vocab_size=rows,
            )
        assert not entropy.requires_grad
        return torch.stack([total, entropy / 8])

    leaves = [each.clone().requires_grad_() for each in (hidden, weight, bias)]
    precision = torch.bfloat16 if autocasts else torch.float32
    compare(loss, *leaves, counters=SERVED, precision=precision)


def gkd_loss(*arguments, **options):
    return gkd.GKDTrainer.generalized_jsd_loss(*arguments, **options)


def gkd_arguments(device):
    student, teacher = normal((2, 3, 5, 40), torch.float32, device)
    labels = torch.tensor([[-100, 4, 9, 2, -100]] * 3, device=device)
    return student.clone().requires_grad_(), teacher, labels


@every_beta
@pytest.mark.parametrize(
    "options",
    [{}, {"labels": None}, {"reduction": "sum"}, {"num_items_in_batch": torch.tensor(20)}],
    ids=lambda options: "-".join(options),
)
def test_gkd_loss(beta, options, device):
    student, teacher, labels = gkd_arguments(device)
    options = {"labels": labels, "beta": beta, "temperature": 2.0} | options
    compare(gkd_loss, student, teacher, counters=SERVED, **options)


@pytest.mark.parametrize("options", [{}, {"num_items_in_batch": 20}], ids="-".join)
def test_gkd_loss_of_two_fused_heads(options, device):
    heads = torch.nn.Linear(8, 50, device=device), torch.nn.Linear(8, 50, device=device)
    heads[1].requires_grad_(False)
    hidden, labels = torch.randn(3, 6, 8, device=device), torch.randint(50, (3, 5), device=device)
    labels[0, :3] = -100

    def step():
        loss = gkd_loss(*(head(hidden)[:, :-1] for head in heads), labels, **options)
        return [loss, *torch.autograd.grad(loss, [*heads[0].parameters()])]

    expected = step()
    flashloss.reset_stats()
    switch.enable()
    for head in heads:
        flashloss.fuse_head(head)
    assert_agree(step(), expected, torch.float32)
    assert flashloss.stats()["trl"] == SERVED
    assert flashloss.stats()["fuse_head"]["fallbacks"] == {}


def test_gkd_batch_without_a_label_gives_zero(device):
    student, teacher, labels = gkd_arguments(device)
    compare(gkd_loss, student, teacher, torch.full_like(labels, -100), counters=SERVED)


@pytest.mark.parametrize("reason", ["a reduction over classes", "a teacher that requires grad"])
def test_what_we_cannot_serve_goes_to_trl_and_is_counted(reason):
    student, teacher, labels = gkd_arguments("cpu")
    teacher = teacher.clone().requires_grad_("teacher" in reason)
    reduction = "none" if "reduction" in reason else "sum"
    counters = {"fused": 0, "fallbacks": {reason: 1}}
    compare(gkd_loss, student, teacher, labels, reduction=reduction, counters=counters)


@pytest.mark.parametrize(
    "owner, name",
    [(distillation, "ChunkedDivergenceFunction"), (gkd.GKDTrainer, "generalized_jsd_loss")],
    ids=["distillation", "GKD"],
)
def test_trainer_that_has_changed_is_left_alone_with_a_warning(owner, name, monkeypatch):
    changed = staticmethod(lambda logits: logits)
    monkeypatch.setattr(owner, name, changed)
    with pytest.warns(UserWarning, match=r"trainer of trl \S+ is not supported"):
        switch.enable()
    assert vars(owner)[name] is changed
