"""What release 0.1.0 stored still loads and runs.

`python test/test_released_data.py FOLDER` writes such files with the flashloss that is installed.
"""

import pickle
import sys
from pathlib import Path

import pytest
import torch

import flashloss
import reference
from comparison import assert_all_close, assert_close
from problems import head
from routes import differentiate

STORED = Path(__file__).parent / "stored" / "0.1.0"
CLASSES = 5
WEIGHT = torch.tensor([0.5, 1.0, 1.5, 2.0, 0.25])
OPTIONS = {"label_smoothing": 0.1, "logit_scale": 1.5, "softcap": 8.0, "temperature": 0.75}
OPTIONS |= {"z_loss": 0.01, "ignore_index": 2, "weight": WEIGHT}
# Each module's function and options.
MODULES = {
    "CrossEntropyLoss": ("cross_entropy", OPTIONS | {"dim": -1}),
    "LinearCrossEntropyLoss": ("linear_cross_entropy", OPTIONS | {"chunk_size": 4}),
    "NLLLoss": ("nll_loss", {"weight": WEIGHT, "ignore_index": 2, "reduction": "sum"}),
    "BCELoss": ("binary_cross_entropy", {"weight": WEIGHT}),
    "BCEWithLogitsLoss": ("binary_cross_entropy_with_logits", {"pos_weight": WEIGHT}),
    "SoftMarginLoss": ("soft_margin_loss", {"reduction": "sum"}),
}
CALLS = [*MODULES.values()]
CALLS += [(loss, options | {"return_stats": True}) for loss, options in CALLS[:2]]


def operands_of(loss):
    input, linear_weight, target = head(6, CLASSES, torch.float32, "cpu", hidden=4)
    if loss == "linear_cross_entropy":
        return input, linear_weight, target.clamp(min=0)
    x = torch.rand(6, CLASSES)
    return x, target.clamp(min=0) if loss in ("cross_entropy", "nll_loss") else torch.rand_like(x)


class EveryOperator(torch.nn.Module):
    def forward(self, operands):
        results = [
            getattr(flashloss, loss)(*own, **options)
            for (loss, options), own in zip(CALLS, operands, strict=True)
        ]
        ops, (x, target) = torch.ops.flashloss, operands[0]
        _, lse = ops.cross_entropy_forward(x, target, **OPTIONS)
        overwritten = x.clone()
        ops.cross_entropy_with_gradient_(overwritten, target, **OPTIONS)
        gradients = [
            ops.cross_entropy_backward(x.new_ones(()), x, target, lse, **OPTIONS),
            ops.cross_entropy_with_gradient(x, target, **OPTIONS)[1],
            overwritten,
        ]
        return [result if torch.is_tensor(result) else result.loss for result in results], gradients


def check(loss, output, operands, options):
    expected = getattr(reference, loss)(*operands, {"loss": 1}, **options)
    assert_all_close(differentiate(output, {"input": operands[0]}, 1.0), expected)


@pytest.mark.parametrize("name", MODULES)
def test_a_pickled_module(name):
    module = pickle.loads((STORED / "modules.pickle").read_bytes())[name]
    loss, options = MODULES[name]
    operands = operands_of(loss)
    operands[0].requires_grad_()
    check(loss, module(*operands), operands, options)
    fresh = getattr(flashloss.nn, name)(**options)
    assert repr(module) == repr(fresh)
    fresh.load_state_dict(module.state_dict())


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_an_exported_program():
    program = torch.export.load(STORED / "program.pt2")
    operands = [operands_of(loss) for loss, _ in CALLS]
    for own in operands:
        own[0].requires_grad_()
    losses, gradients = program.module()(operands)
    for (loss, options), output, own in zip(CALLS, losses, operands, strict=True):
        check(loss, output, own, options)
    expected = reference.cross_entropy(*operands[0], {"loss": 1}, **OPTIONS)
    for gradient in gradients:
        assert_close(gradient, expected["grad_input"])


@pytest.mark.parametrize(
    "text", (STORED / "schemas.txt").read_text().splitlines(), ids=lambda text: text.split("(")[0]
)
def test_a_released_schema_only_grows_at_its_end(text):
    """A caller in C++ passes even the keywords by their place."""
    released = torch._C.parse_schema(f"flashloss::{text}")
    present = getattr(torch.ops.flashloss, text.split("(")[0]).default._schema
    assert present.is_backward_compatible_with(released)


def store(folder):
    modules = {name: getattr(flashloss.nn, name)(**entry[1]) for name, entry in MODULES.items()}
    (folder / "modules.pickle").write_bytes(pickle.dumps(modules))
    names = [name for name in torch._C._dispatch_get_all_op_names() if "flashloss::" in name]
    public = [name.split("::")[1] for name in names if "::_" not in name]
    schemas = [str(getattr(torch.ops.flashloss, name).default._schema) for name in public]
    (folder / "schemas.txt").write_text("".join(f"{each.split('::')[1]}\n" for each in schemas))
    program = torch.export.export(EveryOperator(), ([operands_of(loss) for loss, _ in CALLS],))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the writer's paths
    torch.export.save(program, folder / "program.pt2")


if __name__ == "__main__":
    store(Path(sys.argv[1]))
