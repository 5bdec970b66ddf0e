"""What code written for torch_xla finds after a bare import, and the private names that it calls."""

import json
import subprocess

import pytest
import torch
from support import environment, executions, python_command, run_python

import torch_xla
import torch_xla.core.xla_model as xm
from torch_xla import _XLAC
from torch_xla._internal import pjrt, tpu


def test_a_bare_import_reaches_every_module_and_imports_nothing_slow():
    run_python("""
        import operator, pkgutil, sys, torch, torch_xla

        slow = {"torch._dynamo", "torch.distributed.tensor", "torch.distributed.checkpoint", "jax", "rich", "sympy"}
        assert not slow & sys.modules.keys() and not torch_xla._XLAC._xla_runtime_is_initialized()
        torch.ops.xla.dynamo_mark_sharding, torch.ops.xla.dynamo_set_buffer_donor_
        assert not torch_xla.experimental.is_eager_mode()
        for name in "core.xla_builder debug.profiler distributed.spmd.xla_sharding utils.dlpack stablehlo".split():
            assert operator.attrgetter(name)(torch_xla) is sys.modules[f"torch_xla.{name}"]
        from torch_xla import plugins, save_as_stablehlo, save_torch_model_as_stablehlo, xenv, xm, xmp, xr, xu

        assert save_as_stablehlo is torch_xla.stablehlo.save_as_stablehlo and xr is torch_xla.runtime
        assert xenv.PJRT_CPU_ASYNC_CLIENT == "PJRT_CPU_ASYNC_CLIENT"
        assert not any(hasattr(torch_xla.core, name) for name in ("absent", "a.b", "__wrapped__"))
        assert not torch_xla._XLAC._xla_runtime_is_initialized()
        torch_xla.device()
        assert torch_xla._XLAC._xla_runtime_is_initialized()
        import torch_xla.experimental.pjrt_backend

        torch.distributed.init_process_group("xla", init_method="pjrt://")
    """)


def test_a_tpu_tells_its_version(monkeypatch):
    monkeypatch.setattr(tpu, "backend_type", lambda: "TPU")
    for accelerator, version in ("v3-8", 3), ("v5litepod-16", 5), ("tpu7x-8", 7):
        monkeypatch.setenv("TPU_ACCELERATOR_TYPE", accelerator)
        assert (tpu.version(), tpu.get_tpu_type()) == (version, accelerator.partition("-")[0])
    monkeypatch.setenv("LAZULI_EMULATION_NOTICED", "1")
    monkeypatch.setenv("LAZULI_EMULATE_TPU", "4")
    assert tpu.num_available_chips() == 4
    with pytest.raises(OSError, match="emulated"):
        tpu.version()


def test_the_hosts_of_a_slice_are_counted(monkeypatch):
    assert torch_xla.tpu.num_tpu_workers() == 1
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "a,b,c,d")
    assert torch_xla.tpu.num_tpu_workers() == 4


def test_the_version_module_has_the_packages_version():
    from torch_xla import version

    assert (version.__version__, version.__torch_gitrev__) == (
        torch_xla.__version__,
        torch.version.git_version,
    )


@pytest.mark.parametrize(
    ("grid", "expected"),
    [((2, 4, 1), [[0, 2, 4, 6, 7, 5, 3, 1]]), ((2, 2, 2), [[0, 1, 3, 2, 6, 7, 5, 4]]), ((8, 1, 1), None)],
)
def test_eight_chips_are_put_in_a_ring(grid, expected, monkeypatch):
    assert torch_xla.xmp.create_optimized_replica_groups() is None
    places = [[x, y, z] for z in range(grid[2]) for y in range(grid[1]) for x in range(grid[0])]
    monkeypatch.setattr(torch_xla.xmp.host, "mesh_reduce", lambda *_: places)
    with torch_xla.xmp.world.imagined(8):
        assert torch_xla.xmp.create_optimized_replica_groups() == expected


def test_the_private_calls_about_devices_agree_with_the_public_ones():
    assert _XLAC._xla_get_devices() == _XLAC._xla_get_all_devices() == xm.get_xla_supported_devices()
    try:
        _XLAC._xla_set_default_device("xla:1")
        _XLAC._xla_set_mat_mul_precision("high")
        _XLAC._set_use_eager_mode(True)
        assert (torch_xla.device().index, _XLAC._xla_get_default_device_ordinal()) == (1, 1)
        assert torch_xla.backends.get_mat_mul_precision() == _XLAC._xla_get_mat_mul_precision() == "high"
        assert torch_xla.experimental.is_eager_mode() and _XLAC._get_use_eager_mode()
    finally:
        torch_xla.device(0)
        _XLAC.set_matmul_precision(None)
        _XLAC._set_use_eager_mode(False)


def test_the_graph_hash_tells_programs_apart_and_runs_nothing(device):
    x, y, longer = (torch.randn(size).to(device) for size in (3, 3, 4))
    results = x.sin() + 1, y.sin() + 2, x.cos() + 1, longer.sin() + 1
    first, *others = (_XLAC._get_graph_hash([each]) for each in results)
    assert ([each == first for each in others], len(first), executions()) == ([True, False, False], 16, 0)
    assert _XLAC._check_tensor_need_materialization([x, results[0]]) == [False, True]


def test_a_replaced_tensor_takes_the_others_shape_and_values(device):
    parameter, source = torch.nn.Parameter(torch.ones(2, 2, device=device)), torch.arange(3.0, device=device)
    assert _XLAC._replace_xla_tensor(parameter, source) is parameter
    source += 1
    assert (_XLAC._xla_get_cpu_tensors([parameter])[0].tolist(), parameter.requires_grad) == ([0, 1, 2], True)
    with pytest.raises(RuntimeError, match="expected xla tensors"):
        _XLAC._replace_xla_tensor(parameter, torch.ones(1))


