"""The table of patches is complete, and a job that stays off the device does not feel them."""

import importlib
import json
import sys
from pathlib import Path

import pytest
import torch
from support import run_python

from torch_xla._internal.patches.kinds import WrapIfImported


def output_of(script):
    path = str(Path(__file__).with_name(script))
    return json.loads(run_python(f"import runpy; runpy.run_path({path!r}, run_name='__main__')").stdout)


def test_each_stage_changes_just_what_the_table_lists_for_it():
    report = output_of("find_changes.py")
    assert {"IMPORT", "FIRST_USE", "public modules"} < report.keys()
    assert report == {stage: {"unlisted": [], "not made": []} for stage in report}


@pytest.mark.slow
def test_work_on_the_cpu_runs_as_without_the_import():
    without, imported, in_use = output_of("cpu_job.py")
    assert imported == without
    # By then the message lists xla too, and our wrappers are among the frames.
    differing = {name for name in without if in_use[name] != without[name]}
    assert differing == {"refusal_of_a_capturable_optimizer", "frames_around_a_checkpoint"}
    failed = {name for name, (result, _) in without.items() if isinstance(result, str)}
    # From 2.14, PyTorch cannot script its own Adam.
    unscriptable = {"scripted_optimizer"} if torch.__version__ >= "2.14" else set()
    assert failed == {"refusal_of_a_capturable_optimizer", "storage_on_no_device", *unscriptable}


@pytest.mark.slow
def test_every_module_of_pytorch_imports_in_any_order():
    failures = output_of("import_torch.py")
    # Those need packages that are not installed, such as Triton.
    assert set(failures["without"].values()) <= {"ModuleNotFoundError", "ImportError"}
    assert failures == dict.fromkeys(failures, failures["without"])


@pytest.mark.slow
def test_the_first_use_may_come_inside_what_is_patched_for_it():
    run_python("""
        import torch, torch_xla
        from torch.utils.checkpoint import checkpoint
        from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

        x = torch.ones(3, requires_grad=True)
        with torch.random.fork_rng():
            checkpoint(lambda x: (x.to("xla") * 3).square().sum(), x, use_reentrant=True).backward()
            inside = torch.rand(3, device="xla")
        assert x.grad.tolist() == [18, 18, 18] and torch.equal(inside, torch.rand(3, device="xla"))
        assert "xla" in _get_fused_kernels_supported_devices()
    """)


def test_a_bare_import_brings_the_process_group_and_the_quantized_operators():
    run_python("""
        import sys, torch, torch_xla
        import torch.distributed as dist

        assert "torch._dynamo" not in sys.modules
        dist.init_process_group("xla", init_method="xla://")
        x = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device="xla")
        dist.all_reduce(x)
        scales, zeros = torch.tensor([0.5, 1.0]), torch.tensor([0, 1])
        quantized = torch.ops.quantized_decomposed.quantize_per_channel(x, scales, zeros, 0, -128, 127, torch.int8)
        assert quantized.tolist() == [[2, 4], [4, 5]]
    """)


@pytest.mark.slow
def test_a_compiled_function_may_be_the_first_use():
    run_python("""
        import torch, torch_xla
        from torch.utils.checkpoint import checkpoint

        @torch.compile(backend="aot_eager", fullgraph=True)
        def loss(x):
            return checkpoint(lambda y: (y * torch.rand_like(y)).sum(), x.to("xla"), use_reentrant=False)

        x = torch.ones(3, requires_grad=True)
        total = loss(x)
        total.backward()
        torch.testing.assert_close(x.grad.sum(), total.cpu())
    """)


def test_a_patch_waits_for_its_module_and_spares_a_version_without_the_target(tmp_path, monkeypatch):
    (tmp_path / "some_library").mkdir()
    (tmp_path / "some_library" / "part.py").write_text("def answer(): return 1")
    monkeypatch.syspath_prepend(tmp_path)
    targets = "some_library.part:gone", "some_library.part:answer"
    WrapIfImported(
        targets=targets, after="some_library.part", wrapper=lambda call: call() + 1, why=""
    ).apply()
    assert "some_library" not in sys.modules
    assert importlib.import_module("some_library.part").answer() == 2


def test_hugging_faces_kernels_leave_a_model_on_the_device_as_it_is(device):
    import kernels

    layer = torch.nn.Identity()
    layer.weight = torch.nn.Parameter(torch.ones(1, device=device))
    assert kernels.kernelize(layer, mode=kernels.Mode.TRAINING) is layer
