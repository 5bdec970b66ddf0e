"""Counts what changing shapes and one-off graphs compile on the strict stand-in for an accelerator.

Run it with `tests` on the path. Each measurement has a process of its own, so that it starts cold.
"""

import copy
import itertools
import multiprocessing
import os
import random
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import stand_in
import torch
import transformers
from torch import nn

import torch_xla
import torch_xla.debug.metrics as met

EVERY_GRAPH_COMPILES = {"LAZULI_COMPILE": "always", "LAZULI_BUCKETS": "never"}


def total(metric: str) -> float:
    return float((met.metric_data(metric) or (0, 0))[1])


def compiles() -> int:
    return met.counter_value("UncachedCompile") or 0


def generation() -> str:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    moved, lines = copy.deepcopy(model).to("xla"), []
    options = {"max_new_tokens": 64, "min_new_tokens": 64, "do_sample": False, "pad_token_id": 0}
    for length in (4, 11, 40):
        prompt = torch.randint(1, 5000, (1, length))
        met.clear_all()
        is_same = (
            moved.generate(prompt.to("xla"), **options).tolist() == model.generate(prompt, **options).tolist()
        )
        lines.append(
            f"generate from {length} tokens: {compiles()} compiles, {'the same' if is_same else 'OTHER'} tokens, "
            f"{total('PaddingTime') / 64e6:.1f} ms of padding for each token"
        )
    return "\n".join(lines)


def training() -> str:
    sizes = {
        "vocab_size": 1024,
        "n_embd": 128,
        "n_layer": 2,
        "n_head": 4,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)  # type: ignore[arg-type]
    models: dict[str, Any] = {"cpu": transformers.GPT2LMHeadModel(config)}
    models["xla"] = copy.deepcopy(models["cpu"]).to("xla")
    # At the default rate, training on random tokens is chaotic, and blows any rounding up.
    optimizers = {device: torch.optim.AdamW(model.parameters(), lr=1e-4) for device, model in models.items()}
    choices, gap = random.Random(0), 0.0
    for longest in choices.choices(range(16, 513), k=200):
        mask = (torch.arange(longest) < torch.tensor([[longest], [choices.randint(8, longest - 1)]])).long()
        ids, losses = torch.randint(1024, mask.shape), []
        batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
        for device, model in models.items():
            loss = model(**{name: each.to(device) for name, each in batch.items()}).loss
            loss.backward()
            optimizers[device].step()
            optimizers[device].zero_grad()
            losses.append(loss.item())
        gap = max(gap, abs(losses[0] - losses[1]))
    return (
        f"200 steps of lengths from 16 to 512: {compiles()} compiles, losses within {gap:.0e}, "
        f"{total('PaddedFlops') / total('UnpaddedFlops'):.2f}x the FLOPs"
    )


def first_run() -> tuple[int, float]:
    """Initializes a model on the device, looks at each parameter, and computes a few metrics."""
    widths = [32, 64, 96, 128, 200, 256, 300, 10]
    with torch.device("xla"):
        model = nn.Sequential(
            *(nn.Sequential(nn.Linear(a, b), nn.LayerNorm(b)) for a, b in itertools.pairwise(widths))
        )
    torch_xla.sync()
    for parameter in model.parameters():
        if parameter.dim() == 2:
            nn.init.normal_(parameter, std=0.02)
        repr((parameter.mean().item(), parameter.std().item(), parameter[:2]))
    for rows in (7, 19, 50):
        logits, labels = torch.randn(rows, 10, device="xla"), torch.randint(10, (rows,), device="xla")
        (logits.argmax(1) == labels).float().mean().item()
        (logits.topk(3).indices == labels[:, None]).any(1).sum().item()
        nn.functional.cross_entropy(logits, labels).item()
    return compiles(), total("CompileTime") / 1e9


def set_up(settings: dict[str, str]) -> None:
    os.environ.update(settings)
    torch.manual_seed(0)
    warnings.simplefilter("ignore")


def in_new_process(function: Callable[[], Any], settings: dict[str, str]) -> Any:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, set_up, (stand_in.settings() | settings,)) as pool:
        return pool.submit(function).result()


if __name__ == "__main__":
    for measure in generation, training:
        print(in_new_process(measure, {}), flush=True)
    turns = [
        [in_new_process(first_run, settings) for settings in ({}, EVERY_GRAPH_COMPILES)] for _ in range(3)
    ]
    (few, seconds), (many, all_seconds) = map(min, zip(*turns, strict=True))
    print(
        f"a first run: {few} compiles in {seconds / all_seconds:.2f}x the time of all {many} ({all_seconds:.1f} s)"
    )