def test_a_lowering_context_gives_a_module_and_its_parameters(device):
    x, weight, unused = torch.randn(2, 3).to(device), torch.randn(3, 4).to(device), torch.ones(1).to(device)
    context = _XLAC.lowering.LoweringContext('my "model"')
    with pytest.raises(RuntimeError, match="call build first"):
        context.hlo()
    context.set_name_string("my_model")
    context.build([(x @ weight).tanh() * 2.5])
    assert executions() == 0
    text, module = context.hlo_text(), json.loads(context.hlo_json())
    assert text.startswith('name: "my_model"\n') and 'opcode: "dot"' in text and "element_type: F32" in text
    shapes = [list(map(int, each["dimensions"])) for each in module["hostProgramShape"]["parameters"]]
    values = context.parameter_id_tensor_mapping()
    for tensor in x, weight:
        number = context.tensor_parameter_id(tensor)
        assert shapes[number] == list(tensor.shape) and torch.equal(values[number], tensor.cpu())
    assert (len(values), context.tensor_parameter_id(unused)) == (2, -1)


@pytest.mark.slow
def test_xla_itself_reads_the_lowered_module(device):
    from jaxlib import xla_client

    result = torch.ones(3).to(device).tanh()
    context = _XLAC.lowering.LoweringContext()
    context.build([result])
    for module in context.hlo(), _XLAC._get_xla_tensors_hlo_proto([result]):
        assert "f32[3]{0} tanh(" in xla_client.XlaComputation(module).as_hlo_text()


def update(cache, rows, donates):
    torch.ops.xla.dynamo_set_buffer_donor_(cache, donates)
    return cache.flatten(0, 1).index_fill_(0, rows, 1).sum()


@pytest.mark.parametrize("donates", [True, False])
def test_a_donated_input_is_updated_without_a_second_copy(donates, device, monkeypatch):
    cache = torch.zeros(2, 4, 3).to(device)
    compiled = torch.compile(update, backend="openxla", fullgraph=True)
    programs = []
    monkeypatch.setattr(
        _XLAC, "flush", lambda flush=_XLAC.flush: (programs.append(xm.get_stablehlo()), flush())
    )
    assert [compiled(cache, torch.tensor([row]).to(device), donates).item() for row in (0, 5)] == [3, 6]
    assert ("tensor<2x4x3xf32> {" in programs[1].partition("@main")[2].partition("\n")[0]) == donates
    assert cache.sum(2).tolist() == [[3, 0, 0, 0], [0, 3, 0, 0]]


def test_donating_harms_no_tensor_but_the_one_given_up(device):
    @torch.compile(backend="openxla", fullgraph=True)
    def read(given_up, returned, part):
        for tensor in given_up, returned, part:
            torch.ops.xla.dynamo_set_buffer_donor_(tensor, True)
        return given_up + part, returned[0]

    given_up, returned, larger = (torch.ones(size).to(device) for size in (2, 2, 3))
    twin = given_up.clone()
    total, first = read(given_up, returned, larger[:2])
    assert (total.tolist(), first.item(), larger.tolist(), twin.tolist()) == ([2, 2], 1, [1, 1, 1], [1, 1])
    with pytest.raises(_XLAC.PlaceholderError):
        given_up.cpu()


def test_threads_can_be_the_ranks():
    seen = {}

    def job(rank, offset):
        total = xm.all_reduce("sum", torch.tensor(rank + offset).to("xla"))
        seen[rank] = total.device.index, total.item()

    pjrt.spawn_threads(job, (10,))
    assert seen == {0: (0, 21), 1: (1, 21)}


def test_run_multiprocess_gives_each_ranks_result_and_leaves_this_process_alone():
    run_python("""
        import os, torch, torch_xla
        from torch_xla._internal import pjrt

        def job(start, scale):
            return torch_xla.xm.all_gather(torch.tensor([start + torch_xla.xr.global_ordinal()]).to("xla") * scale)

        for count, expected in (1, [10]), (2, [10, 20]):
            os.environ["CPU_NUM_DEVICES"] = str(count)
            results = pjrt.run_multiprocess(job, 1, start_method="fork", scale=10)
            assert {rank: each.tolist() for rank, each in results.items()} == dict.fromkeys(range(count), expected)
        assert not torch_xla._XLAC._xla_runtime_is_initialized()
        try:
            pjrt.spawn(lambda rank, by: 1 / (rank - by), None, "fork", (1,))
        except ZeroDivisionError:
            pass
        else:
            raise AssertionError("the second rank's exception was lost")
    """)


@pytest.mark.parametrize("has_group", [pytest.param(each, marks=pytest.mark.slow) for each in (True, False)])
def test_processes_of_another_launcher_can_become_ranks(has_group, tmp_path):
    code = f"""
        import sys, torch, torch_xla
        from torch_xla._internal import pjrt

        rank = int(sys.argv[1])
        if {has_group}:
            torch.distributed.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
        pjrt.initialize_multiprocess(rank, 2)
        torch_xla.xr._init_world_size_ordinal()
        groups = torch_xla.xmp.create_optimized_replica_groups()
        assert (torch_xla.xr.global_ordinal(), torch_xla.xr.world_size()) == (rank, 2)
        assert torch_xla.xm.all_reduce("sum", torch.tensor(rank + 1).to("xla"), groups=groups).item() == 3
    """
    port = str(torch_xla.xu.get_free_tcp_ports()[0])
    variables = environment(MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo", LAZULI_COLLECTIVE_TIMEOUT="120")
    ranks = [subprocess.Popen([*python_command(code), str(rank)], env=variables) for rank in range(2)]
    assert [rank.wait() for rank in ranks] == [0, 0]
