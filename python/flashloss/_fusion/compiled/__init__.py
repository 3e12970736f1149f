"""What flashloss does inside torch.compile. None of it loads until the program uses the compiler.

`rewrite` drives the rest. `patterns` finds a loss, `absorption` widens it towards the head,
`policy` decides whether it is worth serving, `replacement` swaps it for our call, and `lifting`
moves that call out of the graph. `waiting` limits what such calls hold.
"""

from typing import Any

from ..._runtime import library
from ..._torch.compiler import intercept_graphs, put_build_in_cache_keys
from ..._torch.imports import when_imported


def _compile_graph(*arguments: Any) -> Any:
    from .rewrite import compile_graph

    return compile_graph(*arguments)


when_imported("torch._dynamo", lambda: intercept_graphs(_compile_graph))
when_imported(
    "torch._inductor.codecache", lambda: put_build_in_cache_keys(lambda: library.build_identity())
)
