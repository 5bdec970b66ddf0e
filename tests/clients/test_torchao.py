import copy
import functools
import re

import plugin_under_test
import pytest
import torch
from comparing import assert_trains_as_on_the_cpu
from forked import SERVING, forked
from torch import nn

import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met

if SERVING:
    import torchao.optim
    import transformers
    from tiny_models import llama, tokens
    from torchao import quantization
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
    from torchao.quantization import qat

PACKAGES, SHARE_IMPORTS = "finetuning", True
slow = pytest.mark.slow
INPUTS = torch.randn(32, 64, generator=torch.Generator().manual_seed(0))


def network():
    """Its weight is just large enough for the optimizers to quantize its state."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64, bias=False), nn.Tanh())


def loss_of(model, device):
    return model(INPUTS.to(device)).square().mean()


@pytest.mark.parametrize(
    "name", ["AdamW8bit", *(pytest.param(x, marks=slow) for x in ["Adam4bit", "AdamWFp8"])]
)
@forked()
def test_a_low_bit_optimizer_follows_the_cpu_in_one_program_a_step(name):
    assert_trains_as_on_the_cpu(network(), loss_of, functools.partial(getattr(torchao.optim, name), lr=1e-3))


@slow
@forked()
def test_trainer_takes_an_8_bit_optimizer_and_resumes_with_it():
    def losses(checkpoint=None):
        options = {"optim": "adamw_torch_8bit", "learning_rate": 1e-3, "logging_steps": 1, "save_steps": 1}
        rows = [{"input_ids": row, "labels": row} for row in tokens()]
        trainer = transformers.Trainer(
            llama(64), transformers.TrainingArguments("run", **options), train_dataset=rows
        )
        trainer.train(checkpoint)
        return [entry["loss"] for entry in trainer.state.log_history[:-1]]

    whole = losses()
    assert whole[0] == pytest.approx(llama(64)(tokens(), labels=tokens()).loss.item()) and whole[2] < whole[0]
    assert losses("run/checkpoint-1") == pytest.approx(whole, rel=1e-4)
    assert met.executed_fallback_ops() == []


CONFIGURATIONS = {
    "int8 weights": lambda: quantization.Int8WeightOnlyConfig(),
    "int8": lambda: quantization.Int8DynamicActivationInt8WeightConfig(),
    "int4 weights": lambda: quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32)),
    "int8 by int4": lambda: quantization.Int8DynamicActivationIntxWeightConfig(torch.int4),
    "float8 weights": lambda: quantization.Float8WeightOnlyConfig(),
}


@pytest.mark.parametrize(
    "name", [x if x == "int8 weights" else pytest.param(x, marks=slow) for x in CONFIGURATIONS]
)
@forked()
def test_a_model_that_is_quantized_on_the_device_or_moved_there_gives_the_cpus_result(name):
    reference, on_device = network(), network().to("xla")
    for model in reference, on_device:
        quantization.quantize_(model, CONFIGURATIONS[name]())
    expected = reference(INPUTS)
    assert not torch.allclose(expected, network()(INPUTS), rtol=0, atol=1e-4)
    for model in on_device, copy.deepcopy(reference).to("xla"), torch.compile(on_device):
        torch.testing.assert_close(model(INPUTS.to("xla")).cpu(), expected)
    assert met.executed_fallback_ops() == []


@forked()
def test_packed_int4_weights_that_are_moved_to_the_device_give_the_cpus_result():
    reference = nn.Linear(64, 64)
    quantization.quantize_(reference, PrototypeInt4WeightOnlyConfig(32))
    moved = copy.deepcopy(reference).to("xla")
    with torch.no_grad():
        for x in INPUTS[0], INPUTS.view(4, 8, 64):
            torch.testing.assert_close(moved(x.to("xla")).cpu(), reference(x))
        torch.testing.assert_close(torch.compile(moved)(INPUTS.to("xla")).cpu(), reference(INPUTS))
    assert met.executed_fallback_ops() == []


@pytest.mark.skipif(plugin_under_test.DEVICE != "CPU", reason="only the CPU plugin has kernels")
@pytest.mark.parametrize("name", ["int8 weights", "int4 weights"])
@forked()
def test_quantized_weights_reach_the_kernel_as_integers(name):
    for dtype in torch.float32, torch.bfloat16:
        model = network().to(dtype)
        quantization.quantize_(model, CONFIGURATIONS[name]())
        result = model.to("xla")(INPUTS[:2].to("xla", dtype))
        assert re.search(r"lazuli_few_rows_matmul.*64x64xi8", xm.get_stablehlo([result]))


@slow
@forked()
def test_quantization_aware_training_follows_the_cpu():
    model = network()
    quantization.quantize_(model, qat.QATConfig(CONFIGURATIONS["int8 by int4"](), step="prepare"))
    assert_trains_as_on_the_cpu(model, loss_of)
