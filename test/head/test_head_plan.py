"""What the head plans for a call."""

import pytest
import torch

from gemms import has_own_gemm

TRAINED, FROZEN = [True, True, False, False], [True, False, False, False]
LEARNED, NOTHING = [True, True, False, True], [False] * 4
TOKENS, CLASSES, HIDDEN = 16384, 2**17, 64


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def described(needed, *tensors, **options):
    text = torch.ops.flashloss._describe_head_plan(needed, *tensors, **options)
    return dict(choice.split("=") for choice in text.split())


def plan(needed=TRAINED, tokens=TOKENS, hidden=HIDDEN, classes=CLASSES, **options):
    tensors = meta(tokens, hidden), meta(classes, hidden), meta(tokens, dtype=torch.int64)
    return described(needed, *tensors, **options)


PICKS = {"index": meta(TOKENS, 2, dtype=torch.int64), "reduction": "none"}
TEACHER = {"teacher_input": meta(TOKENS, 8), "teacher_weight": meta(CLASSES, 8)}
SHARD = {"total_classes": 2 * CLASSES, "world_size": 2}
UNROUNDED = {"logits_dtype": torch.float32}
SMOOTH, SCALE = {"label_smoothing": 0.1}, {"needed": LEARNED, "learned_scale": meta()}


def test_a_plain_call():
    assert plan() == {
        "loss": "cross_entropy",
        "schedule": "chunks",
        "gemm": "library",
        "matrix": "logits",
        "dtype": "BFloat16",
        "chunk": "4096",
        "work": "sum_for_loss",
    }


@pytest.mark.parametrize(
    ("options", "loss", "chunk"),
    [
        ({"chunk_size": 100}, "cross_entropy", 100),
        (UNROUNDED, "cross_entropy", 1280),  # six bytes a logit
        (PICKS, "picks", 4096),
        (TEACHER | UNROUNDED, "distillation", 1536),  # ten bytes, within twice the limit
        (SHARD, "sharded", 4096),
        (SHARD | UNROUNDED | {"has_own_gemm": True}, "sharded", 1280),  # as with any back end
        ({"low_memory": True}, "cross_entropy", 1024),
    ],
)
def test_the_loss_and_its_chunk(options, loss, chunk):
    chosen = plan(**options)
    assert (chosen["loss"], int(chosen["chunk"])) == (loss, chunk)


@pytest.mark.parametrize(
    ("options", "work"),
    [
        ({"needed": NOTHING}, "nothing"),
        ({"reduction": "none"}, "nothing"),
        ({"reduction": "none", "max_saved_bytes": 2 * TOKENS * CLASSES}, "keep_matrix"),
        ({"reduction": "none", "max_saved_bytes": 2 * TOKENS * CLASSES - 1}, "nothing"),
        ({"tokens": 4096}, "keep_matrix"),
        ({"tokens": 4097}, "sum_for_loss"),
        ({"needed": FROZEN, "reduction": "none"}, "sum_for_loss"),
        ({"needed": FROZEN, "stats": True}, "sum_over_softmax"),
        ({"needed": FROZEN} | PICKS, "sum_over_softmax"),
        (TEACHER | {"max_saved_bytes": 2**40}, "sum_for_loss"),
    ],
)
def test_the_early_work(options, work):
    assert plan(**options)["work"] == work


@pytest.mark.parametrize(
    ("options", "schedule", "work"),
    [
        ({"reduction": "none"}, "sweep", "nothing"),
        ({"low_memory": True}, "sweep", "nothing"),
        ({"low_memory": True} | SHARD, "sweep", "nothing"),
        ({"low_memory": True, "tokens": 1024}, "chunks", "keep_matrix"),
        ({"low_memory": True, "needed": FROZEN}, "chunks", "sum_for_loss"),
        ({"low_memory": True} | TEACHER, "chunks", "sum_for_loss"),
        # The input's gradient is the larger one here.
        ({"low_memory": True, "classes": 8192, "tokens": 2**20}, "chunks", "sum_for_loss"),
        ({"reduction": "none", "classes": 8192, "tokens": 2**20}, "chunks", "nothing"),
        ({"classes": 2**20}, "sweep", "nothing"),
        ({"classes": 2**20, "chunk_size": 512}, "chunks", "sum_for_loss"),
        ({"classes": 2**20, "needed": FROZEN}, "chunks", "sum_for_loss"),
        ({"classes": 10**7, "needed": FROZEN}, "sweep", "nothing"),
    ],
)
def test_the_schedule(options, schedule, work):
    chosen = plan(**options)
    assert (chosen["schedule"], chosen["work"]) == (schedule, work)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("hopper", "exponentials", "BFloat16")),
        ({"softcap": 30.0}, ("hopper", "exponentials", "BFloat16")),
        ({"reduction": "none", "label_smoothing": 0.1}, ("hopper", "gradient", "BFloat16")),
        (SCALE, ("hopper", "exponentials", "BFloat16")),
        (SCALE | {"softcap": 30.0}, ("hopper", "logits", "Float")),
        (SCALE | {"stats": True}, ("hopper", "logits", "Float")),
        (SMOOTH, ("hopper", "exponentials", "BFloat16")),
        (SMOOTH | UNROUNDED, ("hopper", "logits", "Float")),
        (SMOOTH | {"softcap": 30.0}, ("library", "logits", "BFloat16")),
        (SMOOTH | {"weight": meta(CLASSES)}, ("library", "logits", "BFloat16")),
        (SMOOTH | {"classes": 1000}, ("library", "logits", "BFloat16")),
        ({"softcap": 100.0}, ("library", "logits", "BFloat16")),
        ({"hidden": 60}, ("library", "logits", "BFloat16")),
    ],
)
def test_the_back_end_on_a_device_with_our_own_gemm(options, expected):
    chosen = plan(has_own_gemm=True, **options)
    assert (chosen["gemm"], chosen["matrix"], chosen["dtype"]) == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_back_end_on_this_device(device, dtype):
    rows = torch.zeros(8, HIDDEN, dtype=dtype, device=device)
    chosen = described(TRAINED, rows, rows, rows[:, 0].long())
    is_ours = dtype == torch.bfloat16 and has_own_gemm(device)
    assert chosen["gemm"] == ("hopper" if is_ours else "library")


def test_a_bad_call_has_no_plan():
    with pytest.raises(ValueError, match="chunk_size must be positive"):
        plan(chunk_size=0)
