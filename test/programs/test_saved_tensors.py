"""What a program does to a loss's arguments between the forward and the backward."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointError, checkpoint

import flashloss
import reference
from comparison import assert_close
from forms import FORMS, differentiable_outputs, every_form, every_form_with_our_node
from problems import REDUCTIONS, labels_for, normal
from programs import Program, Term
from routes import every_route, through
from surroundings import RELEASES, WRAPPERS
from verdicts import REFUSED, RIGHT, assert_right, judge


def arguments_of(form):
    """Each tensor argument under each reduction."""
    return [(reduction, name) for reduction in REDUCTIONS for name in FORMS[form].names(reduction)]


def alone(*arguments, guesses=False, **keywords):
    return Program((Term(*arguments, **keywords),), guesses=guesses)


@every_form
def test_checkpointed_and_offloaded_losses_stay_fused(device, form):
    for reduction, wrapper in itertools.product(REDUCTIONS, WRAPPERS):
        assert_right(alone(form, reduction, wrapper=wrapper, reuses_input=True), device)


@every_form_with_our_node
@pytest.mark.parametrize("wrapper", ["bare", "checkpoint", "aliasing hooks", "offloading"])
def test_a_write_gives_the_gradient_or_an_error(device, form, wrapper):
    for reduction, name in arguments_of(form):
        change = {"change": "write", "changed": name, "reuses_input": True}
        program = alone(form, reduction, wrapper=wrapper, **change)
        assert judge(program, device) in (RIGHT, REFUSED), program


@every_form
def test_a_write_leaves_a_copy_that_a_hook_saved_alone(device, form):
    for reduction, name in arguments_of(form):
        change = {"change": "write", "changed": name}
        assert_right(alone(form, reduction, wrapper="copying hooks", **change), device)


@every_form_with_our_node
def test_released_memory_gives_the_gradient_or_an_error(device, form):
    cases = [("bare", change) for change in RELEASES] + [("whole checkpoint", "free")]
    for (reduction, name), (wrapper, change) in itertools.product(arguments_of(form), cases):
        program = alone(form, reduction, wrapper=wrapper, change=change, changed=name)
        assert judge(program, device) in (RIGHT, REFUSED), program


@pytest.mark.parametrize("form", [name for name, form in FORMS.items() if not form.has_our_node])
def test_released_memory_beneath_a_node_of_stock(device, form):
    for (reduction, name), change in itertools.product(arguments_of(form), ("free", "shrink")):
        program = alone(form, reduction, change=change, changed=name)
        assert judge(program, device) in (RIGHT, REFUSED), program


@every_route
@pytest.mark.parametrize("change", ["write", *RELEASES])
def test_changed_logits_after_a_guess(device, route, change):
    program = alone(f"{route}-ce", change=change, guesses=True)
    assert judge(program, device) == RIGHT or route == "direct"


@every_form
def test_memory_that_is_freed_and_restored_as_under_fsdp(device, form):
    for reduction, name in arguments_of(form):
        assert_right(alone(form, reduction, change="free and restore", changed=name), device)


@pytest.mark.parametrize("form", [name for name in FORMS if FORMS[name].stock_copies("target")])
@pytest.mark.parametrize("wrapper", ["bare", "checkpoint", "aliasing hooks"])
def test_a_target_that_stock_copies_can_be_reused(device, form, wrapper):
    for reduction, change in itertools.product(REDUCTIONS, ("write", "free")):
        reuse = {"change": change, "changed": "target", "reuses_input": True}
        assert_right(alone(form, reduction, wrapper=wrapper, **reuse), device)


@every_form
def test_targets_and_class_weights_from_inference_mode(device, form):
    entry = FORMS[form]
    for reduction, name in arguments_of(form):
        if name in ("target", "weight") and (entry.has_our_node or entry.stock_copies(name)):
            made = {"takes_leaves": True, "from_inference_mode": name, "frozen": (name,)}
            # Such a tensor has no version, so nothing could notice that it was reused.
            reused = {"change": "write", "changed": name, "changes_late": True}
            assert_right(alone(form, reduction, wrapper="checkpoint", **made), device)
            assert_right(alone(form, reduction, **made, **reused), device)


@every_route
def test_logits_from_inference_mode_beside_a_learned_target(device, route):
    made = {"takes_leaves": True, "from_inference_mode": "input", "frozen": ("input",)}
    assert judge(alone(f"{route}-ce-learned-target", **made), device) in (RIGHT, REFUSED)


@every_form_with_our_node
@pytest.mark.parametrize("unseen", ["data", "numpy"])
def test_a_write_that_autograd_cannot_see_does_not_crash(form, unseen):
    """The gradient may be any, and a target may have left its range."""
    entry = FORMS[form]
    for reduction, name in arguments_of(form):
        tensors = entry.draw(6, 11, torch.float32, reduction)
        if name not in tensors:
            continue
        x = tensors["input"].requires_grad_()
        with through(entry.route, "cpu"):
            result = entry.function(ours=True)(**entry.arguments(tensors, reduction))
        alias = tensors[name].data if unseen == "data" else tensors[name].detach().numpy()
        alias[...] = 0.5 if tensors[name].is_floating_point() else 2**40
        try:
            (gradient,) = torch.autograd.grad(differentiable_outputs(result)[0].sum(), x)
        except IndexError as error:
            assert name == "target" and "out of range" in str(error)
        else:
            assert gradient.shape == x.shape


class PassingMode(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        return function(*arguments, **(keywords or {}))


@every_route
def test_a_dispatch_mode_around_only_a_checkpointed_forward(device, override, route):
    x = normal((6, 11), torch.float32, device).requires_grad_()
    target = labels_for(x)
    module = flashloss if route == "direct" else F
    with PassingMode():
        loss = checkpoint(module.cross_entropy, x, target, use_reentrant=False)
    try:
        loss.backward()
    except CheckpointError:
        assert x.grad is None
    else:
        assert_close(x.grad, reference.cross_entropy(x, target, {"loss": 1})["grad_input"])
