"""causal_lm_loss, and whole models against the untouched one, which runs stock PyTorch."""

import copy

import pytest
import torch

import flashloss
import reference
from comparison import assert_all_close, forbidding_syncs, peak_bytes
from flashloss.integrations.transformers import causal_lm_loss, fuse_head
from language_models import (
    CONFIGS,
    VOCABULARY,
    assert_agree,
    assert_fused,
    compare_step,
    fused_copy,
    make_batch,
    make_model,
    transformers,
    with_causal_lm_loss,
)
from problems import labels_for, normal
from routes import differentiate, expected_by

pytestmark = pytest.mark.filterwarnings("error:fuse_head")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("count", [None, 17, torch.tensor(17), torch.tensor([17])], ids=repr)
def test_causal_lm_loss(device, dtype, shifted, count):
    logits = normal((3, 8, VOCABULARY), dtype, device)[:, 1:].requires_grad_()
    labels = labels_for(logits, 2, ignore_index=-1)
    target = labels.roll(-1, 1).index_fill(1, torch.tensor([6], device=device), -1)
    keywords = {"num_items_in_batch": count, "ignore_index": -1, "output_attentions": False}
    if shifted:
        labels, keywords["shift_labels"] = None, target.flatten().cpu()
    loss = causal_lm_loss(logits, labels, VOCABULARY, **keywords)

    options = {"dim": 2, "ignore_index": -1, "normalizer": None if count is None else 17}
    expected = reference.cross_entropy(logits, target, {"loss": 0.75}, **options)
    expected = expected_by("override", "cross_entropy", logits, expected)
    assert_all_close(differentiate(loss, {"input": logits}, 0.75), expected)


def test_causal_lm_loss_rejects_labels_that_do_not_fit():
    logits = torch.zeros(2, 3, 5)
    with pytest.raises(ValueError, match=r"labels of shape \(2, 4\)"):
        causal_lm_loss(logits, torch.zeros(2, 4, dtype=torch.int64), 5)
    with pytest.raises(ValueError, match="needs labels or shift_labels"):
        causal_lm_loss(logits, None, 5)


def test_causal_lm_loss_neither_copies_the_logits_nor_syncs(cuda):
    logits = normal((4, 257, 32000), torch.bfloat16, cuda).requires_grad_()
    labels, count = labels_for(logits, 2), torch.tensor(900, device=cuda)
    with forbidding_syncs():
        peak = peak_bytes(
            lambda: torch.autograd.grad(causal_lm_loss(logits, labels, 32000, count), logits)
        )
    assert peak < 1.1 * logits.nbytes


@pytest.mark.parametrize("kind", CONFIGS)
def test_model_trains_as_stock(kind, device):
    stock, batch = make_model(kind, device), make_batch(device)
    ours, theirs = compare_step(with_causal_lm_loss(stock), stock, batch)
    assert torch.equal(ours.logits, theirs.logits)

    model = fused_copy(stock)
    assert_fused(model, stock, batch)
    count = torch.tensor(40, device=device)
    assert_fused(model, stock, batch | {"num_items_in_batch": count})
    assert_fused(model, stock, batch | {"shift_labels": batch["labels"].flip(0)})


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_fused_head_in_bfloat16(kind, device):
    stock, batch = make_model(kind, device), make_batch(device)
    assert_fused(fused_copy(stock), stock, batch, dtype=torch.bfloat16, autocast=True)
    stock.to(torch.bfloat16)
    assert_fused(fused_copy(stock), stock, batch, dtype=torch.bfloat16)


def test_fused_head_never_holds_the_logits(cuda):
    model = fuse_head(make_model("gemma2", cuda))
    model.resize_token_embeddings(1 << 17, mean_resizing=False)
    tokens = torch.randint(1 << 17, (512, 64), device=cuda)
    peak = peak_bytes(lambda: model(input_ids=tokens, labels=tokens).loss.backward())
    assert peak < tokens.numel() * (1 << 17) * 4 / 4


