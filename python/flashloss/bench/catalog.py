"""Every case. At full size, they need a GPU of 80 GB."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from .case import OURS, Case, WallTime
from .workloads.base import DTYPE_NAMES, Workload
from .workloads.compiled import COMPILE_ALONE, CompiledGptStep, CompiledHead, CompiledLoss
from .workloads.cross_entropy import CrossEntropy, LossWithGradient, TwoLosses
from .workloads.distillation import Distillation, LinearDistillation
from .workloads.fused_linear import DIRECT_CALL, FusedLinear
from .workloads.head import BARE_GEMMS
from .workloads.hugging_face import CausalLmLoss, TrainingStep
from .workloads.linear import LinearCrossEntropy
from .workloads.log_probs import LinearLogProbs
from .workloads.log_softmax import LogSoftmax
from .workloads.narrow import ATTENTION, NarrowHead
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
from .workloads.trainer import TrainerStep
from .workloads.trl import SftStep

_BF16, _FP32 = torch.bfloat16, torch.float32
_POINTWISE: dict[str, Callable[..., Workload]] = {
    "bce": Bce,
    "bce-logits": BceWithLogits,
    "soft-margin": SoftMargin,
    "mse": Mse,
    "l1": L1,
    "smooth-l1": SmoothL1,
    "huber": Huber,
    "kl-div": KlDiv,
    "focal": Focal,
}
_STOCK_AND_OURS = ("stock", OURS)
_ONE_STEP = WallTime(steps=1, rounds=15)


def _group(group: str, prefix: str, workloads: Mapping[str, Workload], **how: Any) -> list[Case]:
    return [Case(prefix + name, group, workload, **how) for name, workload in workloads.items()]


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
            *self._narrow(),
            *self._log_probs(),
            *self._distillation(),
            *self._compiled(),
            *self._hugging_face(),
            *self._trainer(),
            *self._fused_linear(),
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

    def _dense_rows(self) -> dict[str, CrossEntropy]:
        return {
            "128k": self._ce(8192, 128256),
            "32k": self._ce(16384, 32000),
            "50k": self._ce(8192, 50257),
            "262k": self._ce(4096, 262144),
            "128k-fp32": self._ce(4096, 128256, dtype=_FP32),
        }

    def _forward_and_backward(self) -> list[Case]:
        workloads: dict[str, Workload] = {
            "ce-ignored": self._ce(8192, 128256, ignored_share=0.75),
            "ce-smoothing": self._ce(8192, 32000, smoothing=0.1),
            "ce-1000": self._ce(262144, 1000),
            "ce-10": self._ce(4194304, 10, dtype=_FP32),
            "ce-pixels": self._ce(16, 19, 512, 1024),
            "ce-channels-last": self._ce(16, 19, 512, 1024, channels_last=True),
            "ce-probabilities": self._ce(65536, 1000, probabilities=True),
            "nll": Nll(self._shape(1048576, 128), _FP32),
        }
        for name, loss in _POINTWISE.items():
            workloads[f"{name}-fp32"] = loss(self._shape(2**26), _FP32)
            workloads[f"{name}-bf16"] = loss(self._shape(2**26), _BF16)
        bce = partial(BceWithOption, self._shape(2**16, 2**10))
        for dtype in (_FP32, _BF16):
            workloads[f"bce-weight-{DTYPE_NAMES[dtype]}"] = bce(dtype, option="weight")
            workloads[f"bce-pos-weight-{DTYPE_NAMES[dtype]}"] = bce(dtype, option="pos_weight")
            workloads[f"bce-bool-labels-{DTYPE_NAMES[dtype]}"] = bce(dtype, option="bool labels")
        workloads["bce-fp32-labels-bf16"] = bce(_BF16, option="float32 labels")
        workloads["mse-mask-bf16"] = MaskedMse(self._shape(2**16, 2**10), _BF16)
        workloads["mse-sliced-fp32"] = SlicedMse(self._shape(2**22, 4), _FP32)
        return _group("losses", "ce-", self._dense_rows()) + _group("losses", "", workloads)

    def _forward_only(self) -> list[Case]:
        ce = partial(self._ce, backward=False)
        workloads = {
            "128k": ce(8192, 128256),
            "50k": ce(8192, 50257),
            "1000": ce(262144, 1000),
            "128k-fp32": ce(4096, 128256, dtype=_FP32),
            "probabilities": ce(65536, 1000, probabilities=True),
        }
        return _group("forward", "forward-", workloads)

    def _variants(self) -> list[Case]:
        plain = self._ce(8192, 128256)
        changing = (0.5, 0.625, 0.75, 0.875, 1.125, 1.25, 1.5)
        workloads: dict[str, Workload] = {
            "upstream-steady": replace(plain, upstream=(0.125,)),
            "upstream-changing": replace(plain, upstream=changing),
            "upstream-changing-direct": replace(plain, upstream=changing, direct=True),
            "two-losses": TwoLosses(plain, auxiliary_weight=0.3),
            "reduction-none": replace(plain, reduction="none"),
            "reduction-none-direct": replace(plain, reduction="none", direct=True),
            "loss-scale-fp16": replace(plain, dtype=torch.float16, upstream=(1024.0,)),
            "all-options": replace(plain, softcap=30.0, z_loss=1e-4, smoothing=0.1),
        }
        return [*_group("variants", "", workloads), Case("peak-memory", "memory", plain)]

    def _primitive(self) -> list[Case]:
        calls = {
            name: LossWithGradient(workload.shape, workload.dtype, reduction="sum")
            for name, workload in self._dense_rows().items()
        }
        calls["in-place"] = replace(calls["128k"], in_place=True)
        return _group("primitive", "primitive-", calls)

    def _small(self) -> list[Case]:
        workloads: dict[str, Workload] = {
            "forward": self._ce(256, 1000, dtype=_FP32, backward=False),
            "step": self._ce(256, 1000, dtype=_FP32),
        }
        for name in ("mse", "l1", "kl-div"):
            workloads[name] = _POINTWISE[name](self._shape(256, 64), _FP32)
        clock = WallTime(steps=max(100 // self._shrink, 1), rounds=15)
        return _group("small", "small-", workloads, clock=clock, baseline="stock")

    def _cpu(self) -> list[Case]:
        workloads = {
            "32k-fp32": self._ce(512, 32000, dtype=_FP32),
            "32k-bf16": self._ce(512, 32000),
            "1000": self._ce(4096, 1000, dtype=_FP32),
            "10": self._ce(262144, 10, dtype=_FP32),
        }
        how = {"baseline": "stock", "libraries": _STOCK_AND_OURS, "device": "cpu"}
        return _group("cpu", "cpu-", workloads, clock=WallTime(steps=1, rounds=7), **how)

    def _linear(self) -> Iterator[Case]:
        large, medium = self._linear_ce(16384, 4096, 128256), self._linear_ce(16384, 2048, 128256)
        small = self._linear_ce(8192, 1024, 151936)
        long = {
            "128k": large,
            "ignored": replace(large, ignored_share=0.75),
            "medium": medium,
            "softcap": replace(medium, softcap=30.0),
            "50k": self._linear_ce(32768, 768, 50304),
            "152k": small,
            "262k": self._linear_ce(8192, 640, 262144),
            "smoothing": replace(small, smoothing=0.1),
            "learned-scale": replace(small, learns_scale=True),
            "low-memory": replace(medium, low_memory=True),
        }
        short = {
            "short-512": self._linear_ce(512, 4096, 128256, beside_unfused=True),
            "short-2048": self._linear_ce(2048, 1024, 151936, beside_unfused=True),
        }
        for workloads, clock in [(long, _ONE_STEP), (short, WallTime(steps=4, rounds=9))]:
            yield from _group("linear", "linear-", workloads, clock=clock, baseline=BARE_GEMMS)
        # The other libraries would hold all of these logits, or half of them.
        million = self._linear_ce(16384, 512, 2**20, gemm_classes=8448)
        clock, libraries = WallTime(steps=1, rounds=5), ("liger", "trl", "unsloth", OURS)
        yield Case("linear-million", "linear", million, clock, BARE_GEMMS, libraries)

    def _narrow(self) -> list[Case]:
        tokens, classes, *widths = self._shape(16384, 2**20, 64, 128, 256)
        workloads = {
            name: NarrowHead(tokens, hidden, classes)
            for name, hidden in zip(("64", "128", "256"), widths, strict=True)
        }
        workloads["64-fp16"] = replace(workloads["64"], dtype=torch.float16)
        clock = WallTime(steps=1, rounds=7)
        return _group("narrow", "narrow-", workloads, clock=clock, baseline=ATTENTION)

    def _log_probs(self) -> list[Case]:
        trained = self._linear_log_probs(16384, 2048, 128256)
        workloads = {
            "no-grad": replace(trained, gradients=0),
            "frozen": replace(trained, gradients=1),
            "frozen-low-memory": replace(trained, gradients=1, low_memory=True),
            "trained": trained,
            "token-loss": replace(trained, as_objective=True),
            "saved": replace(trained, max_saved_bytes=4 * 2**30),
            "short": self._linear_log_probs(4096, 2048, 128256),
            "same-upstream": replace(trained, same_upstream=True),
        }
        return _group("log-probs", "log-probs-", workloads, clock=_ONE_STEP, baseline=BARE_GEMMS)

    def _distillation(self) -> Iterator[Case]:
        workloads: dict[str, Workload] = {
            "distillation-kl": Distillation(self._shape(4096, 128256), _BF16),
            "distillation-jsd": Distillation(self._shape(4096, 128256), _BF16, beta=0.5),
            "log-softmax-forward": LogSoftmax(self._shape(8192, 128256), _BF16, backward=False),
            "log-softmax": LogSoftmax(self._shape(8192, 128256), _BF16),
        }
        yield from _group("distillation", "", workloads)
        tokens, hidden, teacher_hidden, vocabulary = self._shape(8192, 2048, 4096, 128256)
        kl = LinearDistillation(tokens, hidden, teacher_hidden, vocabulary)
        heads = {"kl": kl, "jsd": replace(kl, beta=0.5)}
        heads |= {f"{name}-fp32": replace(each, logits_dtype=_FP32) for name, each in heads.items()}
        clock = WallTime(steps=1, rounds=9)
        yield from _group("two-heads", "two-heads-", heads, clock=clock, baseline=BARE_GEMMS)

    def _compiled(self) -> list[Case]:
        is_shrunk = self._shrink > 1
        tokens, hidden, vocabulary = self._shape(16384, 2048, 128256)
        head = CompiledHead(tokens, hidden, vocabulary, is_shrunk=is_shrunk)
        batch, sequence, hidden, vocabulary = self._shape(32, 1024, 768, 50304)
        layers = max(12 // self._shrink, 1)
        gpt = CompiledGptStep(batch, sequence, layers, hidden, vocabulary, is_shrunk=is_shrunk)
        workloads: dict[str, Workload] = {
            "ce": CompiledLoss(self._shape(8192, 128256), _BF16, is_shrunk=is_shrunk),
            "head": head,
            "head-ignored": replace(head, ignored_share=0.75),
            "head-logits": replace(head, returns_logits=True),
            "gpt2-logits": replace(gpt, returns_logits=True),
            "gpt2": gpt,
        }
        # Several steps, so that the host runs ahead of the GPU as it does in training.
        clock = WallTime(steps=max(4 // self._shrink, 1), rounds=7)
        return _group("compiled", "compiled-", workloads, clock=clock, baseline=COMPILE_ALONE)

    def _hugging_face(self) -> Iterator[Case]:
        yield Case("hf-loss", "hugging-face", CausalLmLoss(self._shape(16, 512, 128256), _BF16))
        batch, sequence, hidden, vocabulary = self._shape(4, 2048, 2048, 128256)
        llama = TrainingStep(batch, sequence, max(16 // self._shrink, 1), hidden, vocabulary)
        clock = WallTime(steps=1, rounds=5, interleaved=False)  # five models would not fit at once
        yield Case("llama-1b", "model", llama, clock, "stock", tokens=batch * sequence)
        sft = SftStep(batch, sequence, llama.layers, hidden, vocabulary)
        clock = WallTime(steps=3, rounds=7, interleaved=False)  # so that each total is one model's
        yield Case("trl-sft", "model", sft, clock, "stock", tokens=batch * sequence)

    def _trainer(self) -> Iterator[Case]:
        def model(sequence: int, layers: int, *head: int, **options: Any) -> TrainerStep:
            batch, sequence, hidden, vocabulary = self._shape(4, sequence, *head)
            layers = max(layers // self._shrink, 1)
            return TrainerStep(batch, sequence, layers, hidden, vocabulary, **options)

        steps = {
            "gemma": model(
                2048, 18, 640, 262144, model_type="gemma3_text", has_float32_weights=True
            ),
            "lora": model(2048, 28, 1024, 151936, is_lora=True),
            "short": model(512, 28, 1024, 151936, micro_batches=4),
        }
        clock = WallTime(steps=2, rounds=9)
        for name, step in steps.items():
            tokens = step.batch * step.sequence
            yield Case(f"trainer-{name}", "model", step, clock, "stock", tokens=tokens)

    def _fused_linear(self) -> list[Case]:
        tokens, hidden, vocabulary = self._shape(8192, 1024, 151936)
        loss = FusedLinear(tokens, hidden, vocabulary)
        workloads = {"loss": loss, "log-probs": replace(loss, gathers=True)}
        clock = WallTime(steps=4, rounds=15)
        return _group("fused-linear", "fused-linear-", workloads, clock=clock, baseline=DIRECT_CALL)

    def _accuracy(self) -> list[Case]:
        workloads: dict[str, Workload] = {}
        for dtype, dtype_name in DTYPE_NAMES.items():
            # A loss scale, as in any float16 training; without it the gradient underflows.
            common: dict[str, Any] = {"dtype": dtype, "upstream": (1024.0,)}
            of_dtype: dict[str, Workload] = {
                "ce": self._ce(256, 50257, **common),
                "ce-smoothing": self._ce(256, 32000, smoothing=0.1, **common),
                "ce-probabilities": self._ce(4096, 1000, probabilities=True, **common),
                "ce-pixels": self._ce(4, 19, 128, 256, **common),
                "nll": Nll(self._shape(32768, 128), **common),
                **{name: loss(self._shape(2**20), **common) for name, loss in _POINTWISE.items()},
            }
            workloads |= {f"{name}-{dtype_name}": each for name, each in of_dtype.items()}
        # What our own GEMM gives unasked, asked for so that every device measures the same thing.
        wide: dict[str, Any] = {"deviation": 8.0, "logits_dtype": _FP32}
        workloads |= {
            "linear-bf16": self._linear_ce(8192, 768, 50304),
            "linear-wide-bf16": self._linear_ce(8192, 768, 50304, **wide),
            "log-probs-bf16": self._linear_log_probs(8192, 768, 50304, entropy=False),
            "log-probs-wide-bf16": self._linear_log_probs(8192, 768, 50304, entropy=False, **wide),
        }
        return _group("accuracy", "accuracy-", workloads, clock=None, libraries=_STOCK_AND_OURS)
