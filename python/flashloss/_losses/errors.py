"""Names the argument at fault in a call that has failed, and says what to pass instead.

The operators check values and shapes. A wrong type or kind of tensor never reaches those checks,
and gets an error from torch's internals. So each public function calls `explain_failure` from an
`except` clause, which costs a valid call nothing. A decorator would add a frame to every call, and
would make all the functions share one cache of torch.compile.
"""

import numbers
import sys
from collections.abc import Callable
from typing import Any, get_args, get_type_hints

import torch
from torch import Tensor

# For each type in an annotation: its name in a message, and the types that pass for it.
_KINDS: dict[Any, tuple[str, tuple[type, ...]]] = {
    Tensor: ("a tensor", (Tensor,)),
    float: ("a number", (numbers.Real, torch.SymInt, torch.SymFloat)),
    int: ("an int", (numbers.Integral, torch.SymInt)),
    bool: ("a bool", (numbers.Integral,)),
    str: ("a string", (str,)),
    torch.dtype: ("a torch.dtype", (torch.dtype,)),
    type(None): ("None", (type(None),)),
}


def require_tensors(**arguments: object) -> None:
    """Runs before the call, since an operator takes None for a tensor without complaint."""
    for name, value in arguments.items():
        if not isinstance(value, Tensor) and not torch.overrides.is_tensor_like(value):
            check_type(name, value, Tensor)


def check_type(name: str, value: Any, annotation: Any) -> None:
    wanted = get_args(annotation) or (annotation,)
    kinds = [_KINDS.get(each, (f"a {each.__name__}", (each,))) for each in wanted]
    if isinstance(value, Tensor) and value.numel() == 1:  # The operators read it as a number.
        if float in wanted or (int in wanted and not value.is_floating_point()):
            return
    if any(isinstance(value, types) for _, types in kinds):
        return
    expected = " or ".join(words for words, _ in kinds)
    given = "None" if value is None else type(value).__name__
    is_data = isinstance(value, (numbers.Real, list, tuple)) or hasattr(value, "__array__")
    cure = "; convert it with torch.as_tensor" if Tensor in wanted and is_data else ""
    raise TypeError(f"flashloss: {name} must be {expected}, not {given}{cure}") from None


def explain_failure(
    function: Callable[..., Any], arguments: dict[str, Any], takes_dtensors: bool = False
) -> None:
    """Raises for the first argument that `function` cannot take, and returns if there is none."""
    if str(sys.exc_info()[1]).startswith("flashloss: "):
        return
    for name, annotation in get_type_hints(function).items():
        if name not in arguments or annotation is Any:
            continue
        value = arguments[name]
        check_type(name, value, annotation)
        if not isinstance(value, Tensor):
            continue
        if value.is_nested:
            fault, cure = "a nested tensor", "pad it with to_padded_tensor, or pass its values()"
        elif value.layout != torch.strided:
            fault, cure = f"a tensor of layout {value.layout}", "pass its to_dense()"
        elif hasattr(value, "placements") and not takes_dtensors:
            fault = "a DTensor"
            cure = "pass its to_local() or full_tensor(), or use flashloss.distributed"
        else:
            continue
        raise TypeError(f"flashloss: {name} cannot be {fault}; {cure}") from None
