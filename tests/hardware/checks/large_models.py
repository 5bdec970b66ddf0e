"""What only an accelerator has: its vendor's attention, memory on the host, and float8 and grouped matmuls."""

import os
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

import torch_xla
from hardware.checks import operators
from hardware.checks.comparing import assert_accurate, need
from hardware.results import Result, Skip
from torch_xla.experimental import offloading
from torch_xla.experimental.scan_layers import scan_layers


def vendors_attention() -> Result:
    setting = {"CUDA": "LAZULI_CUDNN_ATTENTION", "TPU": "LAZULI_PALLAS_ATTENTION"}
    if (device := torch_xla.runtime.device_type()) not in setting:
        raise Skip("needs a GPU or a TPU")
    if device == "TPU":
        need("jax")
    with mock.patch.dict(os.environ, {setting[device]: "1"}):
        return operators.compare("long_attention")


def offloaded_training() -> Result:
    def weights_after_steps(offloads: bool) -> list[torch.Tensor]:
        torch.manual_seed(0)
        layers = [nn.Sequential(nn.Linear(256, 256), nn.Tanh()).to("xla") for _ in range(8)]
        parameters = [each for layer in layers for each in layer.parameters()]
        optimizer = torch.optim.SGD(parameters, lr=0.1, momentum=0.9)
        if offloads:
            offloading.offload_optimizer_state(optimizer)
        for batch in torch.randn(3, 512, 256):
            x = scan_layers(
                layers[:4], batch.to("xla"), offloading.offloading_partition if offloads else None
            )
            with torch.autograd.graph.save_on_cpu() if offloads else torch.enable_grad():
                loss = nn.Sequential(*layers[4:])(x).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync()
        state = [optimizer.state[each]["momentum_buffer"] for each in parameters]
        if offloads and not all(map(offloading.is_on_host, state)):
            raise Skip("needs a device with memory on the host")
        return [each.detach().cpu() for each in (*parameters, *state)]

    torch.testing.assert_close(weights_after_steps(True), weights_after_steps(False))
    return Result()


def scaled_and_grouped_matmuls() -> Result:
    torch.manual_seed(0)
    rows, matrices = (torch.randn(shape).to(torch.float8_e4m3fn) for shape in [(256, 512), (4, 128, 512)])
    scales, ends = (torch.rand(256, 1), torch.rand(1, 128)), [40, 40, 200, 256]
    exact = rows.double() @ matrices.double().mT
    by_group = torch.cat(
        [exact[i, start:end] for i, (start, end) in enumerate(zip([0, *ends], ends, strict=False))]
    )
    x, y, offsets = rows.to("xla"), matrices.to("xla").mT, torch.tensor(ends, dtype=torch.int32).to("xla")
    scaled = torch._scaled_mm(x, y[0], scales[0].to("xla"), scales[1].to("xla"), out_dtype=torch.bfloat16)
    grouped = functional.grouped_mm(x.bfloat16(), y.bfloat16(), offs=offsets)
    for name, found, wanted in (
        ("scaled", scaled, exact[0] * scales[0] * scales[1]),
        ("grouped", grouped, by_group),
    ):
        assert_accurate(
            f"the {name} matmul", (found, wanted.bfloat16(), wanted), operators.FLOORS[torch.bfloat16]
        )
    return Result()
