"""A direct call with a bad argument raises an error that names it."""

import pytest
import torch

import flashloss

ARGUMENT_ERRORS = (ValueError, TypeError, RuntimeError, IndexError)


def floats(*shape, dtype=torch.float32):
    return torch.full(shape, 0.5, dtype=dtype)


def integers(*shape, dtype=torch.int64):
    return torch.zeros(shape, dtype=dtype)


CLASSES = {"input": floats(4, 3), "target": integers(4), "weight": floats(3)}
ELEMENTS = {"input": floats(4, 3), "target": floats(4, 3)}
HEAD = {"input": floats(4, 8), "linear_weight": floats(3, 8), "linear_bias": floats(3)}
GOOD = {
    "cross_entropy": CLASSES | {"sample_weight": floats(4)},
    "linear_cross_entropy": CLASSES | HEAD,
    "log_probs": {"input": floats(4, 3), "index": integers(4, 2)},
    "linear_log_probs": HEAD | {"index": integers(4, 2)},
    "nll_loss": CLASSES,
    "binary_cross_entropy": ELEMENTS | {"weight": floats(3)},
    "binary_cross_entropy_with_logits": ELEMENTS | {"weight": floats(3), "pos_weight": floats(3)},
    "sigmoid_focal_loss": ELEMENTS,
    "soft_margin_loss": ELEMENTS,
    "smooth_l1_loss": ELEMENTS,
    "kl_div": ELEMENTS,
}
WEIGHTED_REGRESSIONS = ("mse_loss", "l1_loss", "huber_loss")
GOOD |= dict.fromkeys(WEIGHTED_REGRESSIONS, ELEMENTS | {"weight": floats(4, 3)})
BOTH_CROSS_ENTROPIES = ("cross_entropy", "linear_cross_entropy")
OVER_CLASSES = (*BOTH_CROSS_ENTROPIES, "nll_loss")
LOG_PROBS = ("log_probs", "linear_log_probs")
HEADS = ("linear_cross_entropy", "linear_log_probs")
SCALED = (*BOTH_CROSS_ENTROPIES, *LOG_PROBS)
POINTWISE = tuple(loss for loss in GOOD if loss not in (*OVER_CLASSES, *LOG_PROBS))

# The losses, what the message names, and the arguments that change.
MEANINGLESS = [
    ((*OVER_CLASSES, *POINTWISE), "reduction", {"reduction": "average"}),
    (["mse_loss"], "reduction", {"reduction": "batchmean"}),
    *((["smooth_l1_loss"], "beta", {"beta": value}) for value in (-1.0, torch.nan, 1e-50)),
    *((["huber_loss"], "delta", {"delta": value}) for value in (0.0, -1.0, torch.nan)),
    *((["sigmoid_focal_loss"], "alpha", {"alpha": value}) for value in (1.5, torch.nan)),
    *((["sigmoid_focal_loss"], "gamma", {"gamma": value}) for value in (-1.0, torch.nan, 1e39)),
    (SCALED, "logit_scale", {"logit_scale": torch.inf}),
    (SCALED, "softcap", {"softcap": 1e39}),
    (BOTH_CROSS_ENTROPIES, "normalizer", {"normalizer": 2.0, "reduction": "sum"}),
    (BOTH_CROSS_ENTROPIES, "normalizer", {"normalizer": 2.0, "reduction": "none"}),
    *(
        (SCALED, name, {name: value})
        for name in ("softcap", "temperature")
        for value in (0.0, -1.0, torch.nan)
    ),
    *(
        (BOTH_CROSS_ENTROPIES, "label_smoothing", {"label_smoothing": value})
        for value in (-0.1, 1.1, torch.nan)
    ),
    (["cross_entropy"], "probabilit", {"target": floats(4, 3), "return_stats": True}),
    (["cross_entropy"], "ignore_index", {"target": floats(4, 3), "ignore_index": 1}),
    (["cross_entropy"], "class", {"input": floats(4, 0), "weight": None}),
    (["linear_cross_entropy"], "probabilit", {"target": floats(4, 3)}),
    (HEADS, "chunk_size", {"chunk_size": 0}),
    (HEADS, "chunk_size", {"chunk_size": -4}),
    (HEADS, "max_saved_bytes", {"max_saved_bytes": -1}),
    (HEADS, "logits_dtype", {"logits_dtype": torch.int32}),
    (HEADS, "logits_dtype", {"logits_dtype": torch.float16}),
    (HEADS, "linear_weight", {"linear_weight": floats(0, 8), "linear_bias": None}),
    (["log_probs"], "class", {"input": floats(4, 0)}),
]

