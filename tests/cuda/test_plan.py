import copy
import json
import os
import random
import subprocess
import sys
import textwrap
from pathlib import Path

import absent_gpu
import pytest
import torch
from absent_gpu import cuda_compiler_installed
from on_devices import on_devices
from on_ranks import on_ranks
from support import environment, executions, to_cpu
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.distributed.xla_backend
import torch_xla.runtime as xr
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel
from torch_xla.experimental.scan import scan
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel as Fsdp


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def weightless(width):
    with torch.device("meta"):
        return xs.to_placeholders(nn.Linear(width, width, bias=False))


def training_step(model, optimizer):
    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        xm.optimizer_step(optimizer)
        optimizer.zero_grad()
        return loss

    return step


def test_a_matmul_has_the_figures_worked_out_by_hand():
    n = 8192
    plan = torch_xla.plan(torch.mm, meta(n, n, dtype=torch.bfloat16), meta(n, n, dtype=torch.bfloat16))
    assert (plan.argument_bytes, plan.output_bytes, plan.aliased_bytes) == (
        4 * n * n,
        pytest.approx(2 * n * n),
        0,
    )
    assert (plan.flops, plan.bytes_moved, plan.kernels, plan.collectives) == (2 * n**3, 6 * n * n, 1, {})
    assert plan.estimated_seconds == pytest.approx(2 * n**3 / 989.4e12)
    assert plan.fits and executions() == 0
    assert "1 x NVIDIA H100" in str(plan) and "roofline estimate" in str(plan) and "not run" in str(plan)


def test_an_elementwise_step_is_bound_by_memory():
    plan = torch_xla.plan(lambda x: x.sin().mul(x), meta(1 << 20), target="H200")
    assert (plan.flops, plan.bytes_moved, plan.kernels) == (0, 8 << 20, 1)
    assert plan.estimated_seconds_by_limit == {"arithmetic": 0, "memory": (8 << 20) / 4.8e12, "links": 0}


@pytest.mark.parametrize(("precision", "rate"), [("highest", 66.9e12), ("high", 494.7e12)])
def test_float32_is_estimated_at_the_rate_of_its_precision(precision, rate):
    torch.set_float32_matmul_precision(precision)
    try:
        plan = torch_xla.plan(torch.mm, meta(4096, 4096), meta(4096, 4096))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert plan.estimated_seconds == pytest.approx(2 * 4096**3 / rate)


@pytest.mark.parametrize("options", [{"padding": 1}, {"stride": 2, "padding": 1}], ids=str)
def test_a_convolutions_flops_are_those_that_pytorch_counts(options):
    def step(x, weight):
        y = functional.conv2d(x, weight, **options)
        return torch.autograd.grad(y, (x, weight), y)

    arguments = meta(4, 16, 12, 12).requires_grad_(), meta(32, 16, 3, 3).requires_grad_()
    with FlopCounterMode(display=False) as counter:
        step(*arguments)
    assert torch_xla.plan(step, *arguments).flops == counter.get_total_flops()


def test_a_loop_counts_each_round_and_only_the_slice_that_it_reads():
    rounds, n = 50, 256
    plan = torch_xla.plan(
        lambda x, weights: scan(lambda x, weight: (x @ weight, x.sum()), x, weights)[0],
        meta(n, n),
        meta(rounds, n, n),
    )
    assert plan.flops == rounds * 2 * n**3 and not plan.has_open_loop
    assert 3 <= plan.bytes_moved / (rounds * n * n * 4) < 10


def test_hundreds_of_small_parts_are_not_made_by_one_kernel():
    """Deciding to fuse them all would take XLA the cube of their number."""
    plan = torch_xla.plan(
        lambda parts: torch.cat([part.sin() for part in parts]), [meta(2) for _ in range(150)]
    )
    assert 3 <= plan.kernels <= 5


