"""The smallest calls that reach every variant of every kernel in native/kernels/cuda.

    python tools/sanitizer_workload.py [DEVICE [SHARE SHARES]]

tools/sanitize.py runs this, a share in each process. Inputs are made on the CPU, since torch's
kernels are slow to load under the sanitizer.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import flashloss
from flashloss._losses import pointwise as _pointwise
from flashloss._runtime.kernel_choice import Layout, first_of_each_kernel, stretches

DEVICE = sys.argv[1] if len(sys.argv) > 1 else "cuda"
TYPED_KERNELS = ("tiles", "warp", "warps", "block", "cluster")  # the others run in one dtype
ops = torch.ops.flashloss


def random(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.rand(shape).to(dtype).to(DEVICE)


def labels(rows: int, classes: int) -> Tensor:
    target = torch.randint(classes, (rows,))
    target[0], target[1] = classes - 1, -100
    return target.to(DEVICE)


def matrix(rows: int, classes: int, layout: str, dtype: torch.dtype) -> Tensor:
    """Ends where its allocation ends, so that memcheck sees a step beyond it."""
    if layout == "transposed":
        return random((classes, rows), dtype).T
    if layout == "strided":
        return random((rows, 2 * classes), dtype)[:, 1::2]
    return random((rows, classes), dtype)


def read(*tensors: Tensor) -> None:
    """Makes initcheck look at every element."""
    for tensor in tensors:
        if tensor.detach().cpu().isnan().any():
            raise AssertionError("a result holds NaN, so something was read that was never written")


@contextmanager
def new_tensors_holding_nan() -> Iterator[None]:
    """initcheck does not see the bulk stores of cuBLAS and our GEMM, and reports their results.

    So around GEMMs every new tensor counts as written, and NaN shows what was not.
    """
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@contextmanager
def guessing() -> Iterator[None]:
    """Lets the smallest forward write its gradient."""
    earlier = ops._get_setting("one_pass_min_bytes")
    ops._set_setting("one_pass_min_bytes", 0)
    yield
    ops._set_setting("one_pass_min_bytes", earlier)


def step(loss: Callable[..., Any], input: Tensor, target: Tensor, /, **options: Any) -> None:
    upstream = options.pop("upstream", 1.0)
    leaves = [input.detach().requires_grad_(), *([target] if target.requires_grad else [])]
    result = loss(leaves[0], target, **options)
    outputs = [result] if isinstance(result, Tensor) else list(result)
    differentiable = [output for output in outputs if output.requires_grad]
    seeds = [torch.full(out.shape, upstream, dtype=out.dtype).to(DEVICE) for out in differentiable]
    read(*outputs, *torch.autograd.grad(differentiable, leaves, seeds))


def cross_entropy(dtype: torch.dtype) -> None:
    size = dtype.itemsize
    wide = torch.promote_types(dtype, torch.float32)
    contiguous, transposed = first_of_each_kernel(size), first_of_each_kernel(size, "transposed")
    shapes: list[tuple[int, int, Layout]] = [
        *(
            (131 if name == "tiles" else 3, contiguous[name], "contiguous")
            for name in TYPED_KERNELS
        ),
        (136, transposed["tiles"], "transposed"),
        (3, transposed["slices"], "transposed"),
        (5, 16, "contiguous"),  # whole packs, which skip the tiles
        (70, contiguous["warp"] + 7, "contiguous"),  # whole packs that a team holds
        (3, contiguous["warps"] + 7, "contiguous"),
        (5, contiguous["warp"], "strided"),
    ]
    for rows, classes, layout in shapes:
        x, target = matrix(rows, classes, layout, dtype), labels(rows, classes)
        general = {"weight": random((classes,), wide), "label_smoothing": 0.1, "softcap": 9.0}
        variants: list[tuple[Tensor, dict[str, Any]]] = [
            (target, {}),
            (target, {"label_smoothing": 0.1}),
            (target, {"softcap": 9.0}),
            (random((rows, classes), dtype), {}),
        ]
        for own_target, options in variants:
            read(*ops.cross_entropy_with_gradient(x, own_target, **options))
            step(flashloss.cross_entropy, x, own_target, **options)
        read(*ops.cross_entropy_with_gradient(x, target, **general))
        step(flashloss.cross_entropy, x, target, reduction="none", return_stats=True, **general)
        scale = torch.tensor(0.5, device=DEVICE, requires_grad=True)
        read(*torch.autograd.grad(flashloss.cross_entropy(x, target, logit_scale=scale), scale))

    for classes in (each.last for each in stretches(size) if each.kernel == "held tiles"):
        for rows, layout in ((131, "contiguous"), (136, "transposed")):
            x = matrix(rows, classes, layout, dtype)
            read(*ops.cross_entropy_with_gradient(x, labels(rows, classes)))

    x, target = random((3, 333), dtype), labels(3, 333)
    step(flashloss.cross_entropy, x, target, partial_lse=random((3, 2), wide))
    for probability_dtype in {dtype, wide}:
        step(flashloss.cross_entropy, x, random((3, 333), probability_dtype).requires_grad_())


def the_rest_of_cross_entropy() -> None:
    """Branches that do not depend on the type."""
    firsts = first_of_each_kernel(4)
    for name in sorted(firsts.keys() - TYPED_KERNELS):
        x = random((2, firsts[name]), torch.float32)
        read(ops.cross_entropy_with_gradient_(x, labels(*x.shape)), x)
    firsts = first_of_each_kernel(2)
    # The first has a plan of two blocks.
    for rows, classes in ((4200, 3), (5, firsts["warp"]), (3, firsts["block"])):
        x = random((rows, classes), torch.bfloat16)
        with guessing():
            step(flashloss.cross_entropy, x, labels(rows, classes))


@new_tensors_holding_nan()
def linear(dtype: torch.dtype) -> None:
    hidden, weight = random((5, 7), dtype).requires_grad_(), random((9, 7), dtype).requires_grad_()
    loss = flashloss.linear_cross_entropy(hidden, weight, labels(5, 9))
    read(*torch.autograd.grad(loss, (hidden, weight), random((), loss.dtype)))


@new_tensors_holding_nan()
def head_step(
    function: Callable[..., Any], dtype: torch.dtype, shape: tuple[int, int, int], **options: Any
) -> None:
    """`shape` is tokens, classes and hidden size. The options of the step itself are taken out."""
    tokens, classes, hidden = shape
    output, picks = options.pop("output", None), options.pop("picks", None)
    target = labels(tokens, classes)
    if picks:
        target = torch.randint(-1, classes, (tokens, picks)).to(DEVICE)
    # Wide enough that some rows outgrow the shift that they take from their target.
    input = (torch.randn(tokens, hidden) * 10).to(dtype).to(DEVICE)
    operands = [input, random((classes, hidden), dtype), random((classes,), dtype)]
    leaves = [tensor.requires_grad_() for tensor in operands[: options.pop("gradients", 3)]]
    leaves += [scale] if torch.is_tensor(scale := options.get("logit_scale")) else []
    result = function(*operands[:2], target, linear_bias=operands[2], **options)
    read(*([result] if isinstance(result, Tensor) else result))
    if leaves:
        value = getattr(result, output) if output else result
        read(*torch.autograd.grad(value, leaves, random(value.shape, value.dtype)))


def heads(dtype: torch.dtype) -> None:
    """In bfloat16 on Hopper these reach our own GEMM: two tiles each way, and a part of a pack."""
    shape = (130, 197, 72) if dtype == torch.bfloat16 else (5, 9, 8)
    loss = partial(head_step, flashloss.linear_cross_entropy, dtype, shape)
    for softcap in (None, 64.0):
        loss(softcap=softcap)
        loss(softcap=softcap, return_stats=True, output="logprob")
    loss(gradients=0)
    loss(reduction="none", gradients=1, chunk_size=shape[0] - 3)
    loss(reduction="none", max_saved_bytes=0, label_smoothing=0.1)
    loss(
        return_stats=True,
        output="entropy",
        logits_dtype=torch.float32 if dtype.itemsize == 2 else None,
    )
    for gradients in (1, 3):
        head_step(
            flashloss.linear_log_probs,
            dtype,
            shape,
            picks=3,
            gradients=gradients,
            chunk_size=shape[0] - 3,
        )
    sweep = {"low_memory": True, "chunk_size": shape[0] // 9 + 1}
    head_step(flashloss.linear_log_probs, dtype, shape, picks=3, logit_scale=64.0, **sweep)
    sweep["chunk_size"] = shape[0] // 2  # racecheck takes seconds for each launch of our GEMM
    for softcap in (None, 64.0):
        loss(softcap=softcap, **sweep)
        loss(softcap=softcap, return_stats=True, output="entropy", **sweep)
        loss(softcap=softcap, reduction="none", label_smoothing=0.1, **sweep)
    loss(logit_scale=torch.tensor(0.5, device=DEVICE, requires_grad=True))
    in_parts = partial(flashloss.linear_token_loss, objective=torch.mul, chunk_size=shape[0] // 2)
    head_step(in_parts, dtype, shape)
    index = torch.tensor([[0, 32, 32], [-1, -1, -1], [5, -1, 7]]).to(DEVICE)
    step(flashloss.log_probs, random((3, 33), dtype), index, softcap=9.0)


def a_ring_that_goes_round() -> None:
    """Enough tiles that a block of our own GEMM gets one for each of its groups, and then more."""
    loss = partial(head_step, flashloss.linear_cross_entropy, torch.bfloat16)
    loss((3, 192 * 200, 136), gradients=1)
    loss((3, 192 * 700, 72), gradients=0)  # which uses every slot for a claimed tile again


@new_tensors_holding_nan()
def corrected_exponentials() -> None:
    """Enough classes that smoothing and the entropy's gradient do without the logits."""
    loss = partial(head_step, flashloss.linear_cross_entropy, torch.bfloat16, (11, 8197, 8))
    loss(label_smoothing=0.1)
    loss(label_smoothing=0.1, chunk_size=4)
    loss(return_stats=True, output="entropy")


