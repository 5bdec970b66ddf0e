"""XLA_FLAGS and Lazuli's own compile options both hold."""

import pytest
from support import run_python


def options_seen(folder, flags):
    run_python(
        "import torch, torch_xla; (torch.ones(3).to('xla') * 2).cpu()",
        LAZULI_COMPILE="always",
        XLA_FLAGS=flags,
    )
    return max(folder.glob("*.debug_options")).read_text()


@pytest.mark.parametrize("is_in_file", [False, True])
def test_passes_that_the_user_disables_are_joined_with_ours(is_in_file, tmp_path):
    flags = (
        f' --xla_dump_to={tmp_path}\n--xla_disable_hlo_passes="algsimp,cse" --xla_cpu_prefer_vector_width=128'
    )
    (tmp_path / "flags.txt").write_text(flags)
    options = options_seen(tmp_path, str(tmp_path / "flags.txt") if is_in_file else flags)
    for name in ("algsimp", "cse", "cse_barrier_expander"):
        assert f'xla_disable_hlo_passes: "{name}"' in options
    assert "xla_cpu_prefer_vector_width: 128" in options