def test_a_number_that_hundreds_of_kernels_read_compiles():
    plan = torch_xla.plan(
        lambda scale, parts: [part * scale for part in parts], meta(), [meta(2) for _ in range(700)]
    )
    assert 700 / 96 <= plan.kernels <= 700  # A kernel has at most 96 operands and results.


def test_sorts_that_a_gpu_would_give_to_cub_compile():
    plan = torch_xla.plan(lambda x: x.sort(), meta(64, dtype=torch.uint8))
    assert plan.kernels > 0 and plan.bytes_moved >= 64 * (1 + 1 + 8)


def test_a_model_too_large_for_this_host_fits_only_the_larger_gpu():
    model = weightless(80_000)
    step = training_step(model, torch.optim.AdamW(model.parameters()))
    small, large = (torch_xla.plan(step, meta(8, 80_000), target=name) for name in ("h100", "h200"))
    assert small.aliased_bytes == large.aliased_bytes == 3 * 4 * 80_000**2
    assert (small.fits, large.fits) == (False, True)


class Job:
    """With every kind of state that a step changes."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).to("xla")
        self.model.calls = 0
        self.model.register_buffer("average", torch.zeros(4, device="xla"))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.1)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)
        self.generator, self.closures = torch.Generator("xla"), []
        self.resized, self.rebound = (torch.ones(2, device="xla") for _ in range(2))

    def step(self):
        self.optimizer.zero_grad()
        y = self.model(torch.randn(6, 4).to("xla") + torch.rand(4, device="xla", generator=self.generator))
        y.square().mean().backward()
        self.optimizer.step()
        self.schedule.step()
        self.model.calls += 1
        self.model.average = self.model.average + y.detach().mean(0) * random.random()
        self.resized.resize_(len(self.resized) + 1).fill_(2)
        self.rebound.data = self.rebound * 2
        xm.add_step_closure(self.closures.append, ["called"])
        torch_xla.sync()

    def state(self):
        gradients = [each.grad for each in self.model.parameters()]
        kept = self.model.state_dict(), self.optimizer.state_dict()["state"], self.resized, self.rebound
        plain = self.model.calls, self.schedule.state_dict(), list(self.closures), random.getstate()
        return copy.deepcopy(to_cpu([kept, gradients, torch.get_rng_state()])), copy.deepcopy(plain)


@pytest.mark.parametrize("steps_before", [0, 1])
def test_training_goes_on_as_if_there_had_been_no_plan(steps_before):
    def states(between):
        random.seed(0)
        job = Job()
        for _ in range(steps_before):
            job.step()
        between(job)
        before = job.state()
        job.step()
        return before, job.state()

    planned, plain = states(lambda job: torch_xla.plan(job.step)), states(lambda job: None)
    for (tensors, others), (expected_tensors, expected_others) in zip(planned, plain, strict=True):
        torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0)
        assert others == expected_others


def test_pending_work_and_a_pending_backward_pass_survive():
    weight = torch.full((2,), 3.0, device="xla", requires_grad=True)
    loss = weight.square().sum()
    assert torch_xla.plan(lambda: weight.detach().mul_(2)).aliased_bytes == 8
    assert executions() == 0
    loss.backward()
    assert (loss.item(), weight.grad.tolist()) == (18, [6, 6])


def test_a_step_that_reads_a_float_is_refused_and_changes_nothing():
    x = torch.ones(3, device="xla")
    with pytest.raises(RuntimeError, match=r"plan: this line reads a tensor of float32 and shape \[\]"):
        torch_xla.plan(lambda: x.add_(1).sum().item())
    with pytest.raises(RuntimeError, match="aten::histogram runs on the CPU"):
        torch_xla.plan(lambda: x.add_(1).histogram(2))
    assert x.tolist() == [1, 1, 1]


def test_a_condition_on_the_batch_is_computed_and_splits_the_step():
    def step(mask, x):
        return x @ x if mask.all() else x + 1

    full, partial = (torch.tensor(mask, device="xla") for mask in ([1, 1], [1, 0]))
    plans = [torch_xla.plan(step, mask, meta(64, 64)) for mask in (full, partial)]
    assert [(plan.programs, plan.flops) for plan in plans] == [(2, 2 * 64**3), (2, 0)]


def test_each_of_a_steps_programs_has_the_others_state_beside_it():
    def step(first, second):
        first.sin_()
        torch_xla.sync()
        second.cos_()

    plan = torch_xla.plan(step, meta(1024), meta(256))
    assert (plan.programs, plan.kernels, plan.bytes_per_device) == (2, 2, 4 * (1024 + 256))


def test_replicas_reduce_their_gradients_natively():
    model, sizes = weightless(256), []
    step = training_step(model, torch.optim.SGD(model.parameters(), 0.1))
    plan = torch_xla.plan(lambda x: (sizes.append(xr.world_size()), step(x)), meta(8, 256), devices=16)
    ((name, (calls, size)),) = plan.collectives.items()
    assert (name, calls, size) == ("all-reduce", 1, pytest.approx(4 * 256**2, abs=64))
    assert plan.estimated_seconds_by_limit["links"] == pytest.approx(2 * 15 / 16 * size / 450e9)
    assert (plan.devices, sizes, xr.world_size()) == (16, [16, 16], 1)


@on_devices()
def test_a_mesh_shares_the_weights_and_the_work():
    mesh, width = xs.get_1d_mesh("fsdp"), 1 << 14
    model = Fsdp(weightless(width), mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters())
    step = training_step(model, optimizer)

    def sharded_step(x):
        xs.mark_sharding(x, mesh, ("fsdp", None))
        return step(x)

    with cuda_compiler_installed():
        plan = torch_xla.plan(sharded_step, meta(width, width), devices=8)
        with pytest.raises(ValueError, match="CPU_NUM_DEVICES=4"):
            torch_xla.plan(sharded_step, meta(width, width), devices=4)
        x = torch.ones(8, width, device="xla")
        assert xs.plan_step(lambda: step(x), model, optimizer, target="h100").target == plan.target
    assert (plan.devices, plan.aliased_bytes) == (8, 3 * 4 * width**2 // 8)
    assert plan.flops == 2 * 2 * width**3 // 8 and "all-gather" in plan.collectives


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "b9000"}, "'b9000' is not a known target; use one of a100-40gb, a100-80gb, h100, h200"),
        ({"devices": 0}, "devices must be a whole number"),
        ({"devices": 2.0}, "devices must be a whole number"),
        ({"devices": 2, "target": None}, "name a target"),
        ({}, "leaves no work"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises(ValueError, match=message):
        torch_xla.plan(lambda: None, **arguments)


def test_a_model_on_the_cpu_is_not_trained_by_mistake():
    model = nn.Linear(2, 2)
    before = model.weight.detach().clone()
    with pytest.raises(ValueError, match="parameters on the device 'cpu'"):
        torch_xla.plan(training_step(model, torch.optim.SGD(model.parameters(), 1)), torch.ones(2))
    assert model.weight.equal(before) and model.weight.grad is None


def test_without_the_compiler_the_error_names_the_extra(monkeypatch):
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each != str(absent_gpu.FOLDER)])
    with pytest.raises(RuntimeError, match=r"pip install '\.\[plan\]'"):
        torch_xla.plan(torch.sin, meta(1))


def command_line(*arguments, compiler=absent_gpu.FOLDER):
    path = os.pathsep.join(filter(None, [str(compiler), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "torch_xla.plan", *map(str, arguments)]
    return subprocess.run(command, env=environment(PYTHONPATH=path), capture_output=True, text=True)


SCRIPT = """
    import sys, torch, torch_xla, torch_xla.core.xla_model as xm, torch_xla.distributed.spmd as xs
    import torch_xla.distributed.xla_backend

    def main(rank):
        model = torch.nn.Linear(64, 64, bias=False).to("xla")
        if "ddp" in sys.argv:
            torch.distributed.init_process_group("xla", init_method="xla://")
            model = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.Adam(model.parameters())
        xm.rendezvous("ready")
        for _ in range(int(sys.argv[1])):
            x = torch.randn(32, 64).to("xla")
            if "mesh" in sys.argv:
                xs.mark_sharding(x, xs.get_1d_mesh(), (0, None))
            loss = model(x).square().sum()
            loss.backward()
            optimizer.step() if "ddp" in sys.argv else xm.optimizer_step(optimizer)
            optimizer.zero_grad()
            if "unmarked" not in sys.argv:
                torch_xla.sync()
                print("loss", loss.item())

    if "mesh" in sys.argv:
        torch_xla.runtime.use_spmd()
    if {"mesh", "alone"} & set(sys.argv):
        main(0)
    else:
        torch_xla.launch(main)
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT))
    return tmp_path / "train.py"


