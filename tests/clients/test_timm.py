import numpy as np
import pytest
import torch
from forked import SERVING, forked

import torch_xla
import torch_xla.amp
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from torch_xla.distributed.parallel_loader import MpDeviceLoader

PACKAGES = "timm"
CLASSES = 5
slow = pytest.mark.slow

if SERVING:
    from import_timm import timm
    from timm.loss import SoftTargetCrossEntropy


def network():
    torch.manual_seed(0)
    nn, layers = torch.nn, timm.layers
    return nn.Sequential(
        layers.ConvNormAct(3, 8, 3, stride=2, act_layer="silu"),
        layers.SqueezeExcite(8, rd_channels=2, act_layer="silu"),
        layers.ClassifierHead(8, CLASSES),
    )


def batches(rank):
    generator = torch.Generator().manual_seed(rank)
    return [
        (torch.randn(4, 3, 8, 8, generator=generator), torch.randint(CLASSES, (4,), generator=generator))
        for _ in range(3)
    ]


def mixed_loss(model, batch, seed, amp):
    """Mixup draws from NumPy."""
    np.random.seed(seed)
    mixup = timm.data.Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=CLASSES)
    images, targets = mixup(batch[0].contiguous(memory_format=torch.channels_last), batch[1])
    with torch_xla.amp.autocast(dtype=amp, enabled=amp is not None):
        logits = model(images)
        assert logits.dtype == (amp or torch.float32)
        return SoftTargetCrossEntropy()(logits, targets)


def set_up(device):
    model = network().to(device, memory_format=torch.channels_last)
    optimizer = timm.optim.create_optimizer_v2(model, "lamb", lr=0.02, weight_decay=0.05, eps=1e-3)
    schedule = timm.scheduler.CosineLRScheduler(optimizer, t_initial=4, t_in_epochs=False)
    return model, timm.utils.ModelEmaV3(model, decay=0.5), optimizer, schedule


def train_on_the_cpu(size):
    """Batch statistics are each rank's own, so only the weights are comparable."""
    model, ema, optimizer, schedule = set_up("cpu")
    for step in range(3):
        optimizer.zero_grad()
        for rank in range(size):
            (mixed_loss(model, batches(rank)[step], 3 * rank + step, None) / size).backward()
        optimizer.step()
        schedule.step_update(step + 1)
        ema.update(model)
    return model, ema


def weights(*modules):
    return [weight.detach().cpu() for module in modules for weight in module.parameters()]


def train_and_compare(rank, amp):
    model, ema, optimizer, schedule = set_up("xla")
    scaler = torch_xla.amp.GradScaler(init_scale=256, enabled=amp == torch.float16)
    for step, batch in enumerate(MpDeviceLoader(batches(rank), torch_xla.device())):
        optimizer.zero_grad()
        scaler.scale(mixed_loss(model, batch, 3 * rank + step, amp)).backward()
        xm.reduce_gradients(optimizer)
        scaler.step(optimizer)
        scaler.update()
        schedule.step_update(step + 1)
        ema.update(model)
    assert model[0].conv.weight.is_contiguous(memory_format=torch.channels_last)
    assert met.executed_fallback_ops() == []
    tolerance = 1e-5 if amp is None else torch.finfo(amp).eps
    expected = weights(*train_on_the_cpu(xr.world_size()))
    torch.testing.assert_close(weights(model, ema), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("size", "amp"),
    [
        (2, torch.bfloat16),
        *(
            pytest.param(*case, marks=slow)
            for case in [(1, None), (2, None), (1, torch.bfloat16), (1, torch.float16), (2, torch.float16)]
        ),
    ],
    ids=str,
)
@forked()
def test_a_loop_with_mixup_ema_and_channels_last_follows_the_cpu(size, amp):
    xmp.spawn(train_and_compare, (amp,), size, start_method="fork")


# Kron draws random numbers on the device, which are not the CPU's, and so does AdaHessian.
OPTIMIZERS = [
    "adabelief",
    "adafactor",
    "adafactorbv",
    "adamp",
    "adamwlegacy",
    "adan",
    "adopt",
    "cadamw",
    "lamb",
    "laprop",
    "lars",
    "lion",
    "lookahead_sgd",
    "madgrad",
    "mars",
    "muon",
    "nadamw",
    "novograd",
    "radamlegacy",
    "rmsproptf",
    "sgdp",
    "sgdw",
]


@slow
@pytest.mark.parametrize("name", OPTIMIZERS)
@forked()
def test_timms_own_optimizer_follows_the_cpu(name):
    def train(device):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 2), torch.nn.Flatten(), torch.nn.Linear(16, 6)).to(
            device
        )
        optimizer = timm.optim.create_optimizer_v2(model, name, lr=0.01, weight_decay=0.1)
        for batch in torch.randn(7, 8, 3, 3, 3):
            optimizer.zero_grad()
            model(batch.to(device)).square().mean().backward()
            optimizer.step()
            torch_xla.sync()
        return weights(model)

    torch.testing.assert_close(train("xla"), train("cpu"))
    assert met.executed_fallback_ops() == []


def use_the_old_api(rank, size):
    assert (xm.xrt_world_size(), xm.get_ordinal(), xm.get_local_ordinal()) == (size, rank, rank)
    assert (xm.get_xla_supported_devices(devkind="TPU"), len(xm.get_xla_supported_devices(devkind=None))) == (
        [],
        1,
    )
    device = xm.xla_device(n=None, devkind="CPU")
    own = torch.full((size,), float(rank), device=device)
    everyone = list(range(size))
    assert xm.all_reduce("max", own, scale=2.0).tolist() == [2 * (size - 1)] * size
    assert xm.all_gather(own, 0)[::size].tolist() == xm.all_to_all(own, 0, 0, size).tolist() == everyone
    xm.all_reduce("sum", [own], scale=1 / size)
    xm.mark_step()
    xm.rendezvous("timm")
    state = xm._maybe_convert_to_cpu({"own": own}, convert=True)
    assert (state["own"].device.type, state["own"][0]) == ("cpu", (size - 1) / 2)
    assert xm.send_cpu_data_to_device(state, device=device)["own"].device == device


@slow
@pytest.mark.parametrize("size", [1, 4])
@forked()
def test_the_calls_of_timms_tpu_branch(size):
    xmp.spawn(use_the_old_api, (size,), size, start_method="fork")
