"""Torch's private names that eager code needs. If a looked-up one has moved, no head is fused."""

import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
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
without_autocast = _find("torch:_C._DisableAutocast")
without_python_dispatch = _find("torch.utils._mode_utils:no_dispatch")
without_subclass_functions = _find("torch:_C.DisableTorchFunctionSubclass")

stock_linear = _find("torch:_C._nn.linear")
# It is true while Dynamo would trace a function that the caller calls.
frame_callback = _find("torch:_C._dynamo.eval_frame.get_eval_frame_callback")

_clear_transforms = _find("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack")
_functorch_is_active = _find("torch:_C._are_functorch_transforms_active")
_is_legacy_batched = _find("torch:_C._functorch.is_legacy_batchedtensor")
_is_key_included = _find("torch:_C._dispatch_tls_is_dispatch_key_included")
_is_wrapped = _find("torch:_C._functorch.is_functorch_wrapped_tensor")
_pre_dispatch = _find("torch:_C.DispatchKey.PreDispatch")
_top_hooks = _find("torch:_C._autograd._top_saved_tensors_default_hooks")
_find("torch:ops.aten._has_compatible_shallow_copy_type")
_find("torch.autograd.forward_ad:_current_level")


def without_dispatch_modes() -> AbstractContextManager[Any]:
    has_modes = torch._C._len_torch_dispatch_stack() or _is_key_included(_pre_dispatch)
    return _disable_current_modes() if has_modes else nullcontext()  # It is slow even without any.


def without_transforms() -> AbstractContextManager[Any]:
    return _clear_transforms() if _functorch_is_active() else nullcontext()


def before_assignment_to_data(prepare: Callable[[torch.Tensor], None]) -> torch.library.Library:
    """While the result lives, `x.data = y` calls `prepare(y)` if `y` has a `__torch_dispatch__`.

    The assignment asks neither of `y`'s protocols. It only calls this operator, which would be
    taken apart before it got to them.
    """
    name, key = "_has_compatible_shallow_copy_type", "PythonTLSSnapshot"
    stock = torch.library.get_kernel(f"aten::{name}", key)

    @outside_dynamo
    def kernel(keys: Any, tensor: torch.Tensor, data: torch.Tensor) -> bool:
        prepare(data)
        return stock.call_boxed(keys, tensor, data)

    library = torch.library.Library("aten", "IMPL")
    library.impl(name, kernel, key, with_keyset=True)
    return library


class UntransformedFunction(torch.autograd.Function):
    """One that is never applied under torch.func, and so skips the Python that prepares for it."""

    apply = torch._C._FunctionBase.__dict__["apply"]


def is_transformed() -> bool:
    """Whether a torch.func transform or forward-mode differentiation is active."""
    return _functorch_is_active() or torch.autograd.forward_ad._current_level >= 0


def is_batched(gradient: torch.Tensor) -> bool:
    return _functorch_is_active() or torch._C._functorch.is_legacy_batchedtensor(gradient)


def active_saved_tensor_hooks() -> Any:
    return _top_hooks(False)


def is_watched() -> bool:
    """Whether a tracer, a dispatch mode or a transform sees this thread's operators."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or _functorch_is_active()
        or torch._C._get_tracing_state()
    )


def _proxy_mode() -> Any:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether this is an input of a trace, or has no values."""
    is_fake = isinstance(tensor, torch._subclasses.FakeTensor) or tensor.is_meta
    return is_fake or bool(torch._C._get_tracing_state()) or _proxy_mode() is not None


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


def is_batched_or_subclass(tensor: torch.Tensor) -> bool:
    """Whether anything stands between the tensor and its kernels."""
    is_subclass = type(tensor) not in (torch.Tensor, torch.nn.Parameter)
    return is_subclass or _is_wrapped(tensor) or _is_legacy_batched(tensor)


def version_of(tensor: torch.Tensor) -> int:
    """How often it has been written to. Nothing counts that for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def running_node_number() -> int | None:
    """The number of the autograd node that this thread is running."""
    node = current_autograd_node()
    return None if node is None else node._sequence_nr()


def arguments_of_operator(operator: Any) -> list[Any]:
    return operator._schema.arguments


def writes_to_input(operator: Any) -> bool:
    return operator._schema.is_mutable


def function_of(node: Any) -> Any:
    """The custom Function that an autograd node belongs to, if any."""
    return getattr(node, "_forward_cls", None)


def belongs_to_fsdp(module: torch.nn.Module) -> bool:
    parts = module.modules() if module._modules else (module,)
    return any("_is_fsdp_managed_module" in each.__dict__ for each in parts)


def is_replica(module: torch.nn.Module) -> bool:
    """Whether DataParallel has made this copy for one call."""
    return getattr(module, "_is_replica", False)


def is_checkpointed() -> bool:
    hooks = _top_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def remove_hooks(module: torch.nn.Module, *functions: Any) -> None:
    """A handle would not survive a copy of the module, or a pickle."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if hook in functions]:
            del hooks[key]
            module._forward_pre_hooks_with_kwargs.pop(key, None)
            module._forward_hooks_always_called.pop(key, None)


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    return list(module._forward_hooks.values())
