"""Torch's private names that eager code needs. If a looked-up one has moved, no head is fused."""

import pkgutil
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

HAS_MOVED = f"torch {torch.__version__} has moved a private name that flashloss needs"
moved: list[str] = []


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        moved.append(name)
        return lambda function: function  # Only the decorator among them is still called.


after_backward = _find("torch.autograd:Variable._execution_engine.queue_callback")
current_autograd_node = _find("torch:_C._current_autograd_node")
forbid_data_pointer = _find("torch:_C._set_throw_on_mutable_data_ptr")
keeps_graph = _find("torch:_C._autograd._get_current_graph_task_keep_graph")
make_wrapper_subclass = _find("torch:Tensor._make_wrapper_subclass")
next_node_number = _find("torch.autograd:_get_sequence_nr")
no_torch_function = _find("torch:_C._disabled_torch_function_impl")
outside_dynamo = _find("torch:_disable_dynamo")
private_queries = [
    _find(f"torch:Tensor._{n}") for n in ("base.__get__", "version.__get__", "is_view")
]
swap_contents = _find("torch:_C._swap_tensor_impl")
tree_map_only = _find("torch.utils._pytree:tree_map_only")
without_dispatch_modes = _disable_current_modes
without_python_dispatch = _find("torch.utils._mode_utils:no_dispatch")
without_subclass_functions = _find("torch:_C.DisableTorchFunctionSubclass")

_functorch_is_active = _find("torch:_C._are_functorch_transforms_active")
_top_hooks = _find("torch:_C._autograd._top_saved_tensors_default_hooks")
_find("torch.autograd.forward_ad:_current_level")


def is_transformed() -> bool:
    """Whether a torch.func transform or forward-mode differentiation is active."""
    return _functorch_is_active() or torch.autograd.forward_ad._current_level >= 0


def active_saved_tensor_hooks() -> Any:
    return _top_hooks(False)


def is_watched() -> bool:
    """Whether a tracer, a dispatch mode or a transform sees this thread's operators."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or _functorch_is_active()
        or torch._C._get_tracing_state()
    )


def hooks_saved_tensors() -> bool:
    """Whether a checkpoint, or the like, takes what this thread saves for a backward."""
    return _top_hooks(True) is not None


def is_plain(value: Any) -> bool:
    """Whether `value` is, or stands for, an ordinary dense tensor."""
    return (
        type(value) in (torch._subclasses.FakeTensor, torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not value.is_nested
        and not torch._C._functorch.is_functorch_wrapped_tensor(value)
    )


def version_of(tensor: torch.Tensor) -> int:
    """How often it has been written to. Nothing counts that for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def running_node_number() -> int | None:
    """The number of the autograd node that this thread is running."""
    node = current_autograd_node()
    return None if node is None else node._sequence_nr()


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    return list(module._forward_hooks.values())


def has_other_hooks(module: torch.nn.Module) -> bool:
    """Whether anything but its own forward hooks waits for its output, or for the gradient."""
    everywhere = torch.nn.modules.module
    return bool(
        module._backward_hooks
        or module._backward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
    )
