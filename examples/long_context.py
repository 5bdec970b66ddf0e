"""Fine-tunes a Llama-style model on long rows of a text file.

    python examples/long_context.py book.txt --length 8192

Attention takes memory that is linear in the length by itself. Each layer is also checkpointed, and its input waits in
the host's memory for the backward pass, as does the optimizer's state. With `--plan` nothing is trained: it prints what
a step would need on an H100.
"""

import argparse
import sys
from pathlib import Path

import torch
from finetune_gpt2 import load_rows, positive
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_xla
from torch_xla.demo.text_file import UnusableText
from torch_xla.experimental.offloading import offload_optimizer_state


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes a language model on long rows of a text file.")
    parser.add_argument("text", type=Path)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="on the Hub, or a folder"
    )
    parser.add_argument("--output", default="finetuned", help="the folder for the result")
    parser.add_argument("--steps", type=positive, default=10)
    parser.add_argument("--length", type=positive, default=4096, help="tokens in a row")
    parser.add_argument("--rate", type=float, default=1e-4, help="the learning rate")
    parser.add_argument("--plan", action="store_true", help="compile a step for an H100, and stop")
    options = parser.parse_args()
    if options.length < 2:
        parser.error("--length must be at least 2")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    try:
        training_rows, held_out_rows = load_rows(options.text, tokenizer, options.length)
    except UnusableText as error:
        sys.exit(str(error))
    device = torch_xla.device()
    model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.activation_checkpointing_enable()  # type: ignore[operator]
    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), options.rate)
    offload_optimizer_state(optimizer)

    def loss_of(row: dict[str, torch.Tensor]) -> torch.Tensor:
        tokens = row["input_ids"][None].to(device)
        with torch.autocast("xla"):
            loss: torch.Tensor = model(tokens, labels=tokens, use_cache=False).loss
        return loss

    def step(row: dict[str, torch.Tensor]) -> torch.Tensor:
        with torch.autograd.graph.save_on_cpu():
            loss = loss_of(row)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def held_out_loss() -> float:
        with torch.no_grad():
            return loss_of(held_out_rows[0]).item()

    if options.plan:
        print(torch_xla.plan(step, training_rows[0]))
        return
    before = held_out_loss()
    for number in range(options.steps):
        print(
            f"Step {number + 1}: loss {step(training_rows[number % len(training_rows)]).item():.3f}",
            flush=True,
        )
    print(f"Held-out loss over {options.length} tokens: {before:.3f} before, {held_out_loss():.3f} after.")
    model.cpu().save_pretrained(options.output)  # type: ignore[operator]
    tokenizer.save_pretrained(options.output)
    print(f"Saved in {options.output}.")


if __name__ == "__main__":
    main()
