"""`torch.compile` with no backend named."""

import copy

import pytest
import torch
from support import compiles, executions, run_python, to_cpu, to_device
from torch import nn

import torch_xla
import torch_xla.debug.metrics as met


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def gated(x, y):
    y.mul_(2)
    return (x @ y.T).softmax(-1) * x.sum(-1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"backend": "inductor", "fullgraph": True},
        {"mode": "reduce-overhead"},
        {"mode": "max-autotune", "dynamic": False},
        {"options": {"triton.cudagraphs": True, "epilogue_fusion": False}},
        {"dynamic": True},
    ],
    ids=str,
)
def test_results_and_writes_are_the_cpus_under_any_options(options):
    compiled = torch.compile(gated, **options)
    for rows in 3, 5:
        inputs = [torch.randn(rows, 4), torch.randn(rows, 4)]
        on_device = to_device(inputs)
        torch.testing.assert_close(to_cpu((compiled(*on_device), on_device)), (gated(*inputs), inputs))
    assert met.counter_value("DynamoExtractCompiledGraph") == 2


def test_a_graph_may_take_and_give_only_cpu_tensors():
    assert torch.compile(lambda x: (x.to("xla") + 1).cpu())(torch.ones(2)).tolist() == [2, 2]


def test_a_module_that_is_compiled_in_place_trains_in_one_program_a_step():
    reference = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 1))
    model, batches = copy.deepcopy(reference).to("xla"), torch.randn(3, 6, 4)
    model.compile()
    for each, device in (reference, "cpu"), (model, "xla"):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        for batch in batches:
            each(batch.to(device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync(wait=True)
    assert (executions(), compiles(), met.executed_fallback_ops()) == (3, 1, [])
    torch.testing.assert_close(to_cpu(model.state_dict()), reference.state_dict())


@pytest.mark.slow
def test_a_compiled_optimizer_follows_the_cpus():
    weights = [nn.Parameter(torch.ones(3, device=device)) for device in ("cpu", "xla")]
    for weight in weights:
        optimizer = torch.optim.AdamW([weight], lr=0.1)
        step = optimizer.step if weight.is_cpu else torch.compile(optimizer.step)
        for _ in range(3):
            weight.grad = weight.detach().sin()
            step()
    torch.testing.assert_close(*to_cpu(weights))


@pytest.mark.slow
def test_one_function_from_before_the_import_serves_the_device_and_keeps_inductor_for_the_cpu():
    run_python("""
        import torch

        @torch.compile
        def double(x):
            return x.abs() * 2

        import torch_xla
        from torch._inductor import metrics

        with torch._inductor.config.patch(force_disable_caches=True):
            for device, kernels in ("xla", 0), ("cpu", 1), ("xla", 1):
                assert double(-torch.ones(2).to(device)).tolist() == [2, 2]
                assert metrics.generated_kernel_count == kernels
    """)