def narrow_heads() -> None:
    """Each width in each dtype: with a last tile in part, in one part and in several."""
    ops._set_setting("narrow_min_classes", 0)
    for dtype in (torch.float16, torch.bfloat16):
        loss = partial(head_step, flashloss.linear_cross_entropy, dtype)
        for hidden in (56, 72, 200):
            loss((5, 300, hidden), gradients=0)
            loss((131, 300, hidden), reduction="none")
        loss((5, 9, 8))
        loss((5, 9, 7), gradients=1)


def long_narrow_head(shape: tuple[int, int, int]) -> None:
    """So many blocks that each sweeps all the columns, and uses its stages again."""
    ops._set_setting("narrow_min_classes", 0)
    head_step(flashloss.linear_cross_entropy, torch.bfloat16, shape)


def row_operations(dtype: torch.dtype) -> None:
    """Their kernel depends on the bytes of all the inputs' rows together."""
    firsts = first_of_each_kernel(2 * dtype.itemsize)
    longest = ("wide cluster", "slices", "many slices") if dtype == torch.float32 else ()
    names = ("warp", "warps", "block", "cluster", *longest)
    shapes = [(firsts[name], "contiguous") for name in names]
    # The forward of log_softmax has only one input.
    shapes += [(first_of_each_kernel(dtype.itemsize)["cluster"], "contiguous")]
    shapes += [(firsts["cluster"] + 7, "contiguous"), (33, "transposed"), (2049, "transposed")]
    loss, scale = flashloss.distillation_loss, torch.tensor(0.5, device=DEVICE)
    ops._set_setting("every_log_softmax", 1)
    for classes, layout in shapes:
        x, teacher = (matrix(3, classes, layout, dtype) for _ in range(2))
        target = labels(3, classes)
        with guessing():
            step(loss, x, teacher, target=target)
            step(loss, x, x, beta=0.5, upstream=2.0)
        step(loss, x, teacher, beta=0.01)
        step(loss, x, teacher, beta=1.0, target=target, target_weight=0.5, return_stats=True)
        step(loss, x, teacher, logit_scale=scale, softcap=9.0)
        with flashloss.enabled(DEVICE):
            step(lambda input, _: input.log_softmax(1), x, teacher)
            step(lambda input, _: input.log_softmax(1, dtype=torch.float32), x, teacher)
    # With many classes cuBLAS splits its sums, and initcheck misses its stores of the parts.
    with new_tensors_holding_nan():
        weight, teacher_weight = (random((40, 8), dtype) for _ in range(2))

        def two_heads(input: Tensor, teacher: Tensor, **options: Any) -> Tensor:
            return flashloss.linear_distillation_loss(
                input, weight, teacher, teacher_weight, **options
            )

        for logits_dtype in (None, torch.float32):
            step(two_heads, random((3, 8), dtype), random((3, 8), dtype), logits_dtype=logits_dtype)


