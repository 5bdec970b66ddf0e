"""Threads follow the cores, and more devices than cores still finish their programs."""

import plugin_under_test
import pytest
from support import run_python


@pytest.mark.skipif(plugin_under_test.DEVICE != "CPU", reason="only the CPU's devices share threads")
def test_devices_that_wait_in_collectives_leave_threads_for_the_others(tmp_path):
    done = run_python(
        """
        import os, pathlib
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        import torch, torch_xla, torch_xla.distributed.spmd as xs

        torch_xla.runtime.use_spmd()
        shapes = (64, 64), (64, 64), (64, 5, 6, 8), (5, 2, 3, 3)
        left, right, images, filters = (torch.ones(shape).to("xla") for shape in shapes)
        xs.mark_sharding(left, xs.get_1d_mesh("x"), (None, "x"))
        xs.mark_sharding(right, xs.get_1d_mesh("x"), ("x", None))
        for _ in range(100):
            # A convolution hands the rest of the program to the pool's threads.
            scale = torch.conv_transpose2d(images, filters, padding=2, dilation=2).amax()
            assert (((left * scale) @ right).softmax(0).sum(0) @ right).sum().item() == 64 * 64
        print(sum("Eigen" in path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")))
        """,
        CPU_NUM_DEVICES="4",
        XLA_FLAGS=f"--xla_dump_to={tmp_path}",
    )
    assert done.stdout.split() == ["8"]
    (program,) = tmp_path.glob("*cpu_after_optimizations.txt")
    assert "all-reduce" in program.read_text()
    assert "xnn_fusion" not in program.read_text()


@pytest.mark.skipif(plugin_under_test.DEVICE != "CPU", reason="only the CPU's devices share threads")
def test_the_pool_has_a_thread_for_each_core_of_the_affinity_mask():
    done = run_python(
        """
        import os, pathlib
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
        import torch, torch_xla

        x = torch.ones(512, 512).to("xla")
        assert (x @ x)[0, 0].item() == 512
        print(sum("Eigen" in path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")))
        """,
        LAZULI_COMPILE="always",
    )
    assert done.stdout.split() == ["1"]
