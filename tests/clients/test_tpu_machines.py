"""Finding TPUs and launching on them, with a made-up PCI bus and the CPU plugin in libtpu's place."""

import multiprocessing
import os
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from forked import forked, printed
from plugin_under_test import cpu_library
from support import free_port

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.spmd as xs
import torch_xla.distributed.xla_backend
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from torch_xla._internal import tpu
from torch_xla._internal.plugins import cuda
from torch_xla._internal.plugins import tpu as tpu_plugin

V4, V5E, TPU7X = "0x005e", "0x0063", "0x0076"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    source, headers = (
        Path(__file__).parents[1] / "plugins/mock_tpu.cpp",
        Path(cpu_library()).with_name("include"),
    )
    built = tmp_path_factory.mktemp("mock") / "mock_tpu.so"
    subprocess.run(["g++", "-std=c++20", "-shared", "-fPIC", "-I", headers, source, "-o", built], check=True)
    return str(built)


def attach(model, count, library="absent.so", **settings):
    """Makes this process's machine one with so many TPUs, and with no settings for them but these."""
    tpu_plugin.PCI_DEVICES, tpu_plugin.VFIO_GROUPS = Path("pci").absolute(), Path("vfio").absolute()
    for index in range(count):
        (device := tpu_plugin.PCI_DEVICES / str(index)).mkdir(parents=True)
        (device / "vendor").write_text("0x1ae0\n")
        (device / "device").write_text(model + "\n")
    for name in [name for name in os.environ if "TPU_" in name or name.startswith("PJRT_")]:
        del os.environ[name]
    os.environ.update(
        {"PJRT_DEVICE": "TPU", "MOCK_CHIPS": str(count)} | settings,
        TPU_LIBRARY_PATH=library,
        REAL_PLUGIN=cpu_library(),
    )


def launch_and_collect(*variables):
    """Each rank's values of the variables, once its device has started."""

    def report(rank):
        assert (rank, torch_xla.real_devices()) == (xr.global_ordinal(), ["TPU:0"])
        everyones = xm.mesh_reduce("variables", " ".join(os.environ[name] for name in variables), list)
        if rank == 0:
            Path("report").write_text("\n".join(everyones))

    torch_xla.launch(report, start_method="fork")
    return Path("report").read_text().splitlines() if Path("report").exists() else None


@pytest.mark.parametrize(("model", "name"), [(V5E, "V5LITEPOD"), ("0x0083", "TPU8I"), ("0x007c", "TPU8T")])
@forked()
def test_chips_are_counted_and_named_without_starting_anything(model, name):
    attach(model, 4)
    assert (tpu.num_available_devices(), tpu.get_tpu_env()["TYPE"]) == (4, name)
    os.environ["TPU_VISIBLE_CHIPS"] = "1,3"
    assert tpu.num_available_devices() == 2
    os.environ["PJRT_DEVICE"] = "CPU"
    assert (tpu.num_available_devices(), torch.xla.is_initialized()) == (0, False)


@forked()
def test_a_container_counts_only_the_chips_that_it_was_given():
    attach(V5E, 4)
    for index in range(4):
        (tpu_plugin.PCI_DEVICES / f"{index}/driver").symlink_to("../../drivers/vfio-pci")
        (tpu_plugin.PCI_DEVICES / f"{index}/iommu_group").symlink_to(f"../../groups/{index}")
    tpu_plugin.VFIO_GROUPS.mkdir()
    (tpu_plugin.VFIO_GROUPS / "2").touch()
    assert tpu.num_available_devices() == 1


@pytest.mark.parametrize("settings", [{"TPU_VISIBLE_CHIPS": "2"}, {"TPU_VISIBLE_DEVICES": "2"}])
@forked()
def test_one_visible_chip_starts_one_rank(library, settings):
    attach(V4, 4, library, MOCK_CHIPS="1", **settings)
    assert launch_and_collect("TPU_VISIBLE_CHIPS", "TPU_PROCESS_BOUNDS", "LIBTPU_INIT_ARGS") == [
        "2 1,1,1 --xla_tpu_use_enhanced_launch_barrier=false"
    ]


