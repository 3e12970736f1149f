"""Every case with its target. The targets are for an H100 80GB at full size."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from .case import OURS, Case, WallTime
from .workloads.base import DTYPE_NAMES, Workload
from .workloads.compiled import COMPILE_ALONE, CompiledGptStep, CompiledHead, CompiledLoss
from .workloads.cross_entropy import CrossEntropy, LossWithGradient, TwoLosses
from .workloads.distillation import Distillation, LinearDistillation
from .workloads.head import BARE_GEMMS
from .workloads.hugging_face import CausalLmLoss, TrainingStep
from .workloads.linear import UNFUSED, LinearCrossEntropy
from .workloads.log_probs import LinearLogProbs
from .workloads.log_softmax import LogSoftmax
from .workloads.simple_losses import (
    L1,
    Bce,
    BceWithLogits,
    BceWithOption,
    Focal,
    Huber,
    KlDiv,
    MaskedMse,
    Mse,
    Nll,
    SlicedMse,
    SmoothL1,
    SoftMargin,
)
from .workloads.trl import SftStep

_BF16, _FP32 = torch.bfloat16, torch.float32
# Each with its targets in float32 and in bfloat16.
_POINTWISE: dict[str, tuple[Callable[..., Workload], float, float]] = {
    "bce": (Bce, 1.08, 1.20),
    "bce-logits": (BceWithLogits, 1.08, 1.20),
    "soft-margin": (SoftMargin, 1.08, 1.20),
    "mse": (Mse, 1.08, 1.10),
    "l1": (L1, 1.08, 1.10),
    "smooth-l1": (SmoothL1, 1.08, 1.10),
    "huber": (Huber, 1.08, 1.10),
    "kl-div": (KlDiv, 1.08, 1.15),
    "focal": (Focal, 1.10, 1.60),
}
_GIB = 2**30


class Catalog:
    """The cases, with every dimension divided by `shrink`."""

    def __init__(self, shrink: int = 1) -> None:
        self._shrink = shrink

    def cases(self) -> list[Case]:
        return [
            *self._forward_and_backward(),
            *self._forward_only(),
            *self._variants(),
            *self._primitive(),
            *self._small(),
            *self._cpu(),
            *self._linear(),
            *self._log_probs(),
            *self._distillation(),
            *self._compiled(),
            *self._hugging_face(),
            *self._accuracy(),
        ]

    def _shape(self, *sizes: int) -> tuple[int, ...]:
        return tuple(max(size // self._shrink, min(size, 8)) for size in sizes)

    def _ce(self, *sizes: int, dtype: torch.dtype = _BF16, **options: Any) -> CrossEntropy:
        return CrossEntropy(self._shape(*sizes), dtype, **options)

    def _linear_ce(self, *sizes: int, **options: Any) -> LinearCrossEntropy:
        tokens, hidden, vocabulary = self._shape(*sizes)
        return LinearCrossEntropy(tokens, hidden, vocabulary, **options)

    def _linear_log_probs(self, *sizes: int, **options: Any) -> LinearLogProbs:
        tokens, hidden, vocabulary = self._shape(*sizes)
        return LinearLogProbs(tokens, hidden, vocabulary, **options)

    def _dense_rows(self) -> list[tuple[str, CrossEntropy, float]]:
        return [
            ("128k", self._ce(8192, 128256), 1.10),
            ("32k", self._ce(16384, 32000), 1.10),
            ("50k", self._ce(8192, 50257), 1.12),
            ("262k", self._ce(4096, 262144), 1.18),
            ("128k-fp32", self._ce(4096, 128256, dtype=_FP32), 1.15),
        ]

    def _forward_and_backward(self) -> Iterator[Case]:
        rows: list[tuple[str, Workload, float]] = [
            *((f"ce-{name}", workload, target) for name, workload, target in self._dense_rows()),
            ("ce-ignored", self._ce(8192, 128256, ignored_share=0.75), 1.10),
            ("ce-smoothing", self._ce(8192, 32000, smoothing=0.1), 1.12),
            ("ce-1000", self._ce(262144, 1000), 1.15),
            ("ce-10", self._ce(4194304, 10, dtype=_FP32), 1.35),
            ("ce-pixels", self._ce(16, 19, 512, 1024), 1.35),
            ("ce-channels-last", self._ce(16, 19, 512, 1024, channels_last=True), 1.35),
            ("ce-probabilities", self._ce(65536, 1000, probabilities=True), 1.25),
            ("nll", Nll(self._shape(1048576, 128), _FP32), 1.12),
        ]
        for name, (loss, fp32_target, bf16_target) in _POINTWISE.items():
            rows.append((f"{name}-fp32", loss(self._shape(2**26), _FP32), fp32_target))
            rows.append((f"{name}-bf16", loss(self._shape(2**26), _BF16), bf16_target))
        bce = partial(BceWithOption, self._shape(2**16, 2**10))
        for dtype in (_FP32, _BF16):
            rows += [
                (f"bce-weight-{DTYPE_NAMES[dtype]}", bce(dtype, option="weight"), 1.35),
                (f"bce-pos-weight-{DTYPE_NAMES[dtype]}", bce(dtype, option="pos_weight"), 1.35),
                (f"bce-bool-labels-{DTYPE_NAMES[dtype]}", bce(dtype, option="bool labels"), 1.35),
            ]
        rows.append(("bce-fp32-labels-bf16", bce(_BF16, option="float32 labels"), 1.35))
        for name, workload, target in rows:
            yield Case(name, "losses", workload, target=target)
        yield Case("mse-mask-bf16", "losses", MaskedMse(self._shape(2**16, 2**10), _BF16))
        yield Case("mse-sliced-fp32", "losses", SlicedMse(self._shape(2**22, 4), _FP32))

    def _forward_only(self) -> Iterator[Case]:
        for name, shape, target in [
            ("128k", (8192, 128256), 1.00),
            ("50k", (8192, 50257), 1.04),
            ("1000", (262144, 1000), 1.05),
        ]:
            workload = self._ce(*shape, backward=False)
            yield Case(f"forward-{name}", "forward", workload, target=target)
        wide = self._ce(4096, 128256, dtype=_FP32, backward=False)
        yield Case("forward-128k-fp32", "forward", wide, target=1.00)
        soft = self._ce(65536, 1000, probabilities=True, backward=False)
        yield Case("forward-probabilities", "forward", soft, target=1.04)

    def _variants(self) -> Iterator[Case]:
        plain = self._ce(8192, 128256)
        changing = (0.5, 0.625, 0.75, 0.875, 1.125, 1.25, 1.5)
        rows: list[tuple[str, Workload, float]] = [
            ("upstream-steady", replace(plain, upstream=(0.125,)), 1.05),
            ("upstream-changing", replace(plain, upstream=changing), 2.1),
            ("upstream-changing-direct", replace(plain, upstream=changing, direct=True), 1.58),
            ("two-losses", TwoLosses(plain, auxiliary_weight=0.3), 1.05),
            ("reduction-none", replace(plain, reduction="none"), 2.1),
            ("reduction-none-direct", replace(plain, reduction="none", direct=True), 1.58),
            ("loss-scale-fp16", replace(plain, dtype=torch.float16, upstream=(1024.0,)), 2.1),
            ("all-options", replace(plain, softcap=30.0, z_loss=1e-4, smoothing=0.1), 1.30),
        ]
        for name, workload, target in rows:
            yield Case(name, "variants", workload, target=target)
        yield Case("peak-memory", "memory", plain, target_bytes=int(1.01 * plain.input_bytes))

    def _primitive(self) -> Iterator[Case]:
        calls = {
            name: LossWithGradient(workload.shape, workload.dtype, reduction="sum")
            for name, workload, _ in self._dense_rows()
        }
        calls["in-place"] = replace(calls["128k"], in_place=True)
        for name, call in calls.items():
            target: float | str = 1.02 if call.dtype == _FP32 else "quack"
            yield Case(f"primitive-{name}", "primitive", call, target=target)

    def _small(self) -> Iterator[Case]:
        clock = WallTime(steps=max(100 // self._shrink, 1), rounds=15)
        for name, backward in [("small-forward", False), ("small-step", True)]:
            workload = self._ce(256, 1000, dtype=_FP32, backward=backward)
            yield Case(name, "small", workload, clock, baseline="stock", target=0.95)
        for name in ("mse", "l1", "kl-div"):
            pointwise = _POINTWISE[name][0](self._shape(256, 64), _FP32)
            yield Case(f"small-{name}", "small", pointwise, clock, baseline="stock", target=1.0)

    def _cpu(self) -> Iterator[Case]:
        for name, workload in [
            ("cpu-32k-fp32", self._ce(512, 32000, dtype=_FP32)),
            ("cpu-32k-bf16", self._ce(512, 32000)),
            ("cpu-1000", self._ce(4096, 1000, dtype=_FP32)),
            ("cpu-10", self._ce(262144, 10, dtype=_FP32)),
        ]:
            clock = WallTime(steps=1, rounds=7)
            yield Case(
                name, "cpu", workload, clock, "stock", 1.0, libraries=("stock", OURS), device="cpu"
            )

    def _linear(self) -> Iterator[Case]:
        case = partial(
            Case, group="linear", clock=WallTime(steps=1, rounds=15), baseline=BARE_GEMMS
        )
        large, narrow = self._linear_ce(16384, 4096, 128256), self._linear_ce(32768, 768, 50304)
        medium = self._linear_ce(16384, 2048, 128256)
        yield case("linear-128k", workload=large, target=1.03, target_bytes=int(3.1 * _GIB))
        yield case("linear-ignored", workload=replace(large, ignored_share=0.75), target=1.08)
        yield case("linear-medium", workload=medium, target=1.04, target_bytes=int(2.1 * _GIB))
        yield case("linear-softcap", workload=replace(medium, softcap=30.0), target=1.10)
        yield case("linear-50k", workload=narrow, target=1.06, target_bytes=int(0.7 * _GIB))
        for shape in [(512, 4096, 128256), (2048, 1024, 151936)]:
            yield case(
                f"linear-short-{shape[0]}",
                workload=self._linear_ce(*shape, beside_unfused=True),
                clock=WallTime(steps=4, rounds=9),
                target=UNFUSED,
                target_bytes=UNFUSED,
            )

    def _log_probs(self) -> Iterator[Case]:
        trained = self._linear_log_probs(16384, 2048, 128256)
        for name, workload, target, gib in [
            ("no-grad", replace(trained, gradients=0), 1.04, 0.2),
            ("frozen", replace(trained, gradients=1), 1.08, 1.2),
            ("trained", trained, 1.38, 2.1),
            ("saved", replace(trained, max_saved_bytes=4 * _GIB), 1.08, 4.8),
            ("short", self._linear_log_probs(4096, 2048, 128256), 1.10, None),
            ("same-upstream", replace(trained, same_upstream=True), 1.10, 2.1),
        ]:
            clock, target_bytes = WallTime(steps=1, rounds=15), int(gib * _GIB) if gib else None
            yield Case(
                f"log-probs-{name}", "log-probs", workload, clock, BARE_GEMMS, target, target_bytes
            )

    def _distillation(self) -> Iterator[Case]:
        rows: list[tuple[str, Workload, float]] = [
            ("distillation-kl", Distillation(self._shape(4096, 128256), _BF16), 1.20),
            ("distillation-jsd", Distillation(self._shape(4096, 128256), _BF16, beta=0.5), 2.2),
            ("log-softmax-forward", LogSoftmax(self._shape(8192, 128256), _BF16, False), 1.10),
            ("log-softmax", LogSoftmax(self._shape(8192, 128256), _BF16), 1.10),
        ]
        for name, workload, target in rows:
            yield Case(name, "distillation", workload, target=target)
        tokens, hidden, teacher_hidden, vocabulary = self._shape(8192, 2048, 4096, 128256)
        for name, beta, logits_dtype, target in [
            ("kl", 0.0, None, 1.15),
            ("jsd", 0.5, None, 1.25),
            ("kl-fp32", 0.0, _FP32, 1.30),
            ("jsd-fp32", 0.5, _FP32, 1.40),
        ]:
            heads = LinearDistillation(
                tokens, hidden, teacher_hidden, vocabulary, beta, logits_dtype
            )
            clock = WallTime(steps=1, rounds=9)
            yield Case(f"two-heads-{name}", "two-heads", heads, clock, BARE_GEMMS, target, 3 * _GIB)

    def _compiled(self) -> Iterator[Case]:
        is_shrunk = self._shrink > 1
        loss = CompiledLoss(self._shape(8192, 128256), _BF16, is_shrunk=is_shrunk)
        tokens, hidden, vocabulary = self._shape(16384, 2048, 128256)
        head = CompiledHead(tokens, hidden, vocabulary, is_shrunk=is_shrunk)
        batch, sequence, hidden, vocabulary = self._shape(32, 1024, 768, 50304)
        layers = max(12 // self._shrink, 1)
        gpt = CompiledGptStep(batch, sequence, layers, hidden, vocabulary, is_shrunk=is_shrunk)
        rows: list[tuple[str, Workload, float, float | None]] = [
            ("ce", loss, 0.55, None),
            ("head", head, 0.93, 2.1),
            ("head-ignored", replace(head, ignored_share=0.75), 0.27, None),
            ("head-logits", replace(head, returns_logits=True), 0.88, 8.5),
            ("gpt2-logits", replace(gpt, returns_logits=True), 0.965, None),
            ("gpt2", gpt, 0.965, None),
        ]
        for name, workload, target, gib in rows:
            # Several steps, so that the host runs ahead of the GPU as it does in training.
            clock = WallTime(steps=max(4 // self._shrink, 1), rounds=7)
            peak = None if gib is None else int(gib * _GIB)
            yield Case(f"compiled-{name}", "compiled", workload, clock, COMPILE_ALONE, target, peak)

    def _hugging_face(self) -> Iterator[Case]:
        yield Case("hf-loss", "hugging-face", CausalLmLoss(self._shape(16, 512, 128256), _BF16))
        batch, sequence, hidden, vocabulary = self._shape(4, 2048, 2048, 128256)
        llama = TrainingStep(batch, sequence, max(16 // self._shrink, 1), hidden, vocabulary)
        clock = WallTime(steps=1, rounds=5, interleaved=False)  # five models would not fit at once
        yield Case("llama-1b", "model", llama, clock, baseline="stock", tokens=batch * sequence)
        sft = SftStep(batch, sequence, llama.layers, hidden, vocabulary)
        clock = WallTime(steps=3, rounds=7, interleaved=False)  # so that each total is one model's
        yield Case("trl-sft", "model", sft, clock, "stock", target=0.96, tokens=batch * sequence)

    def _accuracy(self) -> Iterator[Case]:
        case = partial(Case, group="accuracy", clock=None, libraries=("stock", OURS))
        for dtype, dtype_name in DTYPE_NAMES.items():
            # A loss scale, as in any float16 training; without it the gradient underflows.
            common: dict[str, Any] = {"dtype": dtype, "upstream": (1024.0,)}
            workloads: dict[str, Workload] = {
                "ce": self._ce(256, 50257, **common),
                "ce-smoothing": self._ce(256, 32000, smoothing=0.1, **common),
                "ce-probabilities": self._ce(4096, 1000, probabilities=True, **common),
                "ce-pixels": self._ce(4, 19, 128, 256, **common),
                "nll": Nll(self._shape(32768, 128), **common),
            }
            for name, (loss, *_) in _POINTWISE.items():
                workloads[name] = loss(self._shape(2**20), **common)
            for name, workload in workloads.items():
                yield case(f"accuracy-{name}-{dtype_name}", workload=workload)
        yield case("accuracy-linear-bf16", workload=self._linear_ce(8192, 768, 50304))
        # What our own GEMM gives unasked, asked for so that every device measures the same thing.
        wide: dict[str, Any] = {"deviation": 8.0, "logits_dtype": _FP32}
        heads: dict[str, Workload] = {
            "linear-wide": self._linear_ce(8192, 768, 50304, **wide),
            "log-probs": self._linear_log_probs(8192, 768, 50304, entropy=False),
            "log-probs-wide": self._linear_log_probs(8192, 768, 50304, entropy=False, **wide),
        }
        for name, workload in heads.items():
            yield case(f"accuracy-{name}-bf16", workload=workload)
