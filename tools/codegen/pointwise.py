"""The pointwise losses: their functors for the host, and a CUDA source file for each."""

from collections.abc import Iterator

from . import cpp
from .model import Manifest, PointwiseLoss

_CALL = "const Runtime& runtime, const core::PointwiseCall& call"


def _functor_header(loss: PointwiseLoss) -> str:
    return f'"core/pointwise/{loss.operator.name}.h"'


def _functor(loss: PointwiseLoss, options: str) -> str:
    """The expression that constructs the functor from an array of options."""
    values = ", ".join(f"{options}[{index}]" for index in range(len(loss.options)))
    return f"core::{loss.functor}({values})"


def _visitor(losses: list[PointwiseLoss]) -> Iterator[str]:
    names = ", ".join(f'"{loss.operator.name}"' for loss in losses)
    yield f"namespace core {{ inline constexpr std::string_view kPointwiseNames[] = {{{names}}}; }}"
    yield "template <class Visit>"
    yield "void visit_pointwise_loss(int index, const double (&options)[2], Visit&& visit) {"
    for index, loss in enumerate(losses):
        yield f"  if (index == {index}) visit({_functor(loss, 'options')});"
    yield "}"


def _cuda_source(loss: PointwiseLoss) -> str:
    body = [
        "namespace cuda {",
        f"void run_{loss.operator.name}({_CALL}) {{",
        f"  run_pointwise(runtime, call, {_functor(loss, 'call.options')});",
        "}",
        "}  // namespace cuda",
    ]
    return cpp.source([_functor_header(loss), '"cuda/pointwise/engine.cuh"'], body)


def _cuda_choice(losses: list[PointwiseLoss]) -> Iterator[str]:
    yield "namespace cuda {"
    yield "struct Runtime;"
    yield from (f"void run_{loss.operator.name}({_CALL});" for loss in losses)
    yield f"void pointwise({_CALL}) {{"
    for index, loss in enumerate(losses):
        yield f"  if (call.functor == {index}) run_{loss.operator.name}(runtime, call);"
    yield "}"
    yield "}  // namespace cuda"


def files(manifest: Manifest) -> dict[str, str]:
    losses = manifest.pointwise_losses
    includes = ["<string_view>", *map(_functor_header, losses)]
    return {
        "PointwiseLosses.h": cpp.header(includes, _visitor(losses)),
        "cuda/PointwiseLosses.cpp": cpp.source(
            ['"core/pointwise/pointwise_call.h"'], _cuda_choice(losses)
        ),
        **{f"cuda/{loss.operator.name}.cu": _cuda_source(loss) for loss in losses},
    }
