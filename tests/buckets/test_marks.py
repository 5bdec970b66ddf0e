"""A user can say which sizes vary, and what to pad them to."""

import pytest
import torch
from on_devices import assert_close, on_devices, sharded
from support import compiles

import torch_xla
import torch_xla.debug.metrics as met
from torch_xla.distributed.parallel_loader import MpDeviceLoader
from torch_xla.experimental.buckets import mark_varying

pytestmark = pytest.mark.compiled


def padding_said(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if "is padded" in line]


def test_a_loaders_buckets_each_get_one_program(monkeypatch, capsys):
    monkeypatch.setenv("PT_XLA_DEBUG", "1")
    batches = [{"x": torch.randn(2, n), "y": torch.randn(2)} for n in (5, 30, 10, 7, 11, 50, 60, 51)]
    for batch, moved in zip(batches, MpDeviceLoader(batches, "xla", buckets=[50, 10]), strict=True):
        assert moved["x"].shape == batch["x"].shape
        found, expected = (each["x"].cosh().sum(1) * each["y"] for each in (moved, batch))
        torch.testing.assert_close(found.cpu(), expected)
    assert [line.partition("padded from ")[2] for line in padding_said(capsys)] == [
        "5 to 10",
        "30 to 50",
        "60 to 128",
    ]
    assert compiles() == 3


@pytest.mark.parametrize(
    ("buckets", "error"), [([0, 4], ValueError), ([2.5], TypeError), ("128", TypeError), (8, TypeError)]
)
def test_bad_buckets_are_refused(buckets, error):
    with pytest.raises(error, match="bucket"):
        iter(MpDeviceLoader([], "xla", buckets=buckets))
    with pytest.raises(error, match="bucket"):
        mark_varying(torch.ones(3).to("xla"), 0, buckets)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.complex64, torch.int8], ids=str)
def test_operators_with_constants_of_any_dtype_are_padded(dtype):
    def function(x):
        return torch.nn.functional.pad(x, (1, 2)).tril()

    for length in (20, 33, 47):
        x = torch.randint(9, (length, 4)).to(dtype)
        assert torch.equal(function(mark_varying(x.to("xla"), 0)).cpu(), function(x))
    assert compiles() == 1


def test_only_a_dimension_of_an_xla_tensor_can_be_marked():
    with pytest.raises(TypeError, match="expected an xla tensor"):
        mark_varying(torch.ones(3), 0)
    with pytest.raises(IndexError):
        mark_varying(torch.ones(3).to("xla"), 1)


def test_the_report_names_the_size_and_its_bucket(monkeypatch, capsys):
    monkeypatch.setenv("PT_XLA_DEBUG", "1")
    x = torch.ones(4, 37).to("xla")
    torch._dynamo.mark_dynamic(x, 1, max=100)
    x.sinh().sum().item()
    (line,) = padding_said(capsys)
    assert "dimension 1 of input 0 (float32 [4, 37]) varies, and is padded from 37 to 100" in line


@pytest.mark.parametrize("backend", [None, "openxla", "inductor"])
def test_mark_dynamic_compiles_once_for_a_bucket(backend):
    torch._dynamo.reset()
    model = torch.nn.Sequential(torch.nn.Linear(6, 5 + len(str(backend))), torch.nn.Softmax(1))
    expected = [(x, model(x).detach()) for x in (torch.randn(2, n, 6) for n in (9, 20, 20, 20, 20, 77))]
    model.to("xla")
    run = torch.compile(model, backend=backend) if backend else model
    for x, wanted in expected:
        x = x.to("xla")
        torch._dynamo.mark_dynamic(x, 1)
        with torch.no_grad():
            torch.testing.assert_close(run(x).cpu(), wanted)
    assert compiles() == 1


def test_a_compiled_function_whose_sizes_turn_out_to_vary_is_padded():
    torch._dynamo.reset()
    model = torch.nn.Linear(7, 3).to("xla")
    run, counts = torch.compile(lambda x: model(x).tanh().sum(), backend="openxla"), []
    for length in range(10, 18):
        x = torch.randn(length, 7)
        model.zero_grad()
        run(x.to("xla")).backward()
        expected = (1 - (x @ model.weight.cpu().T + model.bias.cpu()).tanh() ** 2).sum(0)
        torch.testing.assert_close(model.bias.grad.cpu(), expected.detach())
        counts.append(compiles())
    assert counts[4] == counts[-1]


@on_devices()
def test_a_sharded_step_is_padded():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAZULI_BUCKETS", "auto")
        weight = torch.randn(8, 8)
        on_mesh = sharded(weight, None, "y")
        for length in (9, 13, 21):
            x = torch.randn(4, length, 8)
            hidden = mark_varying(sharded(x, "x", None, None), 1) @ on_mesh
            torch_xla.distributed.spmd.mark_sharding(
                hidden, torch_xla.distributed.spmd.Mesh(range(8), (2, 4)), (0, None, 1)
            )
            assert_close(hidden.softmax(1).sum(0), (x @ weight).softmax(1).sum(0))
            assert_close(hidden, x @ weight)
            shards = torch_xla._XLAC._get_local_shards([hidden])[0]
            torch.testing.assert_close(shards[0][0], (x @ weight)[:2, :, :2])
    assert (compiles(), met.counter_value("PaddedLaunch")) == (1, 3)
