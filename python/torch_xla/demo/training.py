"""Trains a small character-level GPT on the xla device, and prints some text that it writes."""

import argparse
import copy
import io
import statistics
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import trange

import torch_xla
import torch_xla.debug.metrics as met
from torch_xla.demo.text_file import UnusableText, read_text

CONTEXT, BATCH, WIDTH, HEADS, LAYERS = 48, 16, 128, 4, 2
LEARNING_RATE = 4e-3
SHORTEST_TEXT = 4 * CONTEXT


class Gpt(nn.Module):
    def __init__(self, alphabet_size: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(alphabet_size, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0, "gelu", batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, alphabet_size))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.characters(tokens) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, tokens.device)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        logits: Tensor = self.head(x)
        return logits


class Trainer:
    """Plain PyTorch, but for `torch_xla.sync()` at the end of a step."""

    def __init__(self, model: Gpt, tokens: Tensor, device: torch.device, steps: int) -> None:
        self.model, self.device = model.to(device), device
        self.windows = tokens.unfold(0, CONTEXT + 1, 1)
        # Each device has its fastest optimizer: on the CPU that is the fused one, and on xla the default.
        self.optimizer = torch.optim.AdamW(
            model.parameters(), LEARNING_RATE, fused=device.type == "cpu" or None
        )
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, steps)

    def step(self) -> Tensor:
        batch = self.windows[torch.randint(len(self.windows), (BATCH,))].to(self.device)
        self.optimizer.zero_grad()
        loss = functional.cross_entropy(self.model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.schedule.step()
        if self.device.type == "xla":
            torch_xla.sync()
        return loss.detach()

    def seconds_per_step(self, steps: int = 10) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            loss = self.step()
        loss.item()
        return (time.perf_counter() - start) / steps


def train(trainer: Trainer, steps: int) -> None:
    recent: list[Tensor] = []
    progress = trange(1, steps + 1, desc="training", unit="step", mininterval=0.5)
    for step in progress:
        recent.append(trainer.step())
        if step == 1 or step % max(1, steps // 8) == 0:
            progress.write(f"step {step:4}   loss {statistics.mean(loss.item() for loss in recent):.3f}")
            recent.clear()


@torch.no_grad()
def continue_text(model: Gpt, prompt: list[int], length: int, device: torch.device) -> list[int]:
    """The window always has one size, so that one program serves every character."""
    tokens = list(prompt)
    for _ in range(length):
        logits = model(torch.tensor([tokens[-CONTEXT:]], device=device)).cpu()
        tokens.append(int(torch.multinomial((logits[0, -1] / 0.7).softmax(-1), 1)))
    return tokens


def load_text(path: Path | None) -> str:
    text = "\n".join(topics.values()) if path is None else read_text(path)
    if len(text) < SHORTEST_TEXT:
        raise UnusableText(
            f"{path} is too short: it has {len(text)} characters, and {SHORTEST_TEXT} are needed."
        )
    return text


def main() -> None:
    parser = argparse.ArgumentParser("python -m torch_xla.demo", description=__doc__)
    parser.add_argument(
        "file",
        metavar="TEXT",
        type=Path,
        nargs="?",
        help="a text file; by default, Python's language reference",
    )
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        text = load_text(options.file)
    except UnusableText as problem:
        sys.exit(str(problem))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")

    alphabet = sorted(set(text))
    token_of = {character: token for token, character in enumerate(alphabet)}
    tokens = torch.tensor([token_of[character] for character in text])
    torch.manual_seed(0)
    model, device = Gpt(len(alphabet)), torch_xla.device()
    eager = Trainer(copy.deepcopy(model), tokens, torch.device("cpu"), options.steps)
    trainer = Trainer(model, tokens, device, options.steps)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    print(f"Training a GPT of {parameters:,} parameters on {len(text):,} characters, on {device}", flush=True)
    train(trainer, options.steps)

    sample = continue_text(model, tokens[:CONTEXT].tolist(), 400, device)[CONTEXT:]
    print(f"\nIt writes:\n\n{''.join(alphabet[token] for token in sample)}\n")

    rounds = [(trainer.seconds_per_step(), eager.seconds_per_step()) for _ in range(3)]
    xla_seconds, eager_seconds = map(min, zip(*rounds, strict=True))
    print(f"Compiles: {met.counter_value('UncachedCompile')}")
    print(f"Operators that fell back to the CPU: {', '.join(met.executed_fallback_ops()) or 'none'}")
    print(f"Step time: {xla_seconds * 1e3:.1f} ms on {device}, {eager_seconds * 1e3:.1f} ms in eager PyTorch")
