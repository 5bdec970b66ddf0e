"""Times ordinary PyTorch code that would make a compiler's user wait, against the same code on the CPU."""

import random
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import transformers
from workloads import gpt

import torch_xla
import torch_xla.debug.metrics as met


def timed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start, result


def compiles() -> int:
    return met.counter_value("UncachedCompile") or 0


def generator(way: str) -> Callable[[str | None], Any]:
    """Greedy decoding with a kind of cache. `way` is eager, xla, or a backend of torch.compile."""
    device = "xla" if way in ("xla", "openxla") else "cpu"
    model: Any = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model.to(device)
    if way in ("inductor", "openxla"):
        model.forward = torch.compile(model.forward, backend=way)
    prompt = torch.tensor([[464, 3290, 318, 257]], device=device)
    options = {"max_new_tokens": 64, "min_new_tokens": 64, "do_sample": False, "pad_token_id": 0}
    return lambda cache: model.generate(prompt, cache_implementation=cache, **options).tolist()


def generation() -> None:
    on_cpu, on_xla = generator("eager"), generator("xla")
    on_cpu(None)  # Or the CPU's first call would pay for reading the weights.
    for call in range(1, 6):
        before = compiles()
        (eager, expected), (xla, tokens) = timed(on_cpu, None), timed(on_xla, None)
        print(
            f"generate, default cache, call {call}: {xla:.2f} s, {xla / eager:.2f}x eager, "
            f"{compiles() - before} compiles, {'the same' if tokens == expected else 'OTHER'} tokens"
        )

    ways = {
        "eager": on_cpu,
        "inductor": generator("inductor"),
        "xla": on_xla,
        "openxla": generator("openxla"),
    }
    times: dict[str, list[float]] = {way: [] for way in ways}
    compiled = dict.fromkeys(ways, 0)
    for way in [*ways] * 5:
        before = compiles()
        seconds, tokens = timed(ways[way], "static")
        if tokens != expected:
            raise AssertionError(f"{way} generates other tokens")
        times[way].append(seconds)
        compiled[way] += compiles() - before
    for way, seconds_each in times.items():
        print(
            f"generate, static cache, {way}: {min(seconds_each):.2f} s, "
            f"{min(seconds_each) / min(times['eager']):.2f}x eager, {compiled[way]} XLA compiles"
        )


def trainer(device: str, is_marked: bool, accumulation: int = 1) -> Callable[[Iterable[int]], None]:
    model, (tokens, labels) = gpt()
    model.add_module("1", torch.nn.Identity())  # Its table of positions has one length.
    optimizer = torch.optim.AdamW(
        model.to(device).parameters(), lr=1e-4, fused=None if device == "xla" else True
    )

    def train(lengths: Iterable[int]) -> None:
        for step, length in enumerate(lengths, 1):
            loss = model(tokens[:, :length].to(device), labels[:, :length].to(device))
            loss.backward()
            if step % accumulation == 0:
                optimizer.step()
                optimizer.zero_grad()
            if is_marked:
                torch_xla.sync()
        loss.item()

    return train


def random_lengths() -> None:
    lengths, before = random.Random(0).choices(range(16, 129), k=100), compiles()
    trainers = trainer("cpu", is_marked=False), trainer("xla", is_marked=True)
    turns = [[timed(train, lengths[i : i + 10])[0] for train in trainers] for i in range(0, 100, 10)]
    eager, xla = map(sum, zip(*turns, strict=True))
    print(
        f"100 gpt steps of random lengths: {xla:.1f} s, {xla / eager:.2f}x eager, {compiles() - before} compiles"
    )


def without_markers() -> None:
    for accumulation in (1, 4):
        # A thread remembers its markers, so each loop has its own.
        with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
            loops = [
                (first, trainer("xla", True, accumulation)),
                (second, trainer("xla", False, accumulation)),
            ]
            turns = [
                [thread.submit(timed, train, [64] * 16).result()[0] for thread, train in loops]
                for _ in range(6)
            ]
        marked, unmarked = map(min, zip(*turns, strict=True))
        print(
            f"gpt steps without a marker, accumulating {accumulation}: {unmarked / marked:.2f}x those with one"
        )


if __name__ == "__main__":
    generation()
    random_lengths()
    without_markers()
