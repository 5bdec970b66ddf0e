"""The memory of long attention, and what offloading saves, as XLA's CUDA compiler plans them for an H100."""

import contextlib
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_xla
import torch_xla.distributed.spmd as xs
from torch_xla.experimental.offloading import offload_optimizer_state, offloading_partition
from torch_xla.experimental.scan_layers import scan_layers

MIB = 2**20


def attention_bytes(length: int, has_mask: bool = False, **options: Any) -> int:
    def gradients(
        query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        result = functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True, **options)
        return torch.autograd.grad(result, (query, key, value), result)

    with torch.device("meta"):
        arrays = [
            torch.empty(1, n, length, 128, dtype=torch.bfloat16, requires_grad=True) for n in (16, 4, 4)
        ]
        masks = [torch.empty(length, length, dtype=torch.bool)] * has_mask
    return torch_xla.plan(gradients, *arrays, *masks).temporary_bytes


def attention() -> None:
    nothing = contextlib.nullcontext
    forms: dict[str, tuple[Callable[[], Any], dict[str, Any]]] = {
        "Causal": (nothing, {"is_causal": True}),
        "Causal, with dropout": (nothing, {"is_causal": True, "dropout_p": 0.1}),
        "A boolean mask": (nothing, {"has_mask": True}),
        "Causal, on cuDNN": (
            lambda: mock.patch.dict(os.environ, LAZULI_CUDNN_ATTENTION="1"),
            {"is_causal": True},
        ),
        "Causal, with `SDPBackend.MATH`": (lambda: sdpa_kernel(SDPBackend.MATH), {"is_causal": True}),
    }
    print("| MiB of temporaries | 8,192 | 16,384 | Ratio |\n| --- | --- | --- | --- |")
    for name, (setting, options) in forms.items():
        with setting():
            short, long = (attention_bytes(length, **options) for length in (8192, 16384))
        print(f"| {name} | {short / MIB:,.0f} | {long / MIB:,.0f} | {long / short:.2f} |", flush=True)


def training_plan(forward: Callable[[Any, Tensor], Tensor], offloads_state: bool) -> xs.StepPlan:
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(4096, 4096), nn.GELU()) for _ in range(32)))
    optimizer = torch.optim.AdamW(xs.to_placeholders(model).parameters())
    if offloads_state:
        offload_optimizer_state(optimizer)

    def step(batch: Tensor) -> None:
        forward(model, batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return torch_xla.plan(step, torch.empty(16384, 4096, device="meta"))


def offloading() -> None:
    def with_hooks(model: nn.Module, batch: Tensor) -> Any:
        with save_on_cpu():
            return model(batch)

    ways: dict[str, tuple[Callable[[Any, Tensor], Tensor], bool]] = {
        "Nothing": (nn.Module.__call__, False),
        "The optimizer's state": (nn.Module.__call__, True),
        "Activations, by `save_on_cpu`": (with_hooks, False),
        "Both": (with_hooks, True),
        "Nothing, in `scan_layers`": (scan_layers, False),
        "Its carries": (lambda model, batch: scan_layers(model, batch, offloading_partition), False),
    }
    print("\n| Offloaded | GiB on the device | GiB on the host |\n| --- | --- | --- |")
    for name, way in ways.items():
        plan = training_plan(*way)
        print(f"| {name} | {plan.bytes_per_device / 2**30:.1f} | {plan.host_bytes / 2**30:.1f} |", flush=True)


if __name__ == "__main__":
    attention()
    offloading()
