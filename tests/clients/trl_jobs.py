"""Small runs of TRL's trainers, on whichever device Accelerate chooses. It needs no `torch_xla`."""

import json
import sys
from unittest import mock

import datasets
import peft
import torch
import trl
from tiny_models import ROWS, WORDS, llama, texts, tokenizer


def lora():
    return peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")


def _arguments(kind, ranks=1, **options):
    """Each step has all the rows, so that their order does not matter."""
    common = {"max_steps": 3, "logging_steps": 1, "learning_rate": 1e-2, "bf16": False, "optim": "sgd"}
    quiet = {"output_dir": "run", "save_strategy": "no", "disable_tqdm": True}
    return kind(**{"per_device_train_batch_size": ROWS // ranks, **common, **quiet, **options})


def sft(adapter=False, **options):
    rows = datasets.Dataset.from_dict({"prompt": texts(0), "completion": texts(1)})
    arguments = _arguments(trl.SFTConfig, **options)
    model = peft.get_peft_model(llama(), lora()) if adapter else llama()
    return trl.SFTTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer())


def dpo(adapter=False, **options):
    rows = datasets.Dataset.from_dict({"prompt": texts(0), "chosen": texts(1), "rejected": texts(2)})
    arguments = _arguments(trl.DPOConfig, **options)
    models = (peft.get_peft_model(llama(), lora()), None) if adapter else (llama(), llama())
    return trl.DPOTrainer(*models, arguments, train_dataset=rows, processing_class=tokenizer())


def grpo(adapter=False, **options):
    def long_words(completions, **_):
        return [float(len(text)) for text in completions]

    rows = datasets.Dataset.from_dict({"prompt": texts(0)[:2]})
    arguments = _arguments(
        trl.GRPOConfig, num_generations=4, max_completion_length=4, shuffle_dataset=False, **options
    )
    model = peft.get_peft_model(llama(), lora()) if adapter else llama()
    return trl.GRPOTrainer(model, long_words, arguments, train_dataset=rows, processing_class=tokenizer())


def outcome(job, **options):
    """What the run logged, and how far each weight moved."""
    trainer = job(**options)
    before = {
        name: x.detach().cpu().clone() for name, x in trainer.model.named_parameters() if x.requires_grad
    }
    noise = torch.Generator().manual_seed(0)

    def sample(probabilities, num_samples):
        """With the same random numbers on any device and any number of ranks."""
        own = torch.rand(ROWS, WORDS, generator=noise).split(len(probabilities))[trainer.args.process_index]
        return (probabilities / -own.log().to(probabilities.device)).argmax(-1, keepdim=True)

    with mock.patch("torch.multinomial", sample):
        trainer.train()
    logs = [
        # DPO's first rewards are zero but for rounding, so which of two is larger means nothing.
        {
            name: float(value)
            for name, value in entry.items()
            if "time" not in name and name != "rewards/accuracies"
        }
        for entry in trainer.state.log_history[:-1]
    ]
    after = trainer.model.state_dict()
    return {"logs": logs, "moves": {name: after[name].cpu() - value for name, value in before.items()}}


if __name__ == "__main__":
    job, options = json.loads(sys.argv[1])
    torch.save(outcome(globals()[job], use_cpu=True, **options), "outcome.pt")
