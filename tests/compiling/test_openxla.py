"""`torch.compile(backend="openxla")` gives what the function gives uncompiled."""

import copy
import textwrap

import pytest
import torch
import torch.nn.functional as F
from on_devices import assert_close, on_devices, sharded, spec_for, spec_of
from support import compiles, run_python, to_cpu, to_device
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
from torch_xla import _XLAC
from torch_xla.core.dynamo_bridge import extract_compiled_graph


def openxla(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="openxla", **options)


def writes_its_inputs(x, y):
    x.add_(y)
    y[1:].mul_(2)
    return x * y


def breaks_its_graph(x, y):
    z = x.sin() + y
    return z.cos() if z.sum().item() > -100 else z


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x @ y.T).softmax(-1),
        lambda x, y: x.expand(2, 3, 4),
        lambda x, y: (x, x[1], y + 1),
        lambda x, y: (x + y, torch.arange(3) * 2),
        lambda x, y: (x + y).cpu() * 2,
        lambda x, y: x + torch.ones(4, device=x.device) + torch.tensor(2.0),
        lambda x, y: torch.linalg.det(x[:, :3]) + y,
        writes_its_inputs,
        breaks_its_graph,
    ],
)
def test_results_and_writes_are_those_of_the_cpu(function):
    compiled = openxla(function)
    for _ in range(2):
        inputs = [torch.randn(3, 4), torch.randn(3, 4)]
        on_device = to_device(inputs)
        torch.testing.assert_close(to_cpu((compiled(*on_device), on_device)), (function(*inputs), inputs))


def test_a_function_may_make_its_first_device_tensor():
    assert openxla(lambda x: torch.ones(2, device="xla") + x.to("xla"))(torch.ones(2)).tolist() == [2, 2]


def test_a_returned_view_shares_its_memory():
    x = torch.zeros(3, device="xla")
    view, _ = openxla(lambda x: (x[1:], x + 1))(x)
    view.add_(1)
    assert x.tolist() == [0, 1, 1]


def test_a_warm_function_records_none_of_its_operators():
    compiled, x = openxla(lambda x: (x.sin() * 2).sum()), torch.ones(5).to("xla")
    compiled(x).item()
    met.clear_all()
    assert compiled(x).item() == pytest.approx(10 * 0.841471)
    assert not met.counter_value("xla::sin") and compiles() == 0


def test_shapes_may_change():
    compiled = openxla(lambda x: x.view(-1, 2).sum(0) * x.shape[0])
    for length in (4, 6, 8, 6):
        assert compiled(torch.ones(length).to("xla")).tolist() == [length * length / 2] * 2


def test_random_operators_draw_anew_and_follow_the_seed():
    compiled, x = openxla(lambda x: F.dropout(x, 0.5) + torch.rand_like(x)), torch.ones(64).to("xla")
    torch.manual_seed(1)
    first, second = compiled(x).cpu(), compiled(x).cpu()
    torch.manual_seed(1)
    assert torch.equal(compiled(x).cpu(), first) and not torch.equal(first, second)


def train(model, forward, device):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.randn(4, 6, 2, 5, 5, generator=torch.Generator().manual_seed(0)):
        optimizer.zero_grad()
        forward(x.to(device)).square().mean().backward()
        optimizer.step()
        torch_xla.sync()
    return to_cpu(model.state_dict())


def test_training_follows_the_cpu_with_its_statistics():
    expected = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(27, 2))
    model = copy.deepcopy(expected).to("xla")
    torch.testing.assert_close(train(model, openxla(model), "xla"), train(expected, expected, "cpu"))
    assert met.executed_fallback_ops() == []


def test_autocast_applies_inside_and_outside():
    layer, x = nn.Linear(4, 4).to("xla"), torch.randn(2, 4).to("xla")
    under_autocast = torch.autocast("xla", torch.bfloat16)(lambda x: layer(x))
    expected = under_autocast(x).cpu()
    torch.testing.assert_close(openxla(under_autocast)(x).cpu(), expected)
    with torch.autocast("xla", torch.bfloat16):
        result = openxla(layer)(x)
    torch.testing.assert_close(result.cpu(), expected)
    result.sum().backward()
    assert layer.weight.grad.dtype == torch.float32


def test_a_checkpoint_recomputes_with_the_same_mask():
    def function(x):
        return torch.utils.checkpoint.checkpoint(lambda x: F.dropout(x, 0.5) * x, x, use_reentrant=False)

    x = torch.ones(64).to("xla").requires_grad_()
    y = openxla(function)(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad.cpu(), 2 * y.detach().cpu())


@pytest.mark.slow
@on_devices()
def test_shardings_pass_through():
    x, weight = torch.randn(8, 4), torch.randn(4, 8)
    split = sharded(weight, None, "y")
    result = openxla(lambda x, weight: (x @ weight.mul_(2)).relu())(sharded(x, "x", None), split)
    assert_close(result, (x @ weight * 2).relu())
    assert (spec_of(result), spec_of(split)) == (spec_for("x", "y"), spec_for(None, "y"))


@pytest.mark.slow
def test_collectives_run_inside():
    program = """
        import torch, torch.distributed as dist, torch_xla, torch_xla.core.xla_model as xm
        import torch._dynamo

        def summed(x):
            y = x * 2
            dist.all_reduce(y)
            return y + 1

        def job(rank):
            dist.init_process_group("xla", init_method="xla://")
            whole = torch.compile(summed, backend="openxla", fullgraph=True)
            own = torch.compile(lambda x: xm.all_reduce("sum", x * 2) + 1, backend="openxla")
            for compiled in (whole, own):
                for step in range(2):
                    assert compiled(torch.tensor([rank + step]).to("xla")).item() == 3 + 4 * step

        torch_xla.launch(job, start_method="fork")
    """
    run_python("import torch_xla.distributed.xla_backend\n" + textwrap.dedent(program), CPU_NUM_DEVICES="2")


@pytest.mark.parametrize(
    "write",
    [
        lambda cache, at, new: cache.index_copy_(1, at, new),
        lambda cache, at, new: cache.__setitem__((slice(None), at), new),
        lambda cache, at, new: cache[:, 2:3].copy_(new),
    ],
)
def test_a_cache_that_is_written_in_part_is_updated_in_place(write, monkeypatch):
    def step(cache, at, new):
        before = cache.sum()
        write(cache, at, new)
        return cache.sum() - before

    arguments = torch.randn(2, 5, 3), torch.tensor([4]), torch.randn(2, 1, 3)
    given, compiled, programs = to_device(arguments), openxla(step, fullgraph=True), []
    twin, expected_twin, row = given[0].clone(), arguments[0].clone(), given[0][1]
    flush = _XLAC.flush
    monkeypatch.setattr(_XLAC, "flush", lambda: (programs.append(xm.get_stablehlo()), flush()))
    for _ in range(2):
        torch.testing.assert_close(compiled(*given).cpu(), step(*arguments))
    assert "tensor<2x5x3xf32> {tf.aliasing_output" in programs[-1]
    torch.testing.assert_close(to_cpu((given[0], row, twin)), (arguments[0], arguments[0][1], expected_twin))


def test_a_graph_that_is_called_directly_follows_its_arguments_types():
    x = torch.randn(4, 4)
    graph = extract_compiled_graph(torch.fx.symbolic_trace(lambda x: x.sum(0) * x.size(1)), [x.to("xla")])
    for given in x, x, x.T, x[:, :3], x.double(), x:
        torch.testing.assert_close(graph(given.to("xla")).cpu(), given.sum(0) * given.size(1))
