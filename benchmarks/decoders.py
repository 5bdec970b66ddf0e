"""Pretrained language models with each kind of weights, and greedy decoding with a static cache."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from torch import Tensor, nn

from torch_xla.experimental.xla_quantized_matmul import XlaQuantizedLinear

MODELS = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
WEIGHTS = ["float32", "bfloat16", "int8", "int4"]
INT4_GROUP = 64


class Decoded(NamedTuple):
    """The seconds leave out the prompt."""

    tokens: list[list[int]]
    seconds_per_token: float


Decoder = Callable[[Tensor, int], Decoded]


def pretrained(name: str, dtype: torch.dtype) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=dtype).requires_grad_(False)


def _replace(model: nn.Module, kind: type, replacement: Callable[[Any], nn.Module]) -> None:
    for name, layer in list(model.named_modules()):
        if isinstance(layer, kind):
            model.set_submodule(name, replacement(layer))


def _as_linear(convolution: Any) -> nn.Module:
    layer = nn.Linear(convolution.nx, convolution.nf, device="meta")
    layer.weight = nn.Parameter(convolution.weight.T.contiguous(), requires_grad=False)
    layer.bias = convolution.bias
    return layer


def quantizable(name: str, dtype: torch.dtype) -> Any:
    """torchao takes only `nn.Linear`, and packs int4 only for a multiple of 16 outputs."""
    model = pretrained(name, dtype)
    _replace(model, transformers.Conv1D, _as_linear)
    words = model.config.vocab_size
    table = (
        model.resize_token_embeddings(pad_to_multiple_of=64, mean_resizing=False).requires_grad_(False).weight
    )
    table[words:] = table[:words].mean(0)
    model.lm_head.weight = nn.Parameter(table.clone(), requires_grad=False)
    return model


def with_torchao(model: Any, weights: str) -> Any:
    """Its int4 is the packed one, which is its fastest on a CPU."""
    from torchao import quantization
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    int4 = PrototypeInt4WeightOnlyConfig(INT4_GROUP)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig() if weights == "int8" else int4)
    return model


class _QuantizedLinear(nn.Module):
    """torch_xla's layer with a bias. Weights are rounded to the nearest, by channel or for int4 by block."""

    def __init__(self, linear: nn.Linear, weights: str) -> None:
        super().__init__()
        is_int4, outputs = weights == "int4", linear.out_features
        exact = linear.weight.T.reshape(-1, INT4_GROUP, outputs) if is_int4 else linear.weight
        scales = exact.abs().amax(1).clamp(min=1e-8) / (7 if is_int4 else 127)
        integers = (exact.float() / scales[:, None]).round().clamp(-127, 127).to(torch.int8).contiguous()
        self.product = XlaQuantizedLinear(
            linear.in_features, outputs, True, INT4_GROUP if is_int4 else -1, is_int4
        )
        self.product.load_quantized_weight(integers, scales.contiguous())
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.product(x)
        return result if self.bias is None else result + self.bias


def with_xla_layers(model: Any, weights: str) -> Any:
    _replace(model, nn.Linear, lambda linear: _QuantizedLinear(linear, weights))
    return model


def timed(ends: list[float], tokens: list[list[int]]) -> Decoded:
    # The prompt gives the first token, and may leave work to the second.
    return Decoded(tokens, (ends[-1] - ends[1]) / (len(ends) - 2))


def looping(model: Any, backend: str | None) -> Decoder:
    """A plain loop, which reads each token before it starts the next. The prompt is not compiled."""

    def step(tokens: Tensor, cache: Any) -> Tensor:
        logits: Tensor = model(tokens, cache=cache, logits_to_keep=1).logits
        return logits.argmax(-1)

    later_step = torch.compile(step, backend=backend, dynamic=False) if backend else step

    @torch.no_grad()
    def decode(prompt: Tensor, count: int) -> Decoded:
        cache = transformers.StaticCache(model.config, max_cache_len=prompt.size(1) + count)
        tokens, columns, ends = prompt.to(model.device), [], []
        for position in range(count):
            tokens = (later_step if position else step)(tokens, cache)
            columns.append(tokens.cpu())
            ends.append(time.perf_counter())
        return timed(ends, torch.cat(columns, 1).tolist())

    return decode


def generating(model: Any, backend: str | None) -> Decoder:
    """The same through `generate`."""
    plain = model.forward
    compiled = torch.compile(plain, backend=backend, dynamic=False) if backend else plain

    def forward(input_ids: Tensor, **options: Any) -> Any:
        return (compiled if input_ids.size(1) == 1 else plain)(input_ids, **options)

    def decode(prompt: Tensor, count: int) -> Decoded:
        ends: list[float] = []

        def note_time(_: Tensor, scores: Tensor) -> Tensor:
            ends.append(time.perf_counter())
            return scores

        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        prompt = prompt.to(model.device)
        with mock.patch.object(model, "forward", functools.wraps(plain)(forward)):
            tokens = model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                cache_implementation="static",
                logits_processor=[note_time],
                **options,
            )
        return timed(ends, tokens.cpu()[:, -count:].tolist())

    return decode
