"""A real `Trainer` under each switch: stock's losses, gradients and metrics, at no higher peak."""

import copy

import pytest
import torch

import flashloss
from language_models import LLAMA, SIZES, VOCABULARY, assert_agree, make_model, transformers
from memory import peak_bytes_on
from training import accelerate, compare_runs, make_rows, own_loss, switched_on, train

pytestmark = pytest.mark.filterwarnings("error:fuse_head")

# Four micro-batches of training, and four batches of evaluation.
CALLS = 8


@pytest.fixture(autouse=True)
def accelerate_starts_anew():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


WAYS = {
    "plain": {},
    "bfloat16": {"bf16": True},
    "smoothing": {"label_smoothing_factor": 0.1},
    "smoothing in bfloat16": {"label_smoothing_factor": 0.1, "bf16": True},
    "compute_loss_func": {"trainer_options": {"compute_loss_func": own_loss}},
}


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("way", WAYS)
def test_head_is_fused(kind, way, device, tmp_path):
    counters = compare_runs(make_model(kind, device), make_rows(), device, tmp_path, **WAYS[way])
    assert counters["fused"] >= CALLS and counters["fallbacks"] == {}


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    ],
    ids=["elsewhere", "on the head", "head to save"],
)
def test_lora(options, device, tmp_path):
    model = with_lora(make_model("llama", device), **options)
    counters = compare_runs(model, make_rows(), device, tmp_path)
    assert counters == {"fused": CALLS, "fallbacks": {}}


def test_vision_language_model(device, tmp_path):
    vision = SIZES | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    config = transformers.LlavaConfig(
        text_config=LLAMA | {"model_type": "llama", "vocab_size": VOCABULARY},
        vision_config=vision | {"intermediate_size": 8},
        image_token_index=0,
        vision_feature_layer=-1,
    )
    rows = make_rows()
    for row in rows:
        row["input_ids"][:4], row["pixel_values"] = 0, torch.randn(3, 8, 8)
    model = transformers.LlavaForConditionalGeneration(config).to(device)
    assert compare_runs(model, rows, device, tmp_path) == {"fused": CALLS, "fallbacks": {}}


@pytest.mark.parametrize("reads_all", [False, True])
def test_metrics(reads_all, device, tmp_path):
    options = {"compute_metrics": lambda found: {"score": abs(found.predictions).mean().item()}}
    if not reads_all:
        options["preprocess_logits_for_metrics"] = lambda logits, labels: logits.argmax(-1)
    counters = compare_runs(make_model("llama", device), make_rows(), device, tmp_path, options)
    assert ["keeps reading" in reason for reason in counters["fallbacks"]] == [
        False,
        True,
    ] * reads_all


def test_beside_ligers_other_kernels(cuda, tmp_path):
    liger = pytest.importorskip("liger_kernel.transformers")
    model = make_model("llama", cuda)
    liger.apply_liger_kernel_to_llama(model=model, rope=False, fused_linear_cross_entropy=False)
    # Liger binds its kernels to this very model, so a copy would run the original's layers.
    batch = {
        name: torch.stack([row[name] for row in make_rows()]).cuda()
        for name in ("input_ids", "labels")
    }
    results = []
    for context in (torch.enable_grad, switched_on):
        with context():
            loss = model(**batch).loss
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    assert_agree(*results)
    assert flashloss.stats()["fuse_head"] == {"fused": 1, "fallbacks": {}}


@pytest.mark.parametrize("route", ["cross_entropy_loss", "transformers", "fuse_head"])
def test_peak_in_bfloat16(route, device, tmp_path):
    """accelerate makes a float32 copy of the returned logits, beside whatever the loss holds."""

    def measure(model):
        run = train(model, rows, device, tmp_path, bf16=True, gradient_accumulation_steps=1)
        step = run.trainer.training_step
        return run, peak_bytes_on(device, lambda: step(run.trainer.model, batch, 4 * 63))

    stock = make_model("llama", device)
    stock.resize_token_embeddings(16384, mean_resizing=False)
    model, rows = copy.deepcopy(stock), make_rows(4, 64)
    batch = {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
    theirs, stock_peak = measure(stock)
    flashloss.reset_stats()
    switch = flashloss.enabled(device) if route == "cross_entropy_loss" else switched_on()
    with switch, flashloss.configure(fuse_heads=route == "fuse_head"):
        ours, peak = measure(model)
    assert flashloss.stats()[route] == {"fused": 5, "fallbacks": {}}
    assert (flashloss.stats()["fuse_head"]["fused"] > 0) == (route == "fuse_head")
    assert_agree(ours.logged.split(1), theirs.logged.split(1), torch.bfloat16)
    assert_agree(ours.gradients, theirs.gradients, torch.bfloat16)
    assert peak <= stock_peak * (0.6 if route == "fuse_head" else 1)
