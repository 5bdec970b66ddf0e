import re
import subprocess
import sys

import plan_large_job
import pytest
import torch
from on_devices import grid, on_devices, spec_for, spec_of
from support import environment, executions, samples
from torch import nn

import torch_xla
import torch_xla.distributed.spmd as xs
from torch_xla import _XLAC
from torch_xla.core.xla_builder import create_placeholder_tensor
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel as Fsdp

WIDTH = 1 << 16
WEIGHT_BYTES = WIDTH * WIDTH * 4


@on_devices()
def test_a_placeholder_is_sharded_and_computed_with_but_never_read():
    tensor = create_placeholder_tensor((1 << 20, 1 << 20), torch.bfloat16)
    xs.mark_sharding(tensor, grid(), ("x", "y"))
    total = tensor.sum()
    torch_xla.sync(wait=True)
    assert _XLAC._is_placeholder(tensor) and not _XLAC._is_placeholder(total)
    assert (tensor.dtype, spec_of(tensor)) == (torch.bfloat16, spec_for("x", "y"))
    assert (executions(), samples("TransferToDeviceTime")) == (0, 0)
    with pytest.raises(RuntimeError, match="placeholder"):
        total.item()


def weightless():
    with torch.device("meta"):
        return xs.to_placeholders(nn.Linear(WIDTH, WIDTH, bias=False))


def plan_training(model, mesh):
    optimizer = torch.optim.Adam(model.parameters())
    batch = create_placeholder_tensor((8, WIDTH), torch.float32)
    xs.mark_sharding(batch, mesh, (0, None))

    def step():
        model(batch).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return xs.plan_step(step, model, optimizer)


@on_devices()
def test_a_plan_counts_a_devices_share_of_the_weights_and_the_optimizers_state():
    mesh = xs.get_1d_mesh("fsdp")
    replicated, split = plan_training(weightless(), mesh), plan_training(Fsdp(weightless(), mesh=mesh), mesh)
    torch_xla.sync(wait=True)
    assert executions() == 0
    assert replicated.aliased_bytes == 3 * WEIGHT_BYTES and split.aliased_bytes == 3 * WEIGHT_BYTES // 8
    assert split.argument_bytes == pytest.approx(3 * WEIGHT_BYTES / 8, rel=1e-3)
    assert split.argument_bytes < split.bytes_per_device < replicated.bytes_per_device
    assert replicated.collectives == {"all-reduce": (1, WEIGHT_BYTES)}
    assert "1 x all-reduce" in str(replicated) and split.collectives


@on_devices()
def test_placeholders_keep_weights_tied():
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8), nn.BatchNorm1d(8))
    model[1].weight = model[0].weight
    xs.to_placeholders(model)
    assert model[1].weight is model[0].weight
    assert all(_XLAC._is_placeholder(tensor) for tensor in model.state_dict().values())


@on_devices()
def test_planning_leaves_real_weights_alone():
    model = nn.Linear(2, 2).to("xla")
    with pytest.raises(ValueError, match="weight is not a placeholder"):
        xs.plan_step(lambda: None, model)
    assert model.weight.isfinite().all()


@on_devices()
def test_a_step_that_would_run_something_is_refused():
    with pytest.raises(RuntimeError, match="plan_step"):
        xs.plan_step(lambda: (torch.ones(2, device="xla") * 2).tolist(), weightless())
    assert (torch.ones(2, device="xla") * 2).tolist() == [2, 2]


@pytest.mark.slow
def test_the_example_plans_for_64_devices_without_the_memory():
    command = [sys.executable, plan_large_job.__file__, "--layers", "2"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    arguments, used = (
        float(re.search(rf"{label} +([\d,.]+) MiB", done.stdout)[1].replace(",", "")) * 2**20
        for label in ("arguments", "took")
    )
    parameters = 2 * 50304 * 4096 + 2 * (4 * 4096**2 + 3 * 4096 * 11008)
    assert arguments == pytest.approx(parameters * 12 / 64, rel=0.01)
    assert used < parameters * 4 / 2
    assert "all-gather" in done.stdout
