"""The front end that rewrites graphs. None of it loads until the program uses torch.compile."""

from typing import Any

from ..._runtime.library import build_identity
from ..._runtime.settings import traced_settings
from ..._torch.compiler import hook_into_compiler


def _compile_graph(*arguments: Any) -> Any:
    from .rewrite import compile_graph

    return compile_graph(*arguments)


hook_into_compiler(_compile_graph, lambda: f"{build_identity()} {traced_settings()}")
