"""fuse_head's evaluation without logits, and its token metrics."""

import copy
import pickle

import pytest
import torch
from torch.utils._pytree import tree_map

import flashloss
from flashloss.integrations.transformers import fuse_head
from language_models import (
    assert_agree,
    compare_step,
    make_batch,
    make_model,
    processed,
    transformers,
)

pytestmark = pytest.mark.filterwarnings("error:fuse_head")


def half_predicted_batch(model, device="cpu"):
    """Random labels would leave the accuracy near zero."""
    batch = make_batch(device)
    with torch.no_grad():
        batch["labels"][1, 1:] = model(batch["input_ids"]).logits.argmax(-1)[1, :-1]
    return batch


def exact_metrics(logits, labels):
    kept = labels[:, 1:] != -100
    rows, target = logits.detach()[:, :-1][kept].double(), labels[:, 1:][kept]
    accuracy = (rows.argmax(-1) == target).double().mean()
    return [accuracy.float(), torch.special.entr(rows.softmax(-1)).sum(-1).mean().float()]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_without_logits(mode, device):
    stock = make_model("gemma2", device).eval()
    model = fuse_head(copy.deepcopy(stock), fuse_evaluation=True, token_metrics=True)
    model, batch = pickle.loads(pickle.dumps(model)), half_predicted_batch(stock, device)
    flashloss.reset_stats()
    with mode():
        ours, theirs = model(**batch), stock(**batch)
        assert torch.equal(model(batch["input_ids"]).logits, theirs.logits)
    assert ours.logits is None and isinstance(ours, type(theirs))
    assert flashloss.stats()["fuse_head"] == {"fused": 1, "fallbacks": {}}
    expected = [theirs.loss, *exact_metrics(theirs.logits, batch["labels"])]
    assert_agree([ours.loss, ours.token_accuracy, ours.entropy], expected)


@pytest.mark.parametrize("form", ["object", "tuple", "compiled"])
def test_metrics_of_a_training_step(form):
    stock = make_model()
    stock.model.layers = stock.model.layers[:0]  # They take long to compile.
    model = run = fuse_head(copy.deepcopy(stock), token_metrics=True)
    if form == "compiled":
        torch.compiler.reset()
        run = torch.compile(model, backend="aot_eager", fullgraph=True)
    batch = half_predicted_batch(stock) | {"return_dict": form != "tuple"}
    ours, theirs = compare_step(model, stock, batch, run=run)
    ours = tree_map(lambda leaf: leaf, ours)  # as DDP rebuilds it
    assert_agree(ours[-2:], exact_metrics(theirs[1], batch["labels"]))
    assert not ours[-1].requires_grad


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_that_needs_the_logits_gets_them(mode):
    stock, batch = processed(lambda x: (x / 2).clamp_(max=1)).eval(), make_batch()
    model = fuse_head(copy.deepcopy(stock), fuse_evaluation=True, token_metrics=True)
    flashloss.reset_stats()
    with mode(), pytest.warns(UserWarning, match="needs their values"):
        ours, theirs = model(**batch), stock(**batch)
    assert_agree([ours.loss, ours.logits], [theirs.loss, theirs.logits])
    assert ours.token_accuracy is None and ours.entropy is None


def test_trainer_evaluates_without_logits(tmp_path):
    pytest.importorskip("accelerate")
    stock = make_model()
    model, batch = copy.deepcopy(stock), half_predicted_batch(stock)
    fuse_head(model, fuse_evaluation=True, token_metrics=True)
    data = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
    arguments = transformers.TrainingArguments(tmp_path, report_to="none", use_cpu=True)

    def compute_metrics(evaluation):
        accuracy, entropy = evaluation.predictions  # one value for each batch
        return {"accuracy": accuracy.mean(), "entropy": entropy.mean()}

    got = transformers.Trainer(model, arguments, compute_metrics=compute_metrics).evaluate(data)
    theirs = stock(**batch)
    assert_agree(
        [torch.tensor(float(got[f"eval_{name}"])) for name in ("loss", "accuracy", "entropy")],
        [theirs.loss.detach(), *exact_metrics(theirs.logits, batch["labels"])],
    )
