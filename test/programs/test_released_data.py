"""What each release stored still loads and runs. The folders are named for the releases' commits.

`PYTHONPATH=test:test/support python test/programs/test_released_data.py FOLDER` writes such files
with the flashloss that is installed.
"""

import copy
import json
import pickle
import sys
from pathlib import Path

import pytest
import torch

import flashloss
import reference
from comparison import assert_all_close, assert_close
from flashloss.bench.results import Results
from problems import head
from routes import differentiate
from stock import assert_agree, served

STORED = Path(__file__).parent / "stored"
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
FIRST_MODULES = [*MODULES]
CALLS = [*MODULES.values()]
CALLS += [(loss, options | {"return_stats": True}) for loss, options in CALLS[:2]]
FIRST_CALLS = len(CALLS)

SCALING = {"logit_scale": 1.5, "softcap": 8.0, "temperature": 0.75}
JSD = SCALING | {"beta": 0.25, "teacher_logit_scale": 0.5, "reduction": "sum"}
MODULES |= {
    "LogProbs": ("log_probs", SCALING),
    "LinearLogProbs": ("linear_log_probs", SCALING | {"chunk_size": 4, "max_saved_bytes": 0}),
    "DistillationLoss": ("distillation_loss", JSD),
    "LinearDistillationLoss": ("linear_distillation_loss", JSD | {"chunk_size": 4}),
    "MSELoss": ("mse_loss", {"reduction": "sum"}),
    "L1Loss": ("l1_loss", {"reduction": "none"}),
    "SmoothL1Loss": ("smooth_l1_loss", {"beta": 0.25}),
    "HuberLoss": ("huber_loss", {"delta": 0.25}),
    "KLDivLoss": ("kl_div", {"reduction": "sum", "log_target": True}),
    "SigmoidFocalLoss": ("sigmoid_focal_loss", {"alpha": 0.5, "gamma": 1.5}),
}
CALLS += [*MODULES.values()][len(FIRST_MODULES) :]
CALLS += [(loss, options | {"return_stats": True}) for loss, options in CALLS if "dist" in loss]
# A tensor for a scale fills the arguments that the first release lacked.
CALLS += [(loss, options | {"temperature": torch.tensor(0.75)}) for loss, options in CALLS[:2]]

RELEASES = {"ae3949c": (FIRST_MODULES, CALLS[:FIRST_CALLS]), "79ef1a0": ([*MODULES], CALLS)}
every_release = pytest.mark.parametrize("release", RELEASES)


def operands_of(loss):
    input, linear_weight, target = head(6, CLASSES, torch.float32, "cpu", hidden=4)
    x, target = torch.rand(6, CLASSES), target.clamp(min=0)
    if loss == "linear_distillation_loss":
        return input, linear_weight, *head(6, CLASSES, torch.float32, "cpu", hidden=3)[:2]
    if loss.startswith("linear_"):
        return input, linear_weight, target
    return x, target if loss in ("cross_entropy", "nll_loss", "log_probs") else torch.rand_like(x)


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


@pytest.mark.parametrize(
    ("release", "name"), [(release, name) for release in RELEASES for name in RELEASES[release][0]]
)
def test_a_pickled_module(release, name):
    module = pickle.loads((STORED / release / "modules.pickle").read_bytes())[name]
    loss, options = MODULES[name]
    operands = operands_of(loss)
    operands[0].requires_grad_()
    check(loss, module(*operands), operands, options)
    fresh = getattr(flashloss.nn, name)(**options)
    assert repr(module) == repr(fresh)
    fresh.load_state_dict(module.state_dict())


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
@every_release
def test_an_exported_program(release):
    program, calls = torch.export.load(STORED / release / "program.pt2"), RELEASES[release][1]
    operands = [operands_of(loss) for loss, _ in calls]
    for own in operands:
        own[0].requires_grad_()
    losses, gradients = program.module()(operands)
    for (loss, options), output, own in zip(calls, losses, operands, strict=True):
        check(loss, output, own, options)
    expected = reference.cross_entropy(*operands[0], {"loss": 1}, **OPTIONS)
    for gradient in gradients:
        assert_close(gradient, expected["grad_input"])


