"""Unchanged code under torch.compile, with the override off and on."""

from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._fusion.compiled import policy
from .base import Contender, Expected, Function, Step, compile_anew
from .cross_entropy import CrossEntropy
from .linear import LinearCrossEntropy
from .model import HEAD_SIZE, TiedModel
from .tensors import class_indices, seeded

COMPILE_ALONE = "compile"


def _off_and_on(function: Function, is_shrunk: bool) -> list[Contender]:
    def load() -> Function:
        compiled = compile_anew(function)
        # A shrunk case is a rehearsal, so it must take the route of the full size.
        any_size = mock.patch.multiple(policy, FEWEST_LOGITS=1, FEWEST_HEAD_LOGITS=1)
        return any_size(compiled) if is_shrunk else compiled

    return [Contender(COMPILE_ALONE, load), Contender("flashloss", load, "torch.compile")]


def _loss(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), target)


def _head_loss(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return _loss(F.linear(hidden, weight), target)


def _head_loss_and_logits(hidden: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    logits = F.linear(hidden, weight)
    return _loss(logits, target), logits


@dataclass(frozen=True)
class CompiledLoss(CrossEntropy):
    is_shrunk: bool = False

    title = "CE of .float() of"

    def contenders(self) -> list[Contender]:
        return _off_and_on(_loss, self.is_shrunk)


@dataclass(frozen=True)
class CompiledHead(LinearCrossEntropy):
    returns_logits: bool = False
    is_shrunk: bool = False

    def describe(self) -> str:
        return super().describe() + ", logits returned" * self.returns_logits

    def contenders(self) -> list[Contender]:
        function = _head_loss_and_logits if self.returns_logits else _head_loss
        return _off_and_on(function, self.is_shrunk)

    def step(self, function: Function, device: torch.device) -> Step:
        if not self.returns_logits:
            return super().step(function, device)
        hidden, weight, target = self._inputs(device)
        leaves = hidden.requires_grad_(), weight.requires_grad_()

        def forward_and_backward() -> tuple[Tensor, ...]:
            loss, _logits = function(hidden, weight, target)  # held, as a training loop holds them
            return loss, *torch.autograd.grad(loss, leaves)

        return forward_and_backward


class _Block(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.heads = max(hidden // HEAD_SIZE, 1)
        self.project = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, 3 * hidden))
        self.mix = nn.Linear(hidden, hidden)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(hidden),
            nn.Linear(hidden, 4 * hidden),
            nn.GELU(),
            nn.Linear(4 * hidden, hidden),
        )

    def forward(self, states: Tensor) -> Tensor:
        parts = self.project(states).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        query, key, value = parts.unbind()
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        states = states + self.mix(attended.transpose(1, 2).flatten(2))
        return states + self.feed_forward(states)


class _Gpt(nn.Module):
    def __init__(self, sequence: int, layers: int, hidden: int, vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(vocabulary, hidden) * 0.02)
        self.positions = nn.Parameter(torch.randn(sequence, hidden) * 0.02)
        self.blocks = nn.Sequential(*(_Block(hidden) for _ in range(layers)))
        self.norm = nn.LayerNorm(hidden)

    def forward(self, tokens: Tensor) -> Tensor:
        """The hidden states that the tied head takes."""
        return self.norm(self.blocks(F.embedding(tokens, self.embedding) + self.positions))


def _gpt_loss_and_logits(model: _Gpt, tokens: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    logits = F.linear(model(tokens), model.embedding)
    return F.cross_entropy(logits.view(-1, logits.size(-1)), target.view(-1)), logits


def _gpt_loss(model: _Gpt, tokens: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    return _gpt_loss_and_logits(model, tokens, target)[:1]


@dataclass(frozen=True)
class CompiledGptStep(TiedModel):
    """Forward and backward under autocast, and AdamW, on a GPT-2 with random weights."""

    returns_logits: bool = False
    is_shrunk: bool = False

    def describe(self) -> str:
        return f"GPT-2 step, {super().describe()}" + ", logits returned" * self.returns_logits

    def contenders(self) -> list[Contender]:
        function = _gpt_loss_and_logits if self.returns_logits else _gpt_loss
        return _off_and_on(function, self.is_shrunk)

    def step(self, function: Function, device: torch.device) -> Step:
        model, tokens, target = self._inputs(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

        def train() -> tuple[Any, ...]:
            with torch.autocast(device.type, self.dtype):
                loss, *_logits = function(model, tokens, target)
            loss.backward()
            outputs = loss.detach(), model.embedding.grad
            optimizer.step()
            optimizer.zero_grad()
            return outputs

        return train

    def expected(self, device: torch.device) -> list[Expected]:
        """The head in float64, on the hidden states of the model as it is."""
        model, tokens, target = self._inputs(device)
        with torch.no_grad():
            hidden = model(tokens).flatten(0, 1)
        weight = model.embedding.detach()
        loss, _, gradient = self.exact_head(hidden, weight, tokens, target.flatten())
        return [loss, gradient]

    def _inputs(self, device: torch.device) -> tuple[_Gpt, Tensor, Tensor]:
        torch.manual_seed(0)
        with device:
            model = _Gpt(self.sequence, self.layers, self.hidden, self.vocabulary)
        shape = (2, self.batch, self.sequence)
        tokens, target = class_indices(shape, self.vocabulary, seeded(device))
        return model, tokens.clone(), target.clone()
