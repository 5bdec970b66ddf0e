"""Times greedy decoding with a static cache on the xla device, against PyTorch's own ways and llama.cpp.

Each row has a process to itself, in which the ways take turns, because a shared machine's speed drifts.
"""

import argparse
import itertools
import mmap
import multiprocessing
import timeit
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import decoders
import torch
import transformers
from decoders import Decoder
from torch import Tensor, nn

import torch_xla.debug.metrics as met
from torch_xla.experimental.xla_quantized_matmul import XlaQuantizedLinear

# `layers` is openxla on torch_xla's quantized layers. The other ways have torchao's.
WAYS = ["eager", "inductor", "xla", "openxla", "layers", "llama.cpp"]
OURS = ["xla", "openxla", "layers"]
PROMPT_LENGTH = 32
# How far below the CPU's best logit a token's may be, as a share of the largest logit's size.
ROUNDING = {torch.float32: 2**-13, torch.bfloat16: 2**-5}


class Row(NamedTuple):
    model: str
    weights: str
    batch: int


class Side(NamedTuple):
    """`reference` has the same weights on the CPU."""

    decode: Decoder
    reference: Any


def bandwidth() -> float:
    """The most bytes a second at which PyTorch or the device reads a gibibyte, in huge pages if there are any."""
    memory = mmap.mmap(-1, 2**30, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    matrix = torch.frombuffer(memory, dtype=torch.float32).view(-1, 1024).fill_(1)
    on_device = matrix.to("xla")
    readers: list[Callable[[], object]] = [
        matrix.sum,
        lambda: matrix @ matrix[0],
        lambda: (on_device[:1] @ on_device.T).cpu(),
    ]
    return matrix.nbytes / min(min(timeit.repeat(read, number=1, repeat=10)) for read in readers)


def stored_bytes(tensor: Any) -> int:
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else None
    return int(tensor.nbytes) if names is None else sum(stored_bytes(getattr(tensor, name)) for name in names)


def bytes_per_step(model: Any, batch: int, tokens: int) -> int:
    """The matrices, and the keys and values so far."""
    layers = [
        x for x in model.modules() if isinstance(x, nn.Linear | transformers.Conv1D | XlaQuantizedLinear)
    ]
    weights = sum(stored_bytes(x) for layer in layers for x in [*layer.parameters(), *layer.buffers()])
    config = model.config
    sharing = config.num_attention_heads // getattr(config, "num_key_value_heads", config.num_attention_heads)
    position = 2 * config.num_hidden_layers * config.hidden_size // sharing * model.dtype.itemsize
    return int(weights + batch * (PROMPT_LENGTH + tokens // 2) * position)


def sides_of(row: Row, options: argparse.Namespace) -> Iterator[tuple[str, Side]]:
    is_quantized = row.weights.startswith("int")
    dtype = getattr(torch, options.activations if is_quantized else row.weights)
    drive = decoders.generating if options.generate else decoders.looping

    def build(way: str) -> Any:
        if not is_quantized:
            return decoders.pretrained(row.model, dtype)
        quantize = decoders.with_xla_layers if way == "layers" else decoders.with_torchao
        return quantize(decoders.quantizable(row.model, dtype), row.weights)

    on_cpu = build("eager")
    for way in options.ways:
        if way == "llama.cpp":
            import llama_cpp_decoder

            # Its quantized weights are its own.
            yield (
                way,
                Side(llama_cpp_decoder.decoder(row.model, row.weights), None if is_quantized else on_cpu),
            )
        elif way in ("eager", "inductor"):
            yield way, Side(drive(on_cpu, None if way == "eager" else way), on_cpu)
        elif way != "layers":
            yield way, Side(drive(build(way).to("xla"), None if way == "xla" else way), on_cpu)
        elif is_quantized:
            yield way, Side(drive(build(way).to("xla"), "openxla"), build(way))


def shortfall(reference: Any, prompt: Tensor, tokens: list[list[int]]) -> float:
    """Rounding may decide a near tie, after which texts differ. So each token is judged given those before it."""
    chosen = torch.tensor(tokens)
    logits = reference(torch.cat([prompt, chosen[:, :-1]], 1), logits_to_keep=chosen.size(1)).logits.float()
    lost = logits.amax(-1) - logits.gather(-1, chosen[..., None])[..., 0]
    return float((lost / logits.abs().amax(-1)).max())


def measure(row: Row, options: argparse.Namespace) -> dict[str, tuple[float, int]]:
    """Each way's best seconds for a step, and the bytes that it must read in one."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    prompt = torch.randint(256, 4096, (row.batch, PROMPT_LENGTH), generator=torch.Generator().manual_seed(0))
    sides = dict(sides_of(row, options))
    for way, (decode, reference) in sides.items():
        tokens = decode(prompt, options.tokens).tokens
        if reference is None:
            continue
        # llama.cpp keeps its cache in 16 bits.
        rounding = ROUNDING[torch.bfloat16 if way == "llama.cpp" else reference.dtype]
        if shortfall(reference, prompt, tokens) > rounding:
            raise AssertionError(f"{way} generates other tokens for {row}")
    turns = [
        [side.decode(prompt, options.tokens).seconds_per_token for side in sides.values()]
        for _ in range(options.rounds)
    ]
    if fallbacks := met.executed_fallback_ops():
        raise AssertionError(f"{fallbacks} fell back")
    return {
        way: (min(seconds), bytes_per_step(side.reference, row.batch, options.tokens) if way in OURS else 0)
        for (way, side), seconds in zip(sides.items(), zip(*turns, strict=True), strict=True)
    }


def cells_of(results: dict[str, tuple[float, int]], ways: list[str], peak: float) -> list[str]:
    """The times, and for the better of xla and openxla and then for layers, the speed-up and the share of `peak`."""
    cells = [f"{results[way][0] * 1e3:.2f}" if way in results else "" for way in ways]
    theirs = min((results[way][0] for way in ("eager", "inductor") if way in results), default=None)
    for group in ("xla", "openxla"), ("layers",):
        seconds, size = min((results[way] for way in group if way in results), default=(0, 0))
        cells += [
            f"{theirs / seconds:.2f}x" if theirs and size else "",
            f"{size / seconds / peak:.0%}" if size else "",
        ]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=decoders.MODELS, default=list(decoders.MODELS))
    parser.add_argument("--weights", nargs="+", choices=decoders.WEIGHTS, default=decoders.WEIGHTS)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument(
        "--activations", choices=["bfloat16", "float32"], default="bfloat16", help="with int8 and int4"
    )
    parser.add_argument("--generate", action="store_true", help="through `generate`, and not a plain loop")
    parser.add_argument("--tokens", type=int, default=32, help="after the prompt, at least 3")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    def show(*cells: object) -> None:
        print("|", " | ".join(f"{cell:>9}" for cell in cells), "|", flush=True)

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        peak = pool.submit(bandwidth).result()
        print(f"Milliseconds for a step. Memory is read at up to {peak / 1e9:.1f} GB/s.\n")
        show("model", "weights", "batch", *options.ways, "speed-up", "bandwidth", "layers'", "bandwidth")
        show(*["---"] * (len(options.ways) + 7))
        for row in itertools.starmap(
            Row, itertools.product(options.models, options.weights, options.batches)
        ):
            show(*row, *cells_of(pool.submit(measure, row, options).result(), options.ways, peak))


if __name__ == "__main__":
    main()
