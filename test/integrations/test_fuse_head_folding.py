"""What a model may compute between its head and its loss."""

import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import flashloss
from flashloss.integrations.transformers import causal_lm_loss
from language_models import (
    LLAMA,
    SIZES,
    VOCABULARY,
    assert_agree,
    assert_fused,
    assert_unfused,
    fused_copy,
    make_batch,
    make_model,
    processed,
    transformers,
)

pytestmark = pytest.mark.filterwarnings("error:fuse_head")


def overwrite_a_class(logits):
    logits[..., 0] = -5.0
    return logits


def scale_through_an_alias(logits):
    alias = logits
    alias /= 2
    return logits


def write_after_deriving(logits):
    doubled = logits * 2
    logits.zero_()
    return doubled


def unsqueeze_in_place(logits):
    assert logits.unsqueeze_(0).ndim == 4
    return logits[0]


def write_through_a_view(logits):
    last = logits[:, 1:]
    last *= 2
    return logits


KNOWN = {
    "scale": lambda x: 0.5 * torch.div(x * 3, 4.0),
    "softcap": lambda x: (torch.tanh(x * 0.7 / 2) * 2).div(0.8),
    "bare tanh": lambda x: x.tanh(),
    "casts": lambda x: x.to(x.device).float().contiguous().to(torch.float32),
    "in place": scale_through_an_alias,
    "last tokens": lambda x: x[:, -5:].contiguous(),
    "padded vocabulary": lambda x: x[..., :-1],
    "flatten": lambda x: x.flatten(0, 1).view(*x.shape[:2], -1),
    "bias": lambda x: (torch.arange(VOCABULARY)[None] / 50 + x) / 2,
    "queries": lambda x: x * (x.numel() / len(x) / 999 + x.requires_grad + x.is_floating_point()),
    "views": lambda x: x.view(-1, x.size(-1)).reshape(x.shape),
}
UNKNOWN = {
    "negative scale": lambda x: x * -1,
    "tensor as scale": lambda x: torch.linspace(1, 2, VOCABULARY) * x,
    "offset": lambda x: x / 2 + torch.arange(VOCABULARY) / 50,
    "0-dim tensor after a cap": lambda x: x.tanh() * torch.tensor(2.0),
    "bias after a scale": lambda x: x * torch.tensor(2.0) + torch.arange(VOCABULARY) / 50,
    "two caps": lambda x: torch.tanh(x.tanh() * 3),
    "rounding": lambda x: x.div(0.5, rounding_mode="floor") + x,
    "narrowing": lambda x: x.to(torch.bfloat16).float(),
    "function": lambda x: F.log_softmax(x.clamp(max=1), -1),
    "list": lambda x: torch.cat([x, x], dim=-1),
    "comparison": lambda x: torch.where(x > 0, x, -x),
    "fancy index": lambda x: x[torch.tensor([2, 0, 1])],
    "overwrite": overwrite_a_class,
    "new shape in place": unsqueeze_in_place,
    "write through a view": write_through_a_view,
    "NumPy": lambda x: x * float(x.detach().numpy().std()),
    "late write": write_after_deriving,
}


@pytest.mark.parametrize("name", KNOWN)
def test_known_processing_is_fused(name):
    stock, batch = processed(KNOWN[name]), make_batch()
    batch["labels"].clamp_(max=VOCABULARY - 2)
    assert_fused(fused_copy(stock), stock, batch)


@pytest.mark.parametrize("name", UNKNOWN)
def test_unknown_processing_is_right_unfused(name):
    stock = processed(UNKNOWN[name])
    assert_unfused(fused_copy(stock), stock, make_batch(), "needs their values")


def test_models_own_cross_entropy_is_fused():
    loss = torch.nn.CrossEntropyLoss(torch.rand(VOCABULARY), reduction="sum", label_smoothing=0.1)

    def criterion(logits, labels):
        return loss(logits[..., :-1, :].contiguous().view(-1, VOCABULARY), labels[:, 1:].flatten())

    stock = processed(lambda x: x, criterion)
    assert_fused(fused_copy(stock), stock, make_batch())


