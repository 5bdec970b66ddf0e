import json
from pathlib import Path

import pytest
import torch
from comparing import AS_PLAIN_SGD, assert_trains_as_on_the_cpu, train
from forked import SERVING, forked

import torch_xla

if SERVING:
    import peft
    import transformers
    from tiny_models import ROWS, llama, tokens

PACKAGES, SHARE_IMPORTS = "finetuning", True
slow = pytest.mark.slow
LAYERS = {"target_modules": ["q_proj", "v_proj", "down_proj"]}
METHODS = [
    ("LoraConfig", {**LAYERS, "r": 2}),
    ("LoraConfig", {**LAYERS, "r": 2, "use_dora": True}),
    ("LoraConfig", {"target_modules": ["embed_tokens"], "r": 2, "modules_to_save": ["lm_head"]}),
    ("IA3Config", {**LAYERS, "feedforward_modules": ["down_proj"]}),
    ("LoHaConfig", {**LAYERS, "r": 2}),
    ("LoKrConfig", {**LAYERS, "r": 2}),
    ("VeraConfig", {**LAYERS, "r": 2}),
    ("OFTConfig", {**LAYERS, "oft_block_size": 4}),
    ("PromptTuningConfig", {"num_virtual_tokens": 2}),
    ("PrefixTuningConfig", {"num_virtual_tokens": 2}),
]


def adapted(kind="LoraConfig", options=METHODS[0][1]):
    return peft.get_peft_model(llama(), getattr(peft, kind)(task_type="CAUSAL_LM", **options))


def loss_of(model, device):
    batch = tokens().to(device)
    return model(input_ids=batch, attention_mask=torch.ones_like(batch), labels=batch).loss


def assert_same_loss(model, reference):
    device = next(model.parameters()).device
    torch.testing.assert_close(loss_of(model, device).cpu(), loss_of(reference, "cpu"), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("kind", "options"),
    [METHODS[0], *(pytest.param(*each, marks=slow) for each in METHODS[1:])],
    ids=json.dumps,
)
@forked()
def test_an_adapter_trains_saves_and_merges_as_on_the_cpu(kind, options):
    reference = adapted(kind, options)
    model = assert_trains_as_on_the_cpu(reference, loss_of)
    model.save_pretrained("saved")
    for device in "cpu", "xla":
        assert_same_loss(peft.PeftModel.from_pretrained(llama().to(device), "saved"), reference)
    if not model.active_peft_config.is_prompt_learning:
        assert_same_loss(model.merge_and_unload(), reference)


def check_trainer(fsdp_options, steps=3, ranks=1, checkpoint=None, **options):
    """The adapter that it saves after three steps of training is the CPU's after `steps`."""
    rows = [{"input_ids": row, "labels": row} for row in tokens()]
    arguments = transformers.TrainingArguments(
        "run",
        per_device_train_batch_size=ROWS // ranks,
        save_strategy="epoch",
        fsdp=True,
        fsdp_config={"xla": True, **fsdp_options},
        **AS_PLAIN_SGD,
        **options,
    )
    trainer, reference = (
        transformers.Trainer(adapted(), arguments, train_dataset=rows, eval_dataset=rows),
        adapted(),
    )
    trainer.train(checkpoint)
    trainer.save_model("saved")
    trainer.accelerator.wait_for_everyone()
    train(reference, loss_of, "cpu", steps=steps)
    assert not Path("saved", "pytorch_model.bin").exists()
    assert_same_loss(peft.PeftModel.from_pretrained(llama(), "saved"), reference)


@slow
@pytest.mark.parametrize("checkpointing", [False, True])
@forked(XLA_USE_SPMD="1", CPU_NUM_DEVICES="2")
def test_lora_under_trainers_fsdp_v2_saves_resumes_and_loads_its_best(checkpointing):
    options = {"xla_fsdp_v2": True, "xla_fsdp_grad_ckpt": checkpointing}
    check_trainer(options)
    check_trainer(options, checkpoint="run/checkpoint-1")
    check_trainer(
        options, steps=1, eval_strategy="epoch", load_best_model_at_end=True, greater_is_better=True
    )


@slow
@forked(CPU_NUM_DEVICES="2")
def test_lora_under_trainers_xla_fsdp_saves_and_resumes():
    def check(rank):
        check_trainer({}, ranks=2)
        check_trainer({}, ranks=2, checkpoint="run/checkpoint-1")

    torch_xla.launch(check, start_method="fork")
