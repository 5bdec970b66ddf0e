import os
import socket
from pathlib import Path

import pytest
from forked import SERVING, forked, run_program

if SERVING:
    import accelerate
    import accelerate_job

JOB = Path(__file__).with_name("accelerate_job.py")
ALL_PACKAGED = {"PACKAGED_SCRIPTS": "ops sync script"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def assert_every_rank_passed(folder, size, device_type):
    passed = {path.name for path in Path(folder).glob("passed-*")}
    assert passed == {f"passed-{rank}-of-{size}-on-{device_type}" for rank in range(size)}


def run_job(folder, *launcher, **settings):
    run_program(["-m", *launcher, JOB], folder, **ALL_PACKAGED, **settings)


@pytest.mark.parametrize(
    "size", [pytest.param(1, marks=pytest.mark.slow), 2, pytest.param(8, marks=pytest.mark.slow)]
)
@forked(KAGGLE_KERNEL_RUN_TYPE="Batch", PJRT_DEVICE="TPU", **ALL_PACKAGED)
def test_a_job_from_a_tpu_notebook(size):
    os.environ["LAZULI_EMULATE_TPU"] = str(size)
    accelerate.notebook_launcher(accelerate_job.main)
    assert_every_rank_passed(".", size, "TPU")


@pytest.mark.slow
@forked(**ALL_PACKAGED)
def test_a_job_from_an_ordinary_notebook():
    accelerate.notebook_launcher(accelerate_job.main, num_processes=2, use_port=str(free_port()))
    assert_every_rank_passed(".", 2, "CPU")


@pytest.mark.slow
@pytest.mark.parametrize(("size", "device_type"), [(1, "CPU"), (2, "CPU"), (8, "TPU")])
def test_a_job_from_accelerate_launch(tmp_path, size, device_type):
    count = {"LAZULI_EMULATE_TPU" if device_type == "TPU" else "CPU_NUM_DEVICES": str(size)}
    run_job(tmp_path, "accelerate.commands.launch", "--tpu", "--main_training_function=main", **count)
    assert_every_rank_passed(tmp_path, size, device_type)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2, 8])
def test_a_job_from_torchrun(tmp_path, size):
    options = f"--nproc-per-node={size}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    run_job(tmp_path, "torch.distributed.run", *options)
    assert_every_rank_passed(tmp_path, size, "CPU")