@pytest.mark.parametrize("change", [with_causal_lm_loss, fused_copy])
def test_trainer_with_gradient_accumulation(change, device, tmp_path):
    pytest.importorskip("accelerate")
    stock = make_model("llama", device)
    model, start = change(stock), copy.deepcopy(stock)
    rows = torch.randint(VOCABULARY, (24, 9))
    # Batches keep different numbers of labels, so a mean of their means would differ.
    data = [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(9) < index % 8, -100)}
        for index, row in enumerate(rows)
    ]
    arguments = transformers.TrainingArguments(
        output_dir=tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.1,
        max_grad_norm=0.0,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=device == "cpu",
    )
    had_logits = []
    model.register_forward_hook(lambda _, __, output: had_logits.append(output.logits is not None))

    def train(each):
        trainer = transformers.Trainer(each, arguments, train_dataset=data)
        losses = trainer.train().training_loss, trainer.evaluate(data[:2])["eval_loss"]
        pairs = zip(each.parameters(), start.parameters(), strict=True)
        return torch.tensor(losses), [after - before for after, before in pairs]

    (losses, updates), (stock_losses, stock_updates) = train(model), train(stock)
    assert_agree([losses], [stock_losses])
    assert_agree(
        [torch.cat([u.flatten() for u in updates])],
        [torch.cat([u.flatten() for u in stock_updates])],
    )
    assert had_logits == [change is with_causal_lm_loss] * 12 + [True]


@pytest.fixture
def switch():
    yield flashloss.integrations.transformers
    flashloss.integrations.transformers.disable()


def test_enable_gives_every_model_our_loss_until_disable(switch, device):
    model, batch = make_model("llama", device), make_batch(device)
    default = model.loss_function
    stock = copy.deepcopy(model)
    stock.loss_function = default  # A loss that the user has chosen stays.
    switch.enable()
    switch.enable()
    flashloss.reset_stats()
    ours, theirs = compare_step(model, stock, batch)
    assert torch.equal(ours.logits, theirs.logits)
    assert flashloss.stats()["transformers"] == {"fused": 1, "fallbacks": {}}
    assert make_model("gpt2").loss_function is causal_lm_loss
    classifier = transformers.LlamaForSequenceClassification(model.config)
    assert classifier.loss_function is not causal_lm_loss
    fused = fused_copy(model)
    switch.disable()
    assert model.loss_function is default and fused.loss_function is causal_lm_loss


def test_enable_reaches_compiled_code(switch):
    torch.compiler.reset()
    model = make_model()
    model.model.layers = model.model.layers[:0]
    stock = copy.deepcopy(model)
    stock.loss_function = stock.loss_function
    switch.enable()
    flashloss.reset_stats()
    run = torch.compile(model, backend="aot_eager", fullgraph=True)
    compare_step(model, stock, make_batch(), run=run)
    assert flashloss.stats()["transformers"] == {"fused": 1, "fallbacks": {}}


def test_enable_leaves_an_exported_program_stock(switch):
    model = make_model()
    model.model.layers = model.model.layers[:0]
    switch.enable()
    graph = str(torch.export.export(model, (), make_batch()).graph)
    assert "cross_entropy" in graph and "flashloss" not in graph


def test_logits_that_we_cannot_serve_go_to_transformers():
    class Sharded(torch.Tensor):
        placements = ()

    logits, labels = torch.randn(2, 5, 7), torch.randint(7, (2, 5))
    flashloss.reset_stats()
    loss = causal_lm_loss(logits.as_subclass(Sharded), labels, 7, num_items_in_batch=3)
    assert flashloss.stats()["transformers"] == {"fused": 0, "fallbacks": {"DTensor": 1}}
    torch.testing.assert_close(loss.item(), causal_lm_loss(logits, labels, 7, 3).item())
