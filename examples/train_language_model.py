"""Train a small word-level transformer on the sources of Python's standard library.

This is an ordinary PyTorch script: bfloat16 autocast, AdamW and F.cross_entropy.
On a CPU, try: --steps 20 --batch 4 --sequence 32 --width 64 --layers 1
"""

import argparse
import json
import re
import statistics
import sysconfig
import time
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEAD_SIZE = 64
WORD = re.compile(r" ?\w+|[^\w\s]|\n")  # as in GPT-2, a word keeps the space before it


def read_words(limit: int) -> list[str]:
    """Words, signs and line ends of the standard library, up to about `limit` of them."""
    root = Path(sysconfig.get_path("stdlib"))
    words: list[str] = []
    for path in sorted([*root.glob("*.py"), *root.glob("*/*.py")]):
        if path.parent.name not in ("site-packages", "test") and len(words) < limit:
            words += WORD.findall(path.read_text(encoding="utf-8", errors="replace"))
    return words


def encode(words: list[str], vocabulary: int) -> Tensor:
    """The commonest words get an id each, and the others share id 0."""
    commonest = Counter(words).most_common(vocabulary - 1)
    ids = {word: rank for rank, (word, _) in enumerate(commonest, start=1)}
    return torch.tensor([ids.get(word, 0) for word in words])


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.attention_in(x).unflatten(2, (-1, HEAD_SIZE)).transpose(1, 2)
        query, key, value = heads.chunk(3, dim=1)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self, vocabulary: int, sequence: int, width: int, layers: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.zeros(sequence, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)), nn.LayerNorm(width))
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.words(tokens) + self.positions))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--sequence", type=int, default=512)
    parser.add_argument("--width", type=int, default=256, help=f"a multiple of {HEAD_SIZE}")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--vocabulary", type=int, default=50304)
    parser.add_argument("--words", type=int, default=3_000_000, help="how much text to read")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, help="save the losses, step time and memory here")
    options = parser.parse_args()
    if options.width % HEAD_SIZE:
        parser.error(f"--width must be a multiple of {HEAD_SIZE}")
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    return options


def main() -> None:
    options = parse_options()
    device = torch.device(options.device)
    text = encode(read_words(options.words), options.vocabulary)
    print(f"{len(text)} words of text; {int(text.max()) + 1} of {options.vocabulary} ids occur")
    windows = text.to(device).unfold(0, options.sequence + 1, 1)

    torch.manual_seed(options.seed)
    with device:
        model = LanguageModel(options.vocabulary, options.sequence, options.width, options.layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)

    losses, step_seconds = [], []
    for step in range(1, options.steps + 1):
        start = time.perf_counter()
        batch = windows[torch.randint(len(windows), (options.batch,), device=device)]
        with torch.autocast(device.type, torch.bfloat16):
            loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # waits for the whole step
        step_seconds.append(time.perf_counter() - start)
        if step == 1 or step % max(options.steps // 10, 1) == 0:
            print(f"step {step:4d}  loss {losses[-1]:.4f}", flush=True)

    median = statistics.median(step_seconds)
    peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
    print(f"median step {median * 1e3:.2f} ms" + (f", peak {peak / 2**30:.2f} GiB" if peak else ""))
    if options.json:
        report = {"losses": losses, "median_step_seconds": median, "peak_bytes": peak}
        options.json.write_text(json.dumps(report) + "\n")


if __name__ == "__main__":
    main()
