"""What a program can do around a loss."""

from functools import partial

import torch
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from problems import lay_out

# Wrappers. Each calls a function that has no arguments and returns a tuple of tensors.


def within(make_context, function):
    with make_context():
        return function()


def checkpointed(function, stops_early=True):
    # The generator's state cannot be read during the capture of a CUDA graph.
    with set_checkpoint_early_stop(stops_early):
        return checkpoint(function, use_reentrant=False, preserve_rng_state=False)


def checkpointed_reentrantly(function):
    anchor = torch.ones((), requires_grad=True)  # without it, the outputs would not require grad
    return checkpoint(lambda _: function(), anchor, use_reentrant=True, preserve_rng_state=False)


def hooks(pack):
    return partial(within, partial(saved_tensors_hooks, pack, lambda tensor: tensor))


WRAPPERS = {
    "bare": lambda function: function(),
    "checkpoint": checkpointed,
    "whole checkpoint": partial(checkpointed, stops_early=False),
    "reentrant checkpoint": checkpointed_reentrantly,
    "identity hooks": hooks(lambda tensor: tensor),
    "aliasing hooks": hooks(torch.Tensor.detach),
    "copying hooks": hooks(lambda tensor: tensor.detach().clone()),
    "transposing hooks": hooks(lambda tensor: lay_out(tensor.detach().clone(), "transposed")),
    "offloading": partial(within, save_on_cpu),
    "pinned offloading": partial(within, partial(save_on_cpu, pin_memory=True)),
}
WITHOUT_HOOKS = ("bare", "reentrant checkpoint")
RECOMPUTING = ("checkpoint", "whole checkpoint", "reentrant checkpoint")

# Changes to a tensor that a loss has received.


def write(tensor):
    if tensor.is_floating_point():
        tensor.mul_(0.25)
    else:
        tensor.copy_(tensor.roll(1))


def resize_storage(share, tensor):
    storage = tensor.untyped_storage()
    storage.resize_(int(storage.nbytes() * share))


def drop_data(tensor):
    tensor.data = tensor.new_empty(0)


def free_and_restore(tensor):
    """As FSDP does with a parameter. The values come back at another address."""
    values, storage = tensor.detach().clone(), tensor.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    squatter = torch.full((size,), 0xFF, dtype=torch.uint8, device=tensor.device)
    storage.resize_(size)
    tensor.data.copy_(values)
    del squatter


WRITES = {
    "write": write,
    "write to an alias": lambda tensor: write(tensor.detach()[...]),
    "unsqueeze": lambda tensor: tensor.unsqueeze_(0),
}
RELEASES = {
    "free": partial(resize_storage, 0),
    "shrink": partial(resize_storage, 0.5),
    "drop data": drop_data,
}
# Autograd has no way to see this one.
UNSEEN_WRITES = {"write to data": lambda tensor: write(tensor.data)}
OF_SHAPE = ("unsqueeze", "drop data")
CHANGES = WRITES | RELEASES | {"free and restore": free_and_restore}
ALL_CHANGES = CHANGES | UNSEEN_WRITES

# Touches: what happens to the logits on their way to the loss.


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, logits):
        return logits

    @staticmethod
    def backward(context, gradient):
        return -gradient


class HalveInOwnGraph(torch.autograd.Function):
    @staticmethod
    def forward(context, logits):
        with torch.enable_grad():
            context.inner = logits.detach().requires_grad_()
            context.half = context.inner * 0.5
        return context.half.detach()

    @staticmethod
    def backward(context, gradient):
        return torch.autograd.grad(context.half, context.inner, gradient, retain_graph=True)


def double_gradient_by_hook(logits):
    if logits.requires_grad:
        logits.register_hook(lambda gradient: gradient * 2)
    return logits


def measure(logits):
    with torch.no_grad():
        logits.argmax(-1)
    return logits


TOUCHES = {
    "untouched": lambda logits: logits,
    "reversal": ReverseGradient.apply,
    "own graph": HalveInOwnGraph.apply,
    "hook": double_gradient_by_hook,
    "metric": measure,
    "halved": lambda logits: logits * 0.5,
    "halved in place": lambda logits: logits.mul_(0.5),
    "half detached": lambda logits: logits * 0.5 + logits.detach() * 0.5,
}

# Upstream gradients. Each makes a special tensor from a plain one.


def uncoalesced(gradient):
    """As `gather(sparse_grad=True)` makes it, with an index that repeats."""
    half = (gradient / 2).to_sparse()
    indices, values = half.indices().repeat(1, 2), half.values().repeat(2)
    return torch.sparse_coo_tensor(indices, values, gradient.shape, check_invariants=False)


class Tagged(torch.Tensor):
    pass


UPSTREAMS = {
    "plain": lambda gradient: gradient,
    "expanded": partial(lay_out, layout="expanded"),
    "strided": partial(lay_out, layout="strided"),
    "sparse": uncoalesced,
    "lazily negated": lambda gradient: torch._neg_view(-gradient),
    "zero without memory": lambda gradient: torch._efficientzerotensor(
        gradient.shape, dtype=gradient.dtype, device=gradient.device
    ),
    "subclass": lambda gradient: gradient.as_subclass(Tagged),
    "float64": torch.Tensor.double,
}


def plain_values(gradient):
    if gradient._is_zerotensor():
        return torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    return gradient.to_dense().resolve_neg().as_subclass(torch.Tensor)