MISMATCHED = [
    (GOOD, "input", {"input": integers(4, 3)}),
    ((*OVER_CLASSES, *LOG_PROBS), "input", {"input": floats()}),
    (LOG_PROBS, "index", {"index": None}),
    (LOG_PROBS, "index", {"index": integers(5)}),
    (LOG_PROBS, "index", {"index": integers(5, 2)}),
    (LOG_PROBS, "index", {"index": integers()}),
    (LOG_PROBS, "index", {"index": integers(4, 2, 2)}),
    (LOG_PROBS, "index", {"index": integers(4, dtype=torch.int16)}),
    (LOG_PROBS, "index", {"index": floats(4)}),
    (LOG_PROBS, "index", {"index": floats(4, 3)}),
    (OVER_CLASSES, "target", {"target": integers(5)}),
    (OVER_CLASSES, "target", {"target": integers(4, 1)}),
    (OVER_CLASSES, "target", {"target": integers(4, dtype=torch.int16)}),
    (OVER_CLASSES, "target", {"target": floats(4)}),
    (OVER_CLASSES, "weight", {"weight": floats(4)}),
    (OVER_CLASSES, "weight", {"weight": floats(1, 3)}),
    (BOTH_CROSS_ENTROPIES, "sample_weight", {"sample_weight": floats(3)}),
    (BOTH_CROSS_ENTROPIES, "sample_weight", {"sample_weight": floats(2, 4)}),
    (BOTH_CROSS_ENTROPIES, "normalizer", {"normalizer": floats(2)}),
    (["cross_entropy"], "target", {"target": integers(4, 3)}),
    (["cross_entropy", "log_probs"], "(?i)dim", {"dim": 2}),
    (["cross_entropy"], "partial_lse", {"partial_lse": floats(4)}),
    (["cross_entropy"], "partial_lse", {"partial_lse": floats(5, 2)}),
    (["cross_entropy"], "partial_lse", {"partial_lse": integers(4, 2)}),
    (HEADS, "linear_weight", {"linear_weight": floats(3, 7)}),
    (HEADS, "linear_weight", {"linear_weight": floats(8)}),
    (HEADS, "linear_weight", {"linear_weight": floats(3, 8).double()}),
    (HEADS, "linear_bias", {"linear_bias": floats(4)}),
    (HEADS, "linear_bias", {"linear_bias": integers(3)}),
    (POINTWISE, "target", {"target": floats(4, 2)}),
    (POINTWISE[:3], "target", {"target": floats(4, 1)}),
    (POINTWISE[:2], "weight", {"weight": floats(4)}),
    (WEIGHTED_REGRESSIONS, "weight", {"weight": floats(3)}),
    (WEIGHTED_REGRESSIONS, "weight", {"weight": floats(4, 3, dtype=torch.complex64)}),
    (POINTWISE[:2], "weight", {"weight": floats(2, 4, 3)}),
    (["binary_cross_entropy_with_logits"], "pos_weight", {"pos_weight": floats(4)}),
]


def each(table):
    cases = [
        pytest.param(loss, named, changes, id=f"{loss}-{index}-{'-'.join(changes)}")
        for index, (losses, named, changes) in enumerate(table)
        for loss in losses
    ]
    return pytest.mark.parametrize(("loss", "named", "changes"), cases)


def on(device, arguments):
    return {k: v.to(device) if torch.is_tensor(v) else v for k, v in arguments.items()}


@pytest.mark.parametrize("loss", GOOD)
def test_the_unchanged_arguments_are_good(device, loss):
    assert getattr(flashloss, loss)(**on(device, GOOD[loss])).isfinite().all()


@each(MEANINGLESS)
def test_meaningless_option(device, loss, named, changes):
    with pytest.raises(ValueError, match=named):
        getattr(flashloss, loss)(**on(device, GOOD[loss] | changes))


@pytest.mark.parametrize(
    ("loss", "name"),
    [
        ("smooth_l1_loss", "beta"),
        ("huber_loss", "delta"),
        ("sigmoid_focal_loss", "alpha"),
        ("sigmoid_focal_loss", "gamma"),
    ],
)
def test_pointwise_option_that_requires_grad(loss, name):
    with pytest.raises(TypeError, match=f"{name} gets no gradient"):
        getattr(flashloss, loss)(**ELEMENTS, **{name: floats().requires_grad_()})


@pytest.mark.parametrize("loss", [*WEIGHTED_REGRESSIONS, "smooth_l1_loss"])
def test_regression_warns_of_broadcasting(loss):
    with pytest.warns(UserWarning, match=r"shape \(4, 1\) and target of shape \(4,\)"):
        assert getattr(flashloss, loss)(floats(4, 1), floats(4), reduction="none").shape == (4, 4)


@pytest.mark.filterwarnings("ignore:.*are broadcast")
@each(MISMATCHED)
def test_wrong_shape_or_dtype(device, loss, named, changes):
    with pytest.raises(ARGUMENT_ERRORS, match=named):
        getattr(flashloss, loss)(**on(device, GOOD[loss] | changes))


@pytest.mark.parametrize(
    ("loss", "name"), [(loss, name) for loss in GOOD for name in GOOD[loss] if name != "input"]
)
@pytest.mark.parametrize("stray", ["cpu", "cuda"])
def test_wrong_device(cuda, loss, name, stray):
    arguments = on("cpu" if stray == cuda else cuda, GOOD[loss])
    arguments[name] = arguments[name].to(stray)
    with pytest.raises(ARGUMENT_ERRORS, match=name):
        getattr(flashloss, loss)(**arguments)


@pytest.mark.parametrize("loss", LOG_PROBS)
@pytest.mark.parametrize(
    "index", [[0, 1, 3, 2], [[0, 1], [2, -1], [0, 3], [1, 1]]], ids=["one", "two"]
)
def test_index_beyond_the_classes(device, loss, index):
    flashloss.configure(check_targets=True)
    arguments = on(device, GOOD[loss] | {"index": torch.tensor(index)})
    with pytest.raises(IndexError, match=r"3 .*out of range for 3 classes"):
        getattr(flashloss, loss)(**arguments)


@pytest.mark.parametrize("name", ["lse", "grad_output"])
def test_backward_primitive_checks_what_it_is_given(device, name):
    arguments = CLASSES | {"grad_output": floats(), "lse": floats(4).double()}
    arguments[name] = arguments[name].new_ones(3)
    with pytest.raises(ARGUMENT_ERRORS, match=name):
        torch.ops.flashloss.cross_entropy_backward(**on(device, arguments))