@pytest.mark.parametrize(
    ("options", "arguments", "rows"),
    [
        (["--devices", 4], [10**9], 32),
        pytest.param(["--devices", 4], [2], 32, marks=pytest.mark.slow),
        pytest.param(["--devices", 4], [10**9, "unmarked"], 32, marks=pytest.mark.slow),
        pytest.param(["--devices", 4, "--spmd"], [10**9, "mesh"], 8, marks=pytest.mark.slow),
        pytest.param(["--devices", 4], [10**9, "ddp"], 32, marks=pytest.mark.slow),
    ],
    ids=["endless", "two steps", "unmarked", "mesh", "ddp"],
)
def test_the_command_plans_one_steady_step_of_a_script(script, options, arguments, rows):
    done = command_line("--json", *options, script, *arguments)
    assert done.returncode == 0, done.stderr
    plan = json.loads(done.stdout)
    assert (plan["devices"], plan["programs"], plan["fits"]) == (4, 1, True)
    assert plan["flops"] == 2 * 2 * rows * 64 * 64
    assert plan["aliased_bytes"] == pytest.approx(3 * 4 * 64 * 64, abs=64)
    assert list(plan["collectives"]) == ["all-reduce"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        (["--target", "tpu"], [3], "not a known target"),
        ([], [1], "did not take two steps"),
        (["--devices", 2], [3, "mesh"], "give the command --spmd"),
        (["--devices", 2, "--spmd"], [3, "alone"], "never calls use_spmd"),
    ],
)
def test_the_command_says_what_is_wrong(script, options, arguments, message):
    done = command_line(*options, script, *arguments)
    assert done.returncode != 0 and message in done.stderr.splitlines()[-1], done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["cuda-compiler", "cuda12-compiler"])