def nll(dtype: torch.dtype) -> None:
    for layout in ("contiguous", "transposed"):
        step(flashloss.nll_loss, matrix(301, 35, layout, dtype), labels(301, 35))


def pointwise(dtype: torch.dtype) -> None:
    x, y = random((4099,), dtype), random((4099,), dtype)
    flags = (torch.rand(4099) < 0.5).to(DEVICE)
    losses: list[Callable[..., Tensor]] = [
        *(getattr(flashloss, name) for name in flashloss.__all__ if name in vars(_pointwise)),
        partial(flashloss.kl_div, log_target=True),
        partial(flashloss.sigmoid_focal_loss, gamma=0.5),
    ]
    for loss in losses:
        step(loss, x[1:], y[1:], reduction="mean")  # the flat kernel
        step(loss, x, flags, reduction="none")  # the packed one
        step(loss, matrix(9, 131, "strided", dtype), random((9, 131), dtype).requires_grad_())

    bce, cube = flashloss.binary_cross_entropy_with_logits, random((3, 5, 24), dtype)
    weights = {"weight": random((5, 1), torch.float32), "pos_weight": random((24,), dtype)}
    calls = [
        partial(step, flashloss.mse_loss, x, y),
        partial(step, flashloss.mse_loss, x, y, weight=flags),
        partial(step, bce, cube, torch.randint(2, cube.shape).to(DEVICE), **weights),
        partial(step, bce, x[::2], y[::2]),
        partial(step, F.l1_loss, x, y),  # whose backward writes over what it reads
    ]
    for call in calls:
        call()
        with guessing(), flashloss.enabled(DEVICE):
            for upstream in (1.0, 2.0, 2.0, 2.0):  # a miss, then no guess, then a hit
                call(upstream=upstream)


