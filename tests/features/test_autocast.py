"""Autocast and loss scaling."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import samples, to_cpu, to_device
from torch import nn

import torch_xla
import torch_xla.amp
import torch_xla.debug.metrics as met
from torch_xla.amp import syncfree

both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@both_dtypes
def test_products_run_in_the_lower_precision(device, dtype):
    def products(x):
        image = x.view(1, 1, 4, 4)
        return [
            x @ x,
            F.linear(x, x, x[0]),
            torch.einsum("ij,kj->ik", x, x),
            torch.linalg.multi_dot([x, x.to(dtype)]),
            F.conv2d(image, image[..., :2, :2]),
        ]

    # Small integers, whose products and sums are exact in 8 bits.
    x = torch.randint(-3, 4, (4, 4)).float()
    with torch.autocast("xla", dtype):
        actual = products(x.to(device))
    torch.testing.assert_close(to_cpu(actual), products(x.to(dtype)), rtol=0, atol=0)


@both_dtypes
def test_delicate_operators_run_in_float32(device, dtype):
    def delicate(x):
        return [
            x.exp(),
            x**2,
            x.softmax(0),
            x.sum(),
            x.cumsum(1),
            x.norm(),
            F.layer_norm(x, [3]),
            F.mse_loss(x, x.t()),
            F.cross_entropy(x, torch.arange(3, device=x.device)),
            F.binary_cross_entropy(x, x.t()),
            torch.linalg.inv(x),
        ]

    x = (torch.rand(3, 3) / 4 + torch.eye(3) / 2).to(dtype)
    with torch.autocast("xla", dtype):
        actual = delicate(x.to(device))
    torch.testing.assert_close(to_cpu(actual), delicate(x.float()))


def test_what_is_cast_and_what_is_left_alone(device):
    wide = torch.ones(2, 2, device=device)
    narrow, low = wide.bfloat16(), torch.bfloat16
    with torch.autocast("xla", low):
        assert torch.dot(narrow[0], wide[0]).dtype == torch.cat([narrow, wide]).dtype == torch.float32
        assert (
            torch.dot(narrow[0], narrow[0]).dtype == narrow.relu().dtype == narrow.sum(dtype=low).dtype == low
        )
        assert F.scaled_dot_product_attention(wide, wide, narrow).dtype == low
        assert (wide.double() @ wide.double()).dtype == torch.float64
        assert (wide.long() @ wide.long()).sum().dtype == torch.int64
        assert (
            (torch.ones(2, 2) @ torch.ones(2, 2)).dtype
            == wide.clone().addmm_(wide, wide).dtype
            == torch.float32
        )
        with torch.autocast("xla", enabled=False):
            assert (wide @ wide).dtype == torch.float32
    assert (wide @ wide).dtype == torch.float32


@pytest.mark.parametrize("arguments", [(), ("xla",), (torch.device("xla", 0),)])
def test_the_package_s_autocast_takes_a_device_or_none(device, arguments):
    x = torch.ones(2, 2, device=device)
    with torch_xla.amp.autocast(*arguments):
        assert (x @ x).dtype == torch.bfloat16
    assert torch_xla.amp.autocast(*arguments, dtype=torch.float16)(torch.mm)(x, x).dtype == torch.float16
    assert torch_xla.amp.autocast(*arguments, enabled=False)(torch.mm)(x, x).dtype == torch.float32


def test_the_package_s_autocast_refuses_other_devices():
    with pytest.raises(ValueError, match="expected an xla device"):
        torch_xla.amp.autocast("cpu")


OVERFLOWS = [True, False, False, False, True, False]


def train_scaled(model, optimizer, scaler, device_type):
    """Returns the parameters and the scales. The inputs are small integers, which float16 holds exactly."""
    scales = []
    for overflows in OVERFLOWS:
        optimizer.zero_grad()
        with torch.autocast(device_type, torch.float16):
            loss = model(torch.arange(6.0).view(2, 3).to(device_type)).float().sum()
        scaler.scale(loss * (2.0**20 if overflows else 1.0)).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler._scale.clone())
        torch_xla.sync()
    return list(model.parameters()), scales


MOMENTUM = {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}


@pytest.mark.parametrize(
    ("scaler", "optimizer", "options", "reads"),
    [
        (lambda *args: torch.amp.GradScaler("xla", *args), torch.optim.SGD, MOMENTUM, True),
        (lambda *args: torch.amp.GradScaler("xla", *args), torch.optim.AdamW, {"fused": True}, False),
        # What Accelerate makes.
        (lambda *args: torch.amp.GradScaler("cuda", *args), torch.optim.Adam, {}, True),
        (torch_xla.amp.GradScaler, torch.optim.SGD, {}, True),
        (torch_xla.amp.GradScaler, syncfree.SGD, MOMENTUM, False),
        (
            torch_xla.amp.GradScaler,
            syncfree.SGD,
            {"momentum": 0.9, "nesterov": True, "maximize": True},
            False,
        ),
        (torch_xla.amp.GradScaler, syncfree.Adam, {"weight_decay": 0.1, "amsgrad": True}, False),
        (torch_xla.amp.GradScaler, syncfree.AdamW, {"weight_decay": 0.1}, False),
        (lambda *args: torch_xla.amp.GradScaler(*args, use_zero_grad=True), torch.optim.SGD, {}, False),
    ],
)
def test_scaled_training_skips_and_rescales_as_on_the_cpu(device, scaler, optimizer, options, reads):
    reference = nn.Linear(3, 2)
    model = copy.deepcopy(reference).to(device)
    actual = train_scaled(
        model, optimizer(model.parameters(), lr=0.1, **options), scaler(8.0, 2.0, 0.5, 2), "xla"
    )
    assert (samples("TransferFromDeviceTime") > 0) == reads
    assert met.executed_fallback_ops() == []

    plain = getattr(torch.optim, optimizer.__name__)(reference.parameters(), lr=0.1, **options)
    expected = train_scaled(reference, plain, torch.amp.GradScaler("cpu", 8.0, 2.0, 0.5, 2), "cpu")
    assert [scale.item() for scale in expected[1]] == [4, 4, 8, 8, 4, 4]
    torch.testing.assert_close(to_cpu(actual), expected)


@pytest.mark.parametrize(("name", "options"), [("SGD", MOMENTUM), ("Adam", {}), ("AdamW", {})])
def test_syncfree_steps_may_mix_calls_with_and_without_found_inf(name, options):
    expected = torch.randn(3)
    actual = to_device(expected)
    plain = getattr(torch.optim, name)([expected], lr=0.1, **options)
    skipping = getattr(syncfree, name)([actual], lr=0.1, **options)
    hooked = []
    skipping.register_step_post_hook(lambda *_: hooked.append(True))
    for found_inf in None, 2.0, 0.0, None:
        expected.grad = torch.randn(3)
        actual.grad = to_device(expected.grad)
        flag = None if found_inf is None else to_device(torch.tensor(found_inf))
        assert skipping.step(lambda: 7, found_inf=flag) == 7
        if not found_inf:
            plain.step()
    torch.testing.assert_close(actual.cpu(), expected)
    assert len(hooked) == 4
    with pytest.raises(ValueError, match="one element"):
        skipping.step(found_inf=actual)
