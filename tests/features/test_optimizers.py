"""Every optimizer of `torch.optim` for dense gradients, against the CPU."""

import inspect

import pytest
import torch
from support import compiles, samples, to_cpu, to_device

import torch_xla
import torch_xla.debug.metrics as met

NAMES = [
    name
    for name, kind in vars(torch.optim).items()
    if inspect.isclass(kind)
    and kind is not torch.optim.Optimizer
    and name not in ("SparseAdam", "LBFGS", "Muon")
]

# These decide on the host, from values on the device.
READING = {"Adafactor", "ASGD"}

VARIANTS = [
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "dampening": 0.2, "fused": True}),
    ("Adam", {"amsgrad": True, "maximize": True, "weight_decay": 0.1}),
    ("Adam", {"amsgrad": True, "maximize": True, "weight_decay": 0.1, "fused": True}),
    ("AdamW", {"fused": True}),
    ("AdamW", {"capturable": True}),
    ("Adagrad", {"lr_decay": 0.1, "fused": True}),
    ("RMSprop", {"centered": True, "momentum": 0.5}),
]


def takes(name, option):
    return option in inspect.signature(getattr(torch.optim, name)).parameters


def train(name, options, params, gradients):
    """Returns the number of compiles after each step. The learning rate changes in every one."""
    optimizer = getattr(torch.optim, name)(params, lr=0.05, **options)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    counts = []
    for step in gradients:
        for param, grad in zip(params, step, strict=True):
            param.grad = grad
        optimizer.step()
        schedule.step()
        torch_xla.sync()
        counts.append(compiles())
    return counts


def problem(*shapes):
    # RAdam changes its formula at the sixth step.
    return [torch.randn(shape) for shape in shapes], [
        [torch.randn(shape) for shape in shapes] for _ in range(9)
    ]


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in NAMES]
    + VARIANTS
    + [pytest.param(name, {"foreach": False}, marks=pytest.mark.slow) for name in NAMES]
    + [
        pytest.param(name, {"capturable": True}, marks=pytest.mark.slow)
        for name in NAMES
        if takes(name, "capturable")
    ],
    ids=str,
)
def test_an_optimizer_matches_the_cpu_and_stops_compiling(name, options):
    expected, gradients = problem((2, 3), (3,))
    actual = to_device(expected)
    counts = train(name, options, actual, to_device(gradients))
    assert counts[-1] == counts[-3]
    assert name in READING or samples("TransferFromDeviceTime") == 0
    assert met.executed_fallback_ops() == []
    train(name, {key: value for key, value in options.items() if key != "capturable"}, expected, gradients)
    torch.testing.assert_close(to_cpu(actual), expected)


def test_muon():
    expected, gradients = problem((2, 3))
    actual = to_device(expected)
    counts = train("Muon", {}, actual, to_device(gradients))
    assert counts[-1] == counts[-3]
    train("Muon", {}, expected, gradients)
    # Its updates are bfloat16.
    torch.testing.assert_close(to_cpu(actual), expected, rtol=0, atol=2**-8)


def test_lbfgs():
    def minimize(x, target):
        optimizer = torch.optim.LBFGS([x.requires_grad_()], max_iter=3)

        def loss():
            optimizer.zero_grad()
            value = (x - target).cosh().sum()
            value.backward()
            return value

        optimizer.step(loss)
        return x

    inputs = torch.randn(3, dtype=torch.float64), torch.randn(3, dtype=torch.float64)
    torch.testing.assert_close(minimize(*to_device(inputs)).cpu(), minimize(*inputs))


@pytest.mark.parametrize("name", ["Adam", "NAdam"])
def test_a_loaded_step_count_is_not_read_from_the_device(device, name):
    param = torch.ones(2, device=device)
    param.grad = torch.ones(2, device=device)
    optimizer = getattr(torch.optim, name)([param])
    optimizer.step()
    optimizer.load_state_dict(to_device(optimizer.state_dict()))
    met.clear_all()
    optimizer.step()
    assert samples("TransferFromDeviceTime") == 0
    assert optimizer.state[param]["step"] == 2


def test_clipping_reads_nothing_from_the_device():
    def clip(grads):
        params = [torch.zeros_like(grad) for grad in grads]
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        norm = torch.nn.utils.clip_grad_norm_(params, 1.0)
        torch.nn.utils.clip_grad_value_(params, 0.3)
        return norm, grads

    grads = [torch.randn(2, 3), torch.randn(4)]
    actual = clip(to_device(grads))
    assert samples("TransferFromDeviceTime") == 0
    torch.testing.assert_close(to_cpu(actual), clip(grads))