def test_the_demo_is_planned(compiler):
    script = Path(__file__).parents[2] / "examples" / "train_gpt.py"
    done = command_line(script, compiler=absent_gpu.FOLDER.with_name(compiler))
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("One step on 1 x NVIDIA H100") and "programs" not in done.stdout


def plan_and_then_train(wrap, size):
    plain = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    model = wrap(copy.deepcopy(plain).to("xla"))

    def step(model, optimizer, x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    x = torch.randn(4, 16)
    arguments = model, torch.optim.SGD(model.parameters(), 0.1), x.to("xla")
    with cuda_compiler_installed():
        plan = torch_xla.plan(step, *arguments)
    assert plan.devices == size
    for _ in range(3):
        expected = step(plain, torch.optim.SGD(plain.parameters(), 0.1), x)
        torch.testing.assert_close(step(*arguments).cpu(), expected)
    return plan


@on_ranks(slow_sizes=[2])
def test_ranks_plan_a_wrapped_model_and_then_train_it(rank, size):
    torch.distributed.init_process_group("xla", init_method="xla://")
    assert "all-reduce" in plan_and_then_train(DistributedDataParallel, size).collectives
    sharded = plan_and_then_train(XlaFullyShardedDataParallel, size)
    assert {"all-gather", "reduce-scatter"} <= sharded.collectives.keys()