@forked()
def test_ranks_share_out_the_visible_chips_whatever_the_machine_set_for_one_process(library):
    machine = {
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "2,2,1",
        "CLOUD_TPU_TASK_ID": "0",
    }
    flags = "--xla_tpu_use_enhanced_launch_barrier=true"
    attach(
        V4,
        4,
        library,
        TPU_VISIBLE_CHIPS="2,3",
        TPU_PROCESS_ADDRESSES="local",
        LIBTPU_INIT_ARGS=flags,
        **machine,
    )
    assert launch_and_collect("TPU_VISIBLE_CHIPS", "TPU_PROCESS_ADDRESSES", "LIBTPU_INIT_ARGS", *machine) == [
        f"2 localhost:8476,localhost:8477 {flags} 1,2,1 1,1,1 0",
        f"3 localhost:8476,localhost:8477 {flags} 1,2,1 1,1,1 1",
    ]


@pytest.mark.parametrize(
    ("model", "chips", "hosts", "settings", "bounds"),
    [
        (V4, 4, 1, {}, "2,2,1"),
        (V5E, 8, 1, {"TPU_HOST_BOUNDS": "1,1,1", "TPU_CHIPS_PER_HOST_BOUNDS": "2,4,1"}, "2,4,1"),
        (TPU7X, 8, 1, {}, "2,2,1,2"),
        (TPU7X, 8, 2, {"TPU_HOST_BOUNDS": "1,1,2", "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1"}, "2,2,2,2"),
    ],
)
@forked()
def test_each_rank_is_told_the_grid_of_the_slice(model, chips, hosts, settings, bounds):
    size, names = chips * hosts, ",".join(["127.0.0.1"] * hosts)
    place = {"RANK": str(size - 1), "WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(chips)}
    attach(model, chips, TPU_WORKER_HOSTNAMES=names, **settings, **place)
    tpu_plugin.TpuPlugin().configure_multiprocess(chips - 1, chips)
    assert os.environ["TPU_PROCESS_BOUNDS"] == bounds
    assert os.environ["TPU_CHIPS_PER_PROCESS_BOUNDS"].split(",") == ["1"] * len(bounds.split(","))
    assert (os.environ["CLOUD_TPU_TASK_ID"], tpu.num_available_devices()) == (str(size - 1), chips)


@forked()
def test_the_launches_on_the_hosts_of_a_slice_form_one_job(library):
    port = str(free_port())
    shape = {"TPU_HOST_BOUNDS": "2,1,1", "TPU_CHIPS_PER_HOST_BOUNDS": "1,2,1", "MOCK_CHIPS": "4"}
    attach(V5E, 2, library, TPU_WORKER_HOSTNAMES="127.0.0.1,127.0.0.2", MASTER_PORT=port, **shape)

    def on_host(index):
        os.environ["TPU_WORKER_ID"] = str(index)
        names = "CLOUD_TPU_TASK_ID", "LOCAL_RANK", "TPU_PROCESS_BOUNDS", "TPU_PROCESS_ADDRESSES"
        return launch_and_collect(*names)

    other = multiprocessing.get_context("fork").Process(target=on_host, args=(1,))
    other.start()
    addresses = "127.0.0.1:8476,127.0.0.1:8477,127.0.0.2:8476,127.0.0.2:8477"
    assert on_host(0) == [f"{rank} {rank % 2} 2,2,1 {addresses}" for rank in range(4)]
    other.join()
    assert other.exitcode == 0


@forked()
def test_a_tpu_is_the_default(library):
    attach(V5E, 4, library, PJRT_DEVICE="")
    assert (xr.device_type(), tpu.num_available_devices(), torch.xla.is_initialized()) == ("TPU", 4, False)
    assert (torch_xla.real_devices()[3], printed()) == ("TPU:3", "")


@forked()
def test_a_default_tpu_that_does_not_start_gives_way_but_one_that_was_asked_for_does_not(library):
    attach(V5E, 4, library)
    del os.environ["MOCK_CHIPS"]
    with pytest.raises(RuntimeError, match="cannot start"):
        torch_xla.device()
    del os.environ["PJRT_DEVICE"]
    assert (torch.ones(2, device="xla").sum().item(), xr.device_type()) == (2, "CPU")
    assert printed().count("Lazuli runs on the CPU, because the TPU did not start") == 1


@pytest.mark.parametrize(
    ("chips", "settings", "words"),
    [
        (0, {}, "set PJRT_DEVICE=CUDA"),
        (4, {}, "pip install libtpu"),
        (0, {"PJRT_DEVICE": "CPU"}, ""),
        (0, {"CUDA_VISIBLE_DEVICES": ""}, ""),
    ],
)
@forked()
def test_a_launch_on_the_cpu_mentions_an_idle_accelerator_once(chips, settings, words):
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    attach(V5E, chips, library="", **{"PJRT_DEVICE": ""} | settings)
    tpu_plugin.packaged_file = lambda package, name: ""  # Whatever is installed.
    cuda.DEVICE_FILES = Path.cwd()
    Path("nvidia0").touch()
    assert (xr.device_type(), printed()) == ("CPU", "")
    xmp.spawn(lambda rank: torch.ones(1, device="xla").item(), nprocs=2, start_method="fork")
    assert words in printed() and printed().count("\n") == bool(words)


@forked()
def test_the_type_of_a_plugin_that_is_given_by_its_path_is_known_before_it_starts():
    os.environ.update(PJRT_DEVICE="", PJRT_LIBRARY_PATH=cpu_library())
    assert (xr.device_type(), torch_xla.real_devices()[0]) == ("LIBRARY", "LIBRARY:0")


@forked()
def test_a_hybrid_mesh_follows_the_chips_coordinates(library):
    attach(V5E, 4, library)
    xr.use_spmd()
    assert xr.runtime_device_attributes("TPU:1")["coords"] == [0, 1, 0]
    assert xs.HybridMesh(ici_mesh_shape=(2, 2)).get_logical_mesh().tolist() == [[0, 2], [1, 3]]


@forked()
def test_spmd_says_what_is_missing_on_a_slice_whose_other_hosts_are_not_named(library):
    attach(V5E, 4, library, CLOUD_TPU_TASK_ID="0")
    assert xr.global_runtime_device_count() == 4
    with pytest.raises(ValueError, match="set TPU_WORKER_HOSTNAMES"):
        xr.use_spmd()
    assert not xr.is_spmd()


@forked()
def test_the_hosts_of_a_slice_launch_one_program_for_all_its_chips_on_the_plugins_own_links(library):
    def on_host(index):
        # The hosts' order is not that of their chips' ids.
        os.environ.update(TPU_WORKER_ID=str(index), CLOUD_TPU_TASK_ID=str(3 - index))
        xr.use_spmd()
        assert (xr.process_index(), xr.global_runtime_device_count()) == (index, 4)
        assert "TPU_VISIBLE_CHIPS" not in os.environ
        assert xr.global_runtime_device_attributes()[1]["coords"] == [1, 0, 0]
        mesh = xs.HybridMesh(ici_mesh_shape=(2, 2))
        assert mesh.get_logical_mesh().tolist() == [[3, 1], [2, 0]]
        # The mock gives every chip this host's data.
        assert xs.mark_sharding(torch.ones(2, 6).to("xla"), mesh, (0, 1)).sum().item() == 12
        assert launches(3 - index) == [4]

    attach(V5E, 4, library, TPU_WORKER_HOSTNAMES=",".join(["127.0.0.1"] * 4), MASTER_PORT=str(free_port()))
    torch.multiprocessing.start_processes(on_host, nprocs=4, start_method="fork")


@forked(CPU_NUM_DEVICES="2")
def test_a_mesh_spans_a_process_group_that_no_launcher_made():
    def join(rank):
        dist.init_process_group("xla", f"file://{Path.cwd()}/store", rank=rank, world_size=2)
        xr.use_spmd()
        assert xs.mark_sharding(torch.arange(4).to("xla"), xs.get_1d_mesh(), (0,)).sum().item() == 6
        dist.all_reduce(on_host := torch.tensor(rank + 1))
        assert on_host == 3
        with pytest.raises(NotImplementedError, match="pass a CPU tensor"):
            dist.all_reduce(torch.ones(1, device="xla"))

    torch.multiprocessing.start_processes(join, nprocs=2, start_method="fork")


def launches(rank):
    """The number of replicas of each program that has run since the last call."""
    torch_xla.sync(wait=True)
    counts = (path := Path(f"launches-{rank}")).read_text().split()
    path.unlink()
    return list(map(int, counts))


@forked(XLA_PERSISTENT_CACHE_PATH="cache")
def test_only_programs_with_collectives_are_for_every_replica(library):
    def run(rank):
        x = torch.tensor([1.0, 2]).to("xla")
        # In turn, so that the second finds the first one's program in the cache, and moves it to its own chip.
        assert xmp.MpSerialExecutor().run(lambda: (x + 1).tolist()) == [2, 3]
        assert xm.mesh_reduce("compiles", met.counter_value("UncachedCompile") or 0, sum) == 1
        assert (xm.all_reduce("sum", x).tolist(), launches(rank)) == ([2, 4], [1, 2])

    attach(V5E, 2, library)
    torch_xla.launch(run, start_method="fork")


@forked()
def test_a_groups_first_collective_begins_a_program(library):
    def run(rank):
        x, halves = torch.ones(1).to("xla"), [[0, 1], [2, 3]]
        for expected in ([4, 4], [4]):
            total = xm.all_reduce("sum", xm.all_reduce("sum", x), groups=halves)
            assert (total.item(), launches(rank)) == (8, expected)

    attach(V5E, 4, library)
    torch_xla.launch(run, start_method="fork")


@forked()
def test_every_rank_may_send_before_it_receives(library):
    def run(rank):
        dist.init_process_group("xla", init_method="xla://")
        own, other = torch.full([2], rank).to("xla") * 2, 1 - rank
        xm.send(own, channel_id=rank)
        dist.send(own + 1, other)
        dist.recv(second := torch.empty_like(own), other)
        first = xm.recv(torch.empty_like(own), channel_id=other)
        assert (first.tolist(), second.tolist()) == ([2 * other] * 2, [2 * other + 1] * 2)
        assert (set(launches(rank)), met.counter_value("PointToPointThroughHost")) == ({1}, 4)

    attach(V5E, 2, library)
    torch_xla.launch(run, start_method="fork")


@forked(XLA_PERSISTENT_CACHE_PATH="cache")
def test_the_cache_keeps_programs_apart_by_the_flags_that_the_plugin_reads(library):
    def run(_, settings, is_hit):
        os.environ.update(settings)
        assert (torch.ones(2).to("xla") + 1).tolist() == [2, 2]
        assert bool(met.counter_value("PersistentCacheHit")) == is_hit

    attach(V5E, 1, library)
    changes = [{"LIBTPU_INIT_ARGS": "--a"}, {"TPU_MEGACORE": "megacore_dense"}, {"TPU_CC_FLAGS": "-O1"}]
    for case in [({}, False), *((change, False) for change in changes), ({"TPU_NAME": "other"}, True)]:
        torch.multiprocessing.start_processes(run, case, start_method="fork")


@forked()
def test_a_launch_that_cannot_work_says_why(library):
    attach(V4, 1, library)
    with pytest.raises(RuntimeError, match="2 ranks need a TPU chip each, but 1 are visible"):
        xmp.spawn(lambda rank: torch_xla.device(), nprocs=2, start_method="fork")
    os.environ["TPU_WORKER_HOSTNAMES"] = "127.0.0.1,127.0.0.2"
    with pytest.raises(ValueError, match="TPU_WORKER_ID must say which of the 2 hosts"):
        torch_xla.launch(print)
    os.environ["TPU_VISIBLE_CHIPS"] = "all"
    with pytest.raises(ValueError, match="TPU_VISIBLE_CHIPS must list chips"):
        torch_xla.launch(print)
