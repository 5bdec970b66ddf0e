import copy

import pytest
import torch
import torch.nn.functional as F
from comparing import assert_trains_as_on_the_cpu
from forked import SERVING, forked

import torch_xla.debug.metrics as met

if SERVING:
    import diffusers
    import peft

PACKAGES, SHARE_IMPORTS = "finetuning", True
slow = pytest.mark.slow
BLOCKS = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 4}


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def unet():
    torch.manual_seed(0)
    kinds = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    return diffusers.UNet2DModel(sample_size=4, **BLOCKS | kinds)


def conditional_unet():
    torch.manual_seed(0)
    return diffusers.UNet2DConditionModel(
        sample_size=4,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
        **BLOCKS,
    )


def denoising_loss(model, device):
    images, target = (noise(2, model.config.in_channels, 4, 4, seed=seed).to(device) for seed in (1, 2))
    times = torch.tensor([10, 700]).to(device)
    text = [noise(2, 3, 8).to(device)] if isinstance(model, diffusers.UNet2DConditionModel) else []
    noisy = diffusers.DDPMScheduler().add_noise(images, target, times)
    return F.mse_loss(model(noisy, times, *text).sample, target)


def gentle_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.01)


@forked()
def test_a_unet_trains_and_samples_as_on_the_cpu():
    reference = unet()
    model = assert_trains_as_on_the_cpu(reference, denoising_loss, gentle_sgd)

    def sample(each):
        pipeline = diffusers.DDPMPipeline(each, diffusers.DDPMScheduler())
        return pipeline(
            generator=torch.Generator().manual_seed(0), num_inference_steps=2, output_type="np"
        ).images

    torch.testing.assert_close(sample(model), sample(reference), rtol=0, atol=1e-3)


@slow
@forked()
def test_lora_on_a_conditional_unet_with_checkpointing():
    model = conditional_unet().requires_grad_(False)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v"]))
    model.enable_gradient_checkpointing()
    assert_trains_as_on_the_cpu(model, denoising_loss)


@slow
@forked()
def test_a_flux_transformer_trains_as_on_the_cpu():
    torch.manual_seed(0)
    sizes = {
        "attention_head_dim": 8,
        "num_attention_heads": 2,
        "joint_attention_dim": 8,
        "pooled_projection_dim": 8,
    }
    model = diffusers.FluxTransformer2DModel(
        1, 4, num_layers=1, num_single_layers=1, axes_dims_rope=(2, 2, 4), **sizes
    )

    def loss_of(each, device):
        inputs = (
            noise(2, 6, 4),
            noise(2, 3, 8),
            noise(2, 8),
            torch.tensor([0.1, 0.8]),
            noise(6, 3),
            noise(3, 3),
        )
        return each(*(x.to(device) for x in inputs)).sample.square().mean()

    assert_trains_as_on_the_cpu(model, loss_of, gentle_sgd)


@slow
@pytest.mark.parametrize("scheduler", ["DDIM", "PNDM", "EulerDiscrete", "UniPCMultistep"])
@forked()
def test_stable_diffusion_gives_the_cpus_image(scheduler):
    parts = conditional_unet(), diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=4)

    def image(device):
        denoiser, autoencoder = copy.deepcopy(parts)
        steps = getattr(diffusers, f"{scheduler}Scheduler")(steps_offset=1, beta_schedule="scaled_linear")
        pipeline = diffusers.StableDiffusionPipeline(autoencoder, None, None, denoiser, steps, None, None).to(
            device
        )
        if (scheduler, device) == ("DDIM", "xla"):
            denoiser.enable_xla_flash_attention()
        return pipeline(
            prompt_embeds=noise(1, 3, 8).to(device),
            negative_prompt_embeds=noise(1, 3, 8, seed=1).to(device),
            generator=torch.Generator().manual_seed(0),
            height=8,
            width=8,
            num_inference_steps=4,
            output_type="np",
        ).images

    torch.testing.assert_close(image("xla"), image("cpu"), rtol=0, atol=1e-3)
    assert met.executed_fallback_ops() == []