def held_gradients(dtype: torch.dtype) -> None:
    """Tails and planes of the rescaling, and short rows that are written in another layout."""
    image = random((3, 6, 8, 9), dtype).movedim(-1, 1)
    pixels = torch.randint(9, (3, 6, 8)).to(DEVICE)
    odd_image = random((3, 5, 7, 9), dtype).movedim(-1, 1)
    weight = random((9,), dtype)
    with guessing(), flashloss.enabled(DEVICE):
        for reduction in ("mean", "none"):
            loss = partial(F.cross_entropy, reduction=reduction)
            for upstream in (1.0, 2.0, 2.0):
                step(loss, random((5, 4099), dtype), labels(5, 4099), upstream=upstream)
                step(loss, image, pixels, upstream=upstream, weight=weight)
                step(loss, odd_image, pixels[:, :5, :7], upstream=upstream)


def main() -> None:
    families = cross_entropy, held_gradients, linear, heads, row_operations, nll, pointwise
    dtypes = torch.float16, torch.bfloat16, torch.float32, torch.float64
    parts: list[Callable[[], None]] = [
        *(
            partial(long_narrow_head, (*sizes, hidden))
            for hidden in (8, 72, 136)
            for sizes in ((700, 128 * 260), (128 * 260, 700))
        ),
        narrow_heads,
        a_ring_that_goes_round,
        corrected_exponentials,
        the_rest_of_cross_entropy,
        *(partial(family, dtype) for family in families for dtype in dtypes),
    ]
    share, shares = map(int, sys.argv[2:] or (0, 1))
    for part in parts[share::shares]:
        torch.manual_seed(0)
        ops._set_setting("narrow_min_classes", 2**62)  # unless the part wants those kernels
        ops._set_setting("every_log_softmax", 0)
        part()
    print("workload finished")


if __name__ == "__main__":
    main()
