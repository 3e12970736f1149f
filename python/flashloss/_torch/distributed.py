"""Torch's private names that vocabulary parallelism needs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def name_of(group: dist.ProcessGroup | None) -> str:
    return (group or dist.distributed_c10d._get_default_group()).group_name


def assert_on_device(condition: Tensor, message: str) -> None:
    """Raises `RuntimeError` on the CPU. On CUDA it is a device assertion, which needs no sync."""
    torch._assert_async(condition, message)


def intercept_subclasses(name: str, serve: Callable[..., Tensor | None]) -> torch.library.Library:
    """Offers `serve` an aten operator's calls on tensor subclasses, while the result is kept.

    Autograd decomposes a composite operator before a subclass sees it. This key lies above
    autograd, and plain tensors lack it. A call for which `serve` gives None goes on as before.
    """
    key = "PythonTLSSnapshot"
    previous: Any = torch.library.get_kernel(f"aten::{name}", key)

    def kernel(keys: Any, *arguments: Any) -> Tensor:
        result = serve(*arguments)
        return previous.call_boxed(keys, *arguments) if result is None else result

    library = torch.library.Library("aten", "IMPL")
    library.impl(name, kernel, key, with_keyset=True)
    return library


def hooks_on_output(module: torch.nn.Module) -> list[Any]:
    """All that wait for a module's output or its gradient, the global ones too."""
    kinds = ("forward_hooks", "backward_hooks", "backward_pre_hooks")
    tables = [getattr(module, f"_{kind}") for kind in kinds]
    tables += [getattr(torch.nn.modules.module, f"_global_{kind}") for kind in kinds]
    return [hook for table in tables for hook in table.values()]