@every_release
def test_released_operators_take_the_same_calls(release):
    def described(schema):
        arguments = [(a.name, str(a.type), a.default_value, a.kwarg_only) for a in schema.arguments]
        return [each for each in arguments if not each[-1]], {
            each for each in arguments if each[-1]
        }

    for text in (STORED / release / "schemas.txt").read_text().splitlines():
        positional, keywords = described(torch._C.parse_schema(f"flashloss::{text}"))
        present = described(getattr(torch.ops.flashloss, text.split("(")[0]).default._schema)
        assert present[0][: len(positional)] == positional and present[1] >= keywords, text


def stored_model(release):
    pytest.importorskip("transformers")
    return pickle.loads((STORED / release / "fused_model.pickle").read_bytes())


def assert_fused(model, run):
    from tiny_model import StoredModel

    stock = StoredModel()
    stock.load_state_dict(model.state_dict())
    hidden, labels = torch.randn(2, 7, 4), torch.randint(CLASSES, (2, 7))
    output, expected = run(hidden, labels=labels), stock(hidden, labels=labels).loss
    assert output.logits is None
    assert_agree(
        (output.loss, torch.autograd.grad(output.loss, model.lm_head.weight)),
        (expected, torch.autograd.grad(expected, stock.lm_head.weight)),
    )


@every_release
@pytest.mark.parametrize("use", ["as it is", "copied", "pickled again", "fused again"])
def test_a_pickled_fused_model(release, use):
    model = run = stored_model(release)
    if use == "copied":
        model = run = copy.deepcopy(model)
    elif use == "pickled again":
        model = run = pickle.loads(pickle.dumps(model))
    elif use == "fused again":
        run = flashloss.integrations.transformers.fuse_head(model).forward
    with served("fuse_head"):
        assert_fused(model, run)


@every_release
@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.filterwarnings("ignore:fuse_head.*fullgraph")
def test_a_pickled_fused_model_when_compiled(release, fullgraph):
    torch.compiler.reset()
    model, shapes = stored_model(release), []

    def record(graph, inputs):
        def run(*inputs):
            results = graph(*inputs)
            shapes.extend(result.shape for result in results)
            return results

        return run

    run = torch.compile(model, backend=record, fullgraph=fullgraph)
    # The first call is under way before the first release's model is brought up to date.
    run(torch.randn(2, 7, 4), labels=torch.randint(CLASSES, (2, 7)))
    shapes.clear()
    assert_fused(model, run)
    assert shapes == [()]  # The loss leaves the graph, and the logits do not.


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("_functional", "cross_entropy"),
        ("_functional", "CrossEntropyStats"),
        ("_distillation", "DistillationStats"),
        ("_log_probs", "linear_log_probs"),
        ("_pointwise", "mse_loss"),
    ],
)
def test_a_function_or_result_that_was_pickled_by_its_earlier_name(module, name):
    assert pickle.loads(f"cflashloss.{module}\n{name}\n.".encode()) is getattr(flashloss, name)


def test_a_checkpoint_may_hold_the_build_info():
    assert pickle.loads(b"cflashloss._library\nBuildInfo\n.") is type(flashloss.build_info())


@every_release
def test_a_saved_benchmark(release):
    path = STORED / release / "benchmark.json"
    saved, results = json.loads(path.read_text()), Results.load(path)
    assert (results.device, [*results.cases]) == (saved["device"], [*saved["cases"]])
    for name, case in results.cases.items():
        for contender, measurement in saved["cases"][name]["measurements"].items():
            assert case.measurements[contender].seconds == measurement["seconds"]


def store_fused_model(folder):
    from flashloss.integrations.transformers import fuse_head
    from tiny_model import StoredModel

    (folder / "fused_model.pickle").write_bytes(pickle.dumps(fuse_head(StoredModel())))


def store(folder):
    store_fused_model(folder)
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