def test_users_loss_function_is_kept():
    def loss_function(logits, labels, vocab_size):
        return causal_lm_loss(logits, labels, vocab_size) + logits.logsumexp(-1).square().mean()

    stock = make_model()
    stock.loss_function = loss_function
    assert_fused(fused_copy(stock), stock, make_batch())


def test_boolean_selection_of_tokens_is_fused(device):
    def criterion(logits, labels):
        keep = labels % 3 != 0
        return F.cross_entropy(logits[keep].contiguous().view(-1, VOCABULARY), labels[keep])

    stock = processed(lambda x: x.float(), criterion).to(device)
    assert_fused(fused_copy(stock), stock, make_batch(device))


LEARNED = {
    "bias": ((VOCABULARY,), lambda bias, x: bias + x),
    "scale": ((), lambda scale, x: 0.5 * x * -scale.exp()),
    "temperature and softcap": ((), lambda scale, x: (scale * x / scale.exp()).tanh() * 3),
}


@pytest.mark.parametrize("name", LEARNED)
def test_learned_operand_is_fused_and_gets_its_gradient(name, device):
    shape, process = LEARNED[name]
    stock = processed(None)
    stock.operand = torch.nn.Parameter(torch.rand(shape) + 0.5)
    model = fused_copy(stock.to(device))
    for each in (model, stock):
        each.process = partial(process, each.operand)
    assert_fused(model, stock, make_batch(device))
    assert_agree([model.operand.grad], [stock.operand.grad])


@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_bias_that_is_added_in_float32_is_not_rounded(autocast, is_hooked, device):
    def criterion(logits, labels):
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.1)
        if is_hooked:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                logits.register_hook(lambda gradient: gradient)
        return loss

    def run(model):
        with torch.autocast(device, torch.float16, enabled=autocast):
            loss = model(**batch).loss
        return loss, *torch.autograd.grad(loss, model.lm_head.weight)

    dtype = torch.float32 if autocast else torch.float16
    # Float16 has no room for the first, and leaves the logits beside the second no digits.
    bias = torch.full((VOCABULARY,), -1e5 if autocast else -3e4, dtype=dtype, device=device)
    if autocast:
        bias[::2] = 0
    stock = processed(lambda x: x.float() + bias, criterion).to(device, dtype)
    batch = make_batch(device)
    flashloss.reset_stats()
    assert_agree(run(fused_copy(stock)), run(stock), torch.bfloat16)
    assert flashloss.stats()["fuse_head"]["fused"] == 1


BERT = SIZES | {
    "intermediate_size": 48,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
BART = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "dropout": 0.0}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "kind, task, sizes",
    [("bert", "MaskedLM", BERT), ("xlm-roberta", "MaskedLM", BERT), ("bart", "Seq2SeqLM", BART)],
    ids=["bert", "xlm-roberta", "bart"],
)
def test_encoders_and_seq2seq_models_are_fused(kind, task, sizes, autocast):
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCABULARY, **sizes)
    stock = getattr(transformers, f"AutoModelFor{task}").from_config(config).train()
    bias = stock.final_logits_bias if kind == "bart" else stock.get_output_embeddings().bias
    torch.nn.init.normal_(bias)
    dtype = torch.bfloat16 if autocast else torch.float32
    assert_fused(fused_copy(stock), stock, make_batch(), dtype=dtype, autocast=autocast)


def test_model_that_keeps_the_labels_from_its_language_model_is_fused():
    text = LLAMA | {"vocab_size": VOCABULARY, "head_dim": 16, "intermediate_size_mlp": 48}
    vision = SIZES | {"intermediate_size": 8, "image_size": 28, "vision_output_dim": 8}
    vision |= {"projector_input_dim": 8, "projector_output_dim": 8}
    config = transformers.Llama4Config(text_config=text | {"moe_layers": []}, vision_config=vision)
    stock, batch = transformers.Llama4ForConditionalGeneration(config).train(), make_batch()
    stock.vision_model.requires_grad_(False)
    stock.multi_modal_projector.requires_grad_(False)
    model = fused_copy(stock)
    assert_fused(model, stock, batch)
    model.language_model.register_forward_hook(lambda *_: None)
    assert_fused(model, stock, batch)
