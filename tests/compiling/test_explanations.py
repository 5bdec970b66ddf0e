"""The user is told why something compiles, and can see what."""

import inspect
import re

import pytest
import torch
from support import run_python

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.debug.profiler as xp


@pytest.fixture
def said(monkeypatch, capsys):
    monkeypatch.setenv("PT_XLA_DEBUG", "1")
    return lambda: capsys.readouterr().err


@pytest.fixture
def setting(monkeypatch):
    """Each flush reads the variables."""

    def set_now(name, value):
        monkeypatch.setenv(name, value)
        torch_xla.device(), torch_xla.sync()

    yield set_now
    monkeypatch.undo()
    torch_xla.sync()


def this_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


def test_a_recompile_names_the_line_and_the_shape_that_changed(said):
    weight = torch.ones(8, 1).to("xla")
    for length in (127, 128):
        said()
        _result = weight.cosh() * torch.ones(8, length).to("xla")
        _, line = torch_xla.sync(), this_line()
    text = said()
    assert line in text and "input 1 was [8, 127], is now [8, 128]" in text


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (lambda x: x.sinh().flip(0), lambda x: x.sinh().flip(1), r"had dims=\[0\], and now has dims=\[1\]"),
        (lambda x: x.asinh().cos(), lambda x: x.asinh().tan(), "operator 1 was aten::cos, is now aten::tan"),
    ],
)
def test_a_recompile_names_the_operator_that_changed(said, first, second, words):
    for function in (first, second):
        _result = function(torch.ones(3, 37).to("xla"))
        torch_xla.sync()
    assert re.search(words, said())


def test_an_unplanned_flush_names_its_line_and_cause(said):
    x = torch.ones(4).to("xla")
    _, line = (x + 1).sum().item(), this_line()
    assert re.search(f"{re.escape(line)} in .*unplanned flush.*a value is read", said())
    (x + 1).histogram(2)
    assert "aten::histogram runs on the CPU" in said()


@pytest.mark.slow
def test_a_run_that_keeps_compiling_warns_once():
    program = """
        import warnings, torch, torch_xla
        warnings.simplefilter("always")
        for rank in range(1, 30):  # No bucket serves two ranks.
            torch.ones([1] * rank, device="xla").cpu()
    """
    assert run_python(program, LAZULI_COMPILE="always").stderr.count("PT_XLA_DEBUG=1") == 1


@pytest.mark.parametrize(
    ("form", "words"), [("text", "aten::erf("), ("hlo", "HloModule"), ("stablehlo", "func.func")]
)
def test_graphs_are_saved(tmp_path, setting, form, words):
    setting("XLA_SAVE_TENSORS_FILE", str(tmp_path / "graphs"))
    setting("XLA_SAVE_TENSORS_FMT", form)
    _result = torch.ones(2).to("xla").erf()
    _, line = torch_xla.sync(), this_line()
    text = (tmp_path / "graphs.0").read_text()
    assert words in text and line in text


def test_a_file_that_cannot_be_written_loses_no_work(tmp_path, setting):
    setting("XLA_SAVE_TENSORS_FILE", str(tmp_path / "absent" / "graphs"))
    with pytest.warns(UserWarning, match="cannot write"):
        assert (torch.ones(()).to("xla") + 1).item() == 2


def test_operators_know_their_lines_and_scopes(setting):
    setting("XLA_IR_DEBUG", "1")
    with xp.Trace("block"):
        result, line = torch.ones(2).to("xla").erf(), this_line()
    text = torch_xla._XLAC._get_xla_tensors_text([result])
    assert line in text and "scope=block" in text and line not in xm.get_stablehlo([result])


def test_a_scope_stays_text_in_a_program(setting):
    setting("XLA_HLO_DEBUG", "1")
    with xp.Trace('a "quoted"\\\n) naïve scope'):
        result = torch.zeros(41).to("xla").erf()
    assert __file__ in xm.get_stablehlo([result])
    assert not result.cpu().any()


def test_each_step_appends_its_metrics(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_METRICS_FILE", str(tmp_path / "metrics"))
    for _ in range(2):
        _result = torch.ones(2, device="xla") + 1
        torch_xla.sync(wait=True)
    assert (tmp_path / "metrics").read_text().count("Metric: ExecuteTime") == 2
    assert "Counter: MarkStep" in met.metrics_report()
