import re
from pathlib import Path

import pytest
import tiny_models
from forked import run_program

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.slow


def test_fine_tuning_distilgpt2_lowers_the_held_out_loss(tmp_path):
    sentences = (f"Café number {i} shuts at {i % 12 + 1} and smells of mice.\r\n" for i in range(60))
    (tmp_path / "my book.txt").write_text("".join(sentences), encoding="utf-16", newline="")
    script = EXAMPLES / "finetune_gpt2.py"
    output = run_program([script, "my book.txt", "--steps=5", "--length=32", "--batch=2"], tmp_path)
    before, after = map(float, re.search(r"loss on xla:0: (\S+) before, (\S+) after", output).groups())
    assert after < before - 0.3
    assert {"model.safetensors", "tokenizer.json"} <= {
        path.name for path in (tmp_path / "finetuned").iterdir()
    }


def test_fine_tuning_on_long_rows_lowers_the_held_out_loss(tmp_path):
    for part in tiny_models.llama(), tiny_models.tokenizer():
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "book.txt").write_text(" ".join(f"w{2 + i % 7}" for i in range(7000)))
    options = ["--model=model", "--steps=6", "--length=2100", "--rate=0.01"]
    output = run_program([EXAMPLES / "long_context.py", "book.txt", *options], tmp_path)
    before, after = map(float, re.search(r"over 2100 tokens: (\S+) before, (\S+) after", output).groups())
    assert after < before - 0.3 and (tmp_path / "finetuned" / "model.safetensors").exists()


def test_the_lightning_module_learns_on_8_emulated_cores(tmp_path):
    output = run_program([EXAMPLES / "lightning_on_8_cores.py"], tmp_path, LAZULI_EMULATE_TPU="8")
    assert float(re.search(r"Accuracy on 8 cores: (\S+)", output)[1]) > 0.9


@pytest.mark.parametrize(
    ("size", "launcher"),
    [(1, []), (2, ["-m", "accelerate.commands.launch", "--tpu", "--main_training_function=main"])],
)
def test_the_accelerate_loop_learns(tmp_path, size, launcher):
    output = run_program([*launcher, EXAMPLES / "accelerate_loop.py"], tmp_path, CPU_NUM_DEVICES=str(size))
    assert float(re.search(rf"Accuracy on {size} x xla:0: (\S+)", output)[1]) > 0.9
