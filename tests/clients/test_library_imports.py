"""Having Lazuli installed, or imported, or in use, leaves the fine-tuning libraries working on the CPU."""

import pytest
from forked import run_program

PROGRAM = """
import torch
{before}
import diffusers, peft, sentence_transformers, torchao.optim, torchao.quantization, trl
from diffusers import DiffusionPipeline, FluxPipeline, StableDiffusionXLPipeline, WanTransformer3DModel
from trl import DPOTrainer, GRPOTrainer, KTOTrainer, RewardTrainer, SFTTrainer
from tiny_models import llama, tokens

model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj"]))
model(tokens(), labels=tokens()).loss.backward()
assert diffusers.AutoencoderKL()(torch.ones(1, 3, 8, 8)).sample.isfinite().all()

import torch_xla
print(torch.xla.is_initialized())
"""


@pytest.mark.slow
@pytest.mark.parametrize("before", ["", "import torch_xla", "import torch_xla; torch.ones(1, device='xla')"])
def test_the_libraries_import_and_run_on_the_cpu_without_starting_the_runtime(tmp_path, before):
    printed = run_program(["-c", PROGRAM.format(before=before)], tmp_path, packages="finetuning")
    assert printed.splitlines()[-1] == str("device" in before)
