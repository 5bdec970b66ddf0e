"""Offloading changes no value. tests/cuda/test_offloading_plans.py has the memory that it saves."""

import copy
import functools
import io

import pytest
import torch
from support import compiles, executions, run_python, to_cpu
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

import torch_xla
from torch_xla import _XLAC
from torch_xla.experimental import offloading
from torch_xla.experimental.scan import scan
from torch_xla.experimental.scan_layers import scan_layers
from torch_xla.experimental.stablehlo_custom_call import place_to_device, place_to_host

pytestmark = pytest.mark.filterwarnings("ignore:Offloading saved nothing")


def layers():
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh()) for _ in range(3)))


def assert_same_gradients(forward):
    model, x = layers(), torch.randn(2, 5, 8)
    on_device = copy.deepcopy(model).to("xla")
    model(x).square().sum().backward()
    forward(on_device, x.to("xla")).square().sum().backward()
    torch_xla.sync()
    for ours, pytorchs in zip(on_device.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), pytorchs.grad)


def test_a_tensor_on_the_host_is_read_and_written_like_any_other():
    x = torch.randn(4, 6)
    kept = place_to_host(x.to("xla").mT)
    torch_xla.sync()
    assert offloading.is_on_host(kept) == _XLAC.has_host_memory() and kept.stride() == x.mT.stride()
    torch.testing.assert_close(
        to_cpu([kept, place_to_device(kept), kept[1:] * 2]), [x.mT, x.mT, x.mT[1:] * 2]
    )
    kept[0] = 1
    x[:, 0] = 1
    torch.testing.assert_close(kept.cpu(), x.mT)
    assert not offloading.is_on_host(kept) and place_to_host(None) is None


def test_memory_on_the_host_is_not_counted_as_the_devices():
    x = torch.ones(1024, device="xla")
    torch_xla.sync(wait=True)
    before = torch.xla.memory_allocated()
    kept = place_to_host(x + 1)
    torch_xla.sync(wait=True)
    assert torch.xla.memory_allocated() - before == (0 if _XLAC.has_host_memory() else kept.nbytes)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_gradients_pass_through_both_moves(compiled):
    def forward(model, x):
        return model[2](place_to_device(place_to_host(model[1](place_to_host(model[0](x))))))

    assert_same_gradients(torch.compile(forward, backend="openxla", fullgraph=True) if compiled else forward)


@pytest.mark.compiled
@pytest.mark.parametrize("pin_memory", [False, True])
def test_save_on_cpu_does_not_split_the_step(pin_memory):
    def forward(model, x):
        with save_on_cpu(pin_memory):
            return checkpoint(model[2], model[:2](x), use_reentrant=False)

    assert_same_gradients(forward)
    assert executions() == 1


def test_the_backward_pass_may_be_in_a_later_program():
    def forward(model, x):
        with save_on_cpu():
            result = model(x)
        torch_xla.sync()
        return result

    assert_same_gradients(forward)


def test_save_on_cpu_keeps_the_value_of_the_moment_beside_the_cpus_tensors():
    x, on_cpu = (torch.full((3,), 2.0, device=device, requires_grad=True) for device in ("xla", "cpu"))
    with save_on_cpu():
        y = x * 1
        total = (y * y).sum() + (on_cpu * on_cpu).sum()
    y.detach().zero_()
    assert [grad.tolist() for grad in torch.autograd.grad(total, (x, on_cpu))] == [[4, 4, 4]] * 2


def written_for_torch_xla(joint_module, joint_inputs, *, num_fwd_outputs, names_to_offload):
    raise AssertionError("no partitioner is called")


@pytest.mark.parametrize(
    "partition_fn",
    [offloading.offloading_partition, functools.partial(written_for_torch_xla, names_to_offload=["input"])],
)
@pytest.mark.parametrize("syncs", [False, True])
def test_scan_offloads_its_carries(partition_fn, syncs):
    def forward(model, x):
        result = scan_layers(model, x.requires_grad_(), partition_fn)
        assert "pinned_host" in _XLAC.stablehlo_of(None, "cuda")
        if syncs:
            torch_xla.sync()
        return result

    assert_same_gradients(forward)


def test_a_loops_body_may_move_its_own_tensors():
    def step(total, row):
        return place_to_host(total + place_to_device(row)), place_to_host(total * 2)

    xs = torch.randn(4, 3)
    total, stacked = scan(step, torch.zeros(3, device="xla"), place_to_host(xs.to("xla")))
    assert offloading.is_on_host(stacked) == _XLAC.has_host_memory()
    torch.testing.assert_close(to_cpu([total, stacked]), [xs.sum(0), 2 * (xs.cumsum(0) - xs)])


OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "AMSGrad": functools.partial(torch.optim.Adam, amsgrad=True, foreach=True),
    "SGD": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, foreach=False),
}


@pytest.mark.compiled
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_with_offloaded_state_trains_and_saves_alike(name):
    model, x = layers(), torch.randn(5, 8)
    on_device = copy.deepcopy(model).to("xla")
    pytorchs, ours = (OPTIMIZERS[name](each.parameters()) for each in (model, on_device))
    handle = offloading.offload_optimizer_state(ours)

    def train(steps):
        for _ in range(steps):
            for each, optimizer, batch in (model, pytorchs, x), (on_device, ours, x.to("xla")):
                optimizer.zero_grad()
                each(batch).square().sum().backward()
                optimizer.step()
            torch_xla.sync()

    def places():
        arrays = (each for state in ours.state.values() for each in state.values() if each.dim())
        return set(map(offloading.is_on_host, arrays))

    train(2)
    before = compiles()
    train(2)
    assert compiles() == before and places() == {_XLAC.has_host_memory()}
    file = io.BytesIO()
    torch.save(ours.state_dict(), file)
    ours.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    train(1)
    handle.remove()
    train(1)
    assert places() == {False}
    torch.testing.assert_close(to_cpu(on_device.state_dict()), model.state_dict(), atol=1e-4, rtol=1e-4)


def test_only_optimizers_are_taken():
    with pytest.raises(TypeError, match="expected an optimizer, but got a Linear"):
        offloading.offload_optimizer_state(nn.Linear(1, 1))


def test_a_device_without_host_memory_says_so_once():
    code = """
        import warnings, torch, torch_xla
        from torch_xla.experimental.offloading import place_to_host
        warnings.simplefilter("always")
        x = torch.ones(3, device="xla", requires_grad=True)
        with torch.autograd.graph.save_on_cpu():
            print(place_to_host(place_to_host(x * x)).tolist())
    """
    done = run_python(code, PJRT_DEVICE="CPU")
    assert done.stdout == "[1.0, 1.0, 1.0]\n" and done.stderr.count("Offloading saved nothing") == 1
