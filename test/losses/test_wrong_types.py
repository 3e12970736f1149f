"""An argument of the wrong type, or the wrong kind of tensor, is refused by name, with the cure."""

import inspect

import pytest
import torch
import torch.distributed as dist
from test_bad_input import ELEMENTS, GOOD, HEAD, floats, integers

import flashloss

TEACHER = {"mask": integers(4) == 0, "target": integers(4)}
CALLS = GOOD | {
    "distillation_loss": {"input": floats(4, 3), "teacher": floats(4, 3)} | TEACHER,
    "linear_distillation_loss": HEAD
    | {"teacher_input": floats(4, 8), "teacher_weight": floats(3, 8)}
    | TEACHER,
}
every_loss = pytest.mark.parametrize("loss", CALLS)


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def assert_refused(function, arguments, name, value, message):
    with pytest.raises(TypeError, match=f"^flashloss: {name} {message}"):
        function(**arguments | {name: value})


@every_loss
def test_every_argument_refuses_a_list(loss):
    function = getattr(flashloss, loss)
    for name in inspect.signature(function).parameters.keys() - {"return_stats"}:
        assert_refused(function, CALLS[loss], name, [1, 0], "must be .*, not list")


@pytest.mark.parametrize(
    ("loss", "name", "value", "message"),
    [
        ("cross_entropy", "weight", 2.0, "a tensor or None, not float; convert it with torch.as_"),
        ("cross_entropy", "ignore_index", 1.5, "an int or None, not float"),
        ("cross_entropy", "temperature", None, "a tensor or a number, not None"),
        ("cross_entropy", "z_loss", "1e-4", "a number, not str"),
        ("cross_entropy", "label_smoothing", floats(3), "a number, not Tensor"),
        ("linear_log_probs", "logits_dtype", "float32", "a torch.dtype or None, not str"),
        ("smooth_l1_loss", "beta", None, "a number, not None"),
        ("distillation_loss", "beta", None, "a number, not None"),
        ("mse_loss", "reduction", None, "a string, not None"),
    ],
)
def test_message_says_what_the_argument_takes(loss, name, value, message):
    assert_refused(getattr(flashloss, loss), CALLS[loss], name, value, f"must be {message}")


@every_loss
def test_sparse_tensors(loss):
    for name, tensor in CALLS[loss].items():
        function = getattr(flashloss, loss)
        assert_refused(function, CALLS[loss], name, tensor.to_sparse(), r".*to_dense\(\)")


@every_loss
def test_dtensors(loss, group):
    from torch.distributed.tensor import DeviceMesh, DTensor

    mesh = DeviceMesh("cpu", [0])
    for name, tensor in CALLS[loss].items():
        value = DTensor.from_local(tensor, mesh)
        assert_refused(getattr(flashloss, loss), CALLS[loss], name, value, ".*DTensor.*to_local")


def test_sharded_losses(group):
    logits = {"shard": floats(4, 3), "target": integers(4)}
    head = {"input": floats(4, 8), "weight_shard": floats(3, 8), "target": integers(4)}
    for function, arguments in [
        (flashloss.distributed.cross_entropy, logits),
        (flashloss.distributed.linear_cross_entropy, head),
    ]:
        for name in ("weight", "z_loss", "vocab_start", "group"):
            assert_refused(function, arguments, name, "1", "must be .*, not str")
    head["index"] = head.pop("target")
    for name in ("index", "softcap", "vocab_start", "group"):
        function = flashloss.distributed.linear_log_probs
        assert_refused(function, head, name, "1", "must be .*, not str")


def test_modules():
    assert_refused(flashloss.nn.CrossEntropyLoss, {}, "weight", 2.0, "must be a tensor or None")
    with pytest.raises(TypeError, match="beta must be a number, not None"):
        flashloss.nn.SmoothL1Loss(beta=None)(**ELEMENTS)


def test_every_loss_compiles_by_itself_in_one_process():
    """Dynamo keeps only a few graphs for one piece of code, such as a wrapper that all share."""
    torch.compiler.reset()
    for loss, arguments in CALLS.items():
        function = getattr(flashloss, loss)
        compiled = torch.compile(function, backend="eager", fullgraph=True)
        assert torch.equal(compiled(**arguments), function(**arguments))
