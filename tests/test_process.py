"""Importing, interrupting, forking and exiting."""

import subprocess

import pytest
from support import environment, python_command, run_python

# Each leaves seconds of work pending, and `finish()` checks its result.
LONG_COMPILE = """
        x = torch.ones(3).to("xla")
        for i in range(700):
            x = (x * 0.5 + 0.5).abs()
        finish = lambda: x.tolist() == [1, 1, 1]
"""
LONG_RUN = """
        def power(x):
            for _ in range(4):
                x = (x @ x).relu()
            torch_xla.sync()
            return x
        x = power(torch.eye(2000).to("xla").clone())
        torch_xla.sync(wait=True)
        x = power(x)
        finish = lambda: x.cpu().trace() == 2000
"""


def test_importing_prints_nothing_and_starts_nothing():
    done = run_python("""
        import os, sys, torch
        sys.addaudithook(lambda event, _: event.startswith(("socket.", "subprocess.")) and os._exit(3))
        threads = len(os.listdir("/proc/self/task"))
        import torch_xla, torch_xla.core.xla_model as xm, torch_xla.debug.metrics as met
        torch.manual_seed(1)
        torch_xla.sync()
        assert (torch_xla.runtime.device_type(), xm.get_rng_state(), met.counter_names()) == ("CPU", 1, ["MarkStep"])
        assert len(os.listdir("/proc/self/task")) == threads
        assert "xla_cpu_pjrt" not in open("/proc/self/maps").read()
    """)
    assert done.stdout + done.stderr == ""


def test_computing_prints_nothing():
    done = run_python("import torch, torch_xla; torch.ones(2, device='xla').sum().item()")
    assert done.stdout + done.stderr == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("work", "metric"),
    [(LONG_COMPILE, "CompileTime"), (LONG_RUN, "TransferFromDeviceTime")],
    ids=["compile", "wait"],
)
def test_ctrl_c_interrupts_and_loses_nothing(work, metric):
    run_python(
        f"""
        import os, signal, threading, torch, torch_xla, torch_xla.debug.metrics as met
        signal.signal(signal.SIGINT, signal.default_int_handler)
        {work}
        threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            finish()
        except KeyboardInterrupt:
            assert met.metric_data({metric!r}) is None, "the signal was seen only after the work"
        else:
            raise AssertionError("not interrupted")
        assert finish()
    """,
        LAZULI_COMPILE="always",
    )


@pytest.mark.parametrize("work", [LONG_COMPILE, LONG_RUN], ids=["compile", "run"])
def test_exit_is_clean_with_work_in_flight(work):
    code = f"""
        import sys, threading, time, torch, torch_xla
        {work}
        threading.Thread(target=torch_xla.sync, args=(True,), daemon=True).start()
        time.sleep(0.05)
        print("bye")
        sys.exit(7)
    """
    done = subprocess.run(
        python_command(code), env=environment(), capture_output=True, text=True, timeout=600
    )
    assert (done.returncode, done.stdout, done.stderr) == (7, "bye\n", "")


def test_a_child_forked_after_the_start_is_refused_rather_than_hung():
    run_python("""
        import os, torch, torch_xla
        x = torch.ones(2, device="xla") + 1
        if (child := os.fork()) == 0:
            try:
                x.cpu()
            except RuntimeError as error:
                os._exit(0 if "forked" in str(error) else 1)
            os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert x.tolist() == [2, 2]
    """)
