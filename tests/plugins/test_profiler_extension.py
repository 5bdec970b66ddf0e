"""A plugin's own profile, in the forms of a GPU's and a TPU's, is attributed to operators and modules."""

import absent_gpu
import pytest
import stand_in
from support import run_python

PROLOGUE = """
import ctypes, os, pathlib, re, time, warnings
import pytest, torch, torch_xla
from jaxlib._profile_data import ProfileData
from torch.profiler import profile

controls = ctypes.CDLL(os.environ["PJRT_LIBRARY_PATH"])
model, x = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False)).to("xla"), torch.ones(4, 8).to("xla")
"""

# The instruction `NAME` runs for 7 microseconds.
LIKE_A_GPU = """
    name: "/device:GPU:0"
    lines { name: "Stream #13(Compute)" timestamp_ns: START
      events { metadata_id: 1 duration_ps: 7000000 stats { metadata_id: 1 ref_value: 2 } } }
    event_metadata { key: 1 value { id: 1 name: "sgemm_128x64_nn" } }
    stat_metadata { key: 1 value { id: 1 name: "hlo_op" } }
    stat_metadata { key: 2 value { id: 2 name: "NAME" } }
"""
LIKE_A_TPU = """
    name: "/device:TPU:0"
    lines { name: "XLA Modules" timestamp_ns: START events { metadata_id: 2 duration_ps: 9000000 } }
    lines { name: "XLA Ops" timestamp_ns: START events { metadata_id: 1 duration_ps: 7000000 } }
    event_metadata { key: 1 value { id: 1 name: "%NAME = f32[4,8]{1,0} dot(%a, %b)" } }
    event_metadata { key: 2 value { id: 2 name: "main" } }
"""


@pytest.mark.parametrize("plane", [LIKE_A_GPU, LIKE_A_TPU], ids=["gpu", "tpu"])
def test_a_plugins_events_are_the_operators_device_time(plane, tmp_path):
    program = f"""
with profile() as profiler:
    y = model(x)
    start = time.time_ns()
    torch_xla.sync(wait=True)
    (dump,) = pathlib.Path({str(tmp_path)!r}).glob("*cpu_after_optimizations.txt")
    name = re.search(r"%(\\S+) = \\S+ dot\\(", dump.read_text())[1]
    plane = {plane!r}.replace("START", str(start)).replace("NAME", name)
    space = ProfileData.text_proto_to_serialized_xspace("planes {{" + plane + "}}")
    controls.strict_set_profile(space, len(space))
times = {{row.key: row.device_time_total for row in profiler.key_averages()}}
assert [times[key] for key in ("aten::linear", "XLA aten::mm", "nn.Module: Sequential.0")] == [7, 7, 7], times
"""
    run_python(PROLOGUE + program, XLA_FLAGS=f"--xla_dump_to={tmp_path}", **stand_in.settings())


def test_a_profiler_that_fails_gives_a_warning_and_leaves_the_rest_of_the_profile():
    program = """
for is_taken, space, cause in (True, b"", "another tool has"), (False, b"\\x0a\\x7f", ""):
    controls.strict_take_profiler(is_taken)
    controls.strict_set_profile(space, len(space))
    with pytest.warns(UserWarning, match=f"lacks the device's operators.*{cause}"):
        with profile() as profiler:
            assert model(x).cpu().shape == (4, 8)
        torch_xla.sync()
    assert "aten::linear" in profiler.key_averages().table()
"""
    run_python(PROLOGUE + program, **stand_in.settings())


def test_the_cuda_plugins_own_profiler_starts_stops_and_gives_a_profile_that_can_be_read():
    program = """
warnings.filterwarnings("error", ".*lacks the device's operators")
for _ in range(2):
    with profile() as profiler:
        assert model(x).cpu().shape == (4, 8)
    torch_xla.sync()
    assert "aten::linear" in profiler.key_averages().table()
"""
    (plugin,) = absent_gpu.FOLDER.rglob("xla_cuda_plugin.so")
    run_python(PROLOGUE + program, STRICT_PROFILER_FROM=str(plugin), **stand_in.settings())
