"""The private functions of torch that `fuse_head` needs. If one has moved, no call is fused."""

import pkgutil
from typing import Any

import torch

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
swap_contents = _find("torch:_C._swap_tensor_impl")
tree_map_only = _find("torch.utils._pytree:tree_map_only")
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
