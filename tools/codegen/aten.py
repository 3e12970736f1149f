"""What the installed torch says of its own operators."""

import functools
import re
from pathlib import Path

import torchgen
from torchgen.model import FunctionSchema
from torchgen.native_function_generation import functional_to_out_signature


@functools.cache
def _entries() -> dict[str, str]:
    """The text of each entry of native_functions.yaml, which a YAML parser would take long over."""
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = re.findall(r"^- func: (.+\n(?: .*\n)*)", path.read_text(), re.MULTILINE)
    return {entry.partition("(")[0]: entry for entry in entries}


def _entry(name: str) -> str:
    if name not in _entries():
        raise ValueError(f"the installed torch has no aten::{name}")
    return _entries()[name]


def schema(name: str) -> FunctionSchema:
    return FunctionSchema.parse(_entry(name).partition("\n")[0])


def out_schema(functional: FunctionSchema, overload: str) -> FunctionSchema:
    name = f"{functional.name}.{overload}"
    if name not in _entries():
        # aten generates the plainest out= overloads, so that its YAML has no line for them.
        generated = functional_to_out_signature(functional)
        if str(generated.name) == name:
            return generated
    return schema(name)


def is_composite(name: str) -> bool:
    """Whether the operator is made of others, through which autograd finds its gradient."""
    entry = _entry(name)
    has_kernels = re.search(r"^  (dispatch|structured_delegate):", entry, re.MULTILINE)
    return not has_kernels or "CompositeImplicitAutograd" in entry
