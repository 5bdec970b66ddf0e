import re
import subprocess
import sys

import pytest
from support import environment

from torch_xla.demo import text_file
from torch_xla.demo.text_file import UnusableText, read_text
from torch_xla.demo.training import load_text

TEXT = "Le café était fermé.\nÇa ne fait rien.\n" * 20


def run_demo(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "torch_xla.demo", *arguments],
        cwd="/",
        env=environment(),
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "latin-1"]
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "text"
    path.write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(path) == TEXT


@pytest.mark.parametrize("position", [0, 7, 8, len(TEXT)])
@pytest.mark.parametrize("text", [TEXT, "The quick brown fox jumps.\n" * 30], ids=["French", "ASCII"])
def test_a_stray_nul_does_not_change_the_encoding(tmp_path, text, position):
    (tmp_path / "text").write_text(text[:position] + "\0" + text[position:], encoding="utf-8")
    assert read_text(tmp_path / "text") == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32"])
def test_a_character_cut_by_the_size_limit_does_not_change_the_encoding(tmp_path, monkeypatch, encoding):
    (tmp_path / "text").write_text(TEXT, encoding=encoding)
    for limit in range(500, 540):
        monkeypatch.setattr(text_file, "MAX_BYTES", limit)
        text = read_text(tmp_path / "text")
        assert len(text) > 100 and TEXT.startswith(text)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n", "is empty"),
        (b"hello", "too short"),
        pytest.param(bytes(range(256)) * 9, "not a text", id="binary"),
    ],
)
def test_an_unusable_file_is_named_with_its_fault(tmp_path, contents, message):
    (tmp_path / "bad.txt").write_bytes(contents)
    with pytest.raises(UnusableText, match=rf"bad\.txt.*{message}"):
        load_text(tmp_path / "bad.txt")


def test_a_missing_file_gets_one_line_and_no_traceback(tmp_path):
    done = run_demo(tmp_path / "nothing.txt")
    assert done.returncode == 1
    assert done.stderr == f"Cannot read {tmp_path / 'nothing.txt'}: No such file or directory.\n"


def test_the_demo_learns_with_two_compiles_and_no_fallback():
    done = run_demo("--steps", "16")
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert losses[-1] < losses[0] - 1
    assert "Compiles: 2\nOperators that fell back to the CPU: none\nStep time:" in done.stdout
