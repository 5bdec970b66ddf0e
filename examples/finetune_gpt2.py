"""Fine-tunes DistilGPT2 on a text file with Transformers' `Trainer`.

    python examples/finetune_gpt2.py book.txt

`Trainer` chooses the xla device because `torch_xla` is installed, so nothing here mentions it. For two processes, start
it with `torchrun --nproc-per-node 2` in place of `python`.
"""

import argparse
import sys
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedTokenizerBase,
    Trainer,
    TrainingArguments,
)

from torch_xla.demo.text_file import UnusableText, read_text

Rows = list[dict[str, torch.Tensor]]


def load_rows(path: Path, tokenizer: PreTrainedTokenizerBase, length: int) -> tuple[Rows, Rows]:
    """Returns rows to train on and rows to evaluate on. All have one length, so that every step is one program."""
    tokens = torch.tensor(tokenizer(read_text(path), verbose=False)["input_ids"])
    if len(tokens) < 2 * length:
        raise UnusableText(f"{path} is too short: it has {len(tokens)} tokens, and needs {2 * length}.")
    rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, length, length)]
    held_out = min(32, max(1, len(rows) // 10))
    return rows[:-held_out], rows[-held_out:]


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes a language model on a text file.")
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--output", default="finetuned", help="the folder for the result")
    parser.add_argument("--steps", type=positive, default=50)
    parser.add_argument("--batch", type=positive, default=4, help="rows for each process")
    parser.add_argument("--length", type=positive, default=64, help="tokens in a row")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if not 2 <= options.length <= tokenizer.model_max_length:
        parser.error(f"--length must be from 2 to {tokenizer.model_max_length}")
    try:
        training_rows, evaluation_rows = load_rows(options.text, tokenizer, options.length)
    except UnusableText as error:
        sys.exit(str(error))

    arguments = TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        per_device_eval_batch_size=options.batch,
        logging_steps=10,
        save_strategy="no",
    )
    model = AutoModelForCausalLM.from_pretrained(options.model)
    trainer = Trainer(model, arguments, train_dataset=training_rows, processing_class=tokenizer)
    before = trainer.evaluate(evaluation_rows)["eval_loss"]  # type: ignore[arg-type]
    trainer.train()
    after = trainer.evaluate(evaluation_rows)["eval_loss"]  # type: ignore[arg-type]
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"Held-out loss on {arguments.device}: {before:.3f} before, {after:.3f} after.")
        print(f"Saved in {options.output}.")


if __name__ == "__main__":
    main()
