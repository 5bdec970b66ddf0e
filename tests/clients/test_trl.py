import json
import os

import pytest
import torch
from comparing import launches
from forked import SERVING, forked, run_program

import torch_xla
import torch_xla.debug.metrics as met

if SERVING:
    import tiny_models
    import trl_jobs

PACKAGES, SHARE_IMPORTS = "finetuning", True
slow = pytest.mark.slow


def on_the_cpu(job, **options):
    run_program(["-m", "trl_jobs", json.dumps([job, options])], ".", packages=PACKAGES, USE_TORCH_XLA="0")
    return torch.load("outcome.pt")


@forked()
def test_sft_has_the_cpus_loss_and_gradient():
    trainer, reference = trl_jobs.sft(max_steps=1), tiny_models.llama()
    loss = reference(**trainer.data_collator(list(trainer.train_dataset))).loss
    loss.backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in reference.parameters()])
    trainer.train()
    logged = trainer.state.log_history[0]
    assert (logged["loss"], logged["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    assert (trainer.model.device.type, met.executed_fallback_ops()) == ("xla", [])


@forked()
def test_grpo_takes_a_step():
    outcome = trl_jobs.outcome(trl_jobs.grpo, adapter=True, max_steps=1)
    assert outcome["logs"][0]["reward_std"] > 0
    assert all(move.any() for name, move in outcome["moves"].items() if "lora_B" in name)


@slow
@pytest.mark.parametrize(("job", "adapter"), [("sft", True), ("dpo", False), ("dpo", True), ("grpo", False)])
@forked()
def test_a_run_follows_the_cpus_on_one_process_and_on_two(job, adapter):
    expected = on_the_cpu(job, adapter=adapter)
    assert any(move.any() for move in expected["moves"].values())

    def check(rank, ranks):
        actual = trl_jobs.outcome(getattr(trl_jobs, job), adapter=adapter, ranks=ranks)
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)

    os.environ["CPU_NUM_DEVICES"] = "2"
    torch_xla.launch(check, (2,), start_method="fork")
    check(0, 1)


@slow
@pytest.mark.parametrize("job", ["sft", "dpo"])
@forked()
def test_an_adapter_under_fsdp_v2_follows_the_cpus(job):
    expected = on_the_cpu(job, adapter=True)
    os.environ.update(XLA_USE_SPMD="1", CPU_NUM_DEVICES="2")
    sharded = {"fsdp": True, "fsdp_config": {"xla": True, "xla_fsdp_v2": True}}
    actual = trl_jobs.outcome(getattr(trl_jobs, job), adapter=True, **sharded)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)


@slow
@forked(LAZULI_EMULATE_TPU="1")
def test_sft_in_bf16_on_a_tpu_keeps_small_updates():
    moves = trl_jobs.outcome(trl_jobs.sft, bf16=True, learning_rate=1e-5, optim="adamw_torch")["moves"]
    assert all(move.all() for name, move in moves.items() if "proj" in name)


@pytest.mark.parametrize("adapter", [True, pytest.param(False, marks=slow)])
@pytest.mark.parametrize("job", ["sft", pytest.param("dpo", marks=slow)])
@forked(LAZULI_EMULATE_TPU="1")
def test_a_steady_step_is_at_most_three_programs_beside_those_of_its_metrics(job, adapter):
    """In every step TRL gathers and reads its metrics, after the forward pass. The first gather launches that pass."""
    trainer = getattr(trl_jobs, job)(adapter, logging_strategy="no", optim="adamw_torch_fused", bf16=True)
    gather, compute_loss = trainer.accelerator.gather_for_metrics, trainer.compute_loss
    gathers, outside_metrics, end_of_metrics = [], [], 0

    def counting_gather(data):
        result = gather(data)
        gathers.append(launches())
        return result

    def counting_loss(*args, **kwargs):
        nonlocal end_of_metrics
        gathers.clear()
        loss = compute_loss(*args, **kwargs)
        outside_metrics.append(gathers[0] - end_of_metrics)
        end_of_metrics = launches()
        return loss

    trainer.accelerator.gather_for_metrics, trainer.compute_loss = counting_gather, counting_loss
    trainer.train()
    assert len(outside_metrics) == 3 and max(outside_metrics) <= 3, outside_metrics
    assert met.executed_fallback_ops() == []
