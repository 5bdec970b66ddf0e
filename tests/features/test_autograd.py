"""Autograd, torch.func, modes, custom operators, recurrent layers and threads."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_same_as_cpu, to_cpu, to_device
from torch import func, nn
from torch.autograd import forward_ad

import torch_xla
import torch_xla.debug.metrics as met


def layer(x, weight):
    return (x @ weight).tanh().softmax(-1).square()


def test_double_backward():
    def gradient_penalty(x, weight):
        inputs = x.requires_grad_(), weight.requires_grad_()
        (slope,) = torch.autograd.grad(layer(*inputs).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), inputs)

    assert_same_as_cpu(gradient_penalty, torch.randn(2, 3), torch.randn(3, 3))


def test_gradcheck_passes_in_both_directions(device):
    x = torch.randn(2, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(torch.sin, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(torch.sin, x)


def test_hooks_see_and_change_gradients():
    def hooked(x, module):
        module, seen = copy.deepcopy(module).to(x.device), []
        module.register_forward_hook(lambda _, inputs, output: output * 2)
        module.register_full_backward_hook(lambda _, inputs, outputs: seen.append(outputs[0]))
        module.weight.register_hook(lambda grad: grad.clamp(-1, 1))
        module.bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.mul_(3)))
        with torch.autograd.graph.save_on_cpu():
            output = module(x.requires_grad_())
        output.retain_grad()
        output.square().sum().backward()
        return seen, output.grad, module.weight.grad, x.grad

    assert_same_as_cpu(hooked, torch.randn(2, 3), nn.Linear(3, 2))


def test_gradients_cross_devices():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    ((x.to("xla:0") * 2).to("xla:1").square().cpu() + x).sum().backward()
    assert x.grad.tolist() == [9, 17]


def test_anomaly_detection_finds_a_nan(device):
    x = torch.zeros(1, device=device, requires_grad=True)
    with pytest.warns(UserWarning), torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="nan"):
        (x.sqrt() * 0).backward()


def forward_gradient(x, weight):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.cos()), weight)).tangent


def write_a_row(x):
    y = x.clone()
    y[0].mul_(2)
    return y


TRANSFORMS = {
    "grad": func.grad(lambda x, weight: layer(x, weight).sum()),
    "vmap": func.vmap(layer, (0, None)),
    "per-sample gradients": func.vmap(func.grad(lambda x, weight: layer(x, weight).sum(), 1), (0, None)),
    "jacrev": func.jacrev(layer),
    "jacfwd": func.jacfwd(layer),
    "hessian": func.hessian(lambda x, weight: layer(x, weight).sum()),
    "jvp": lambda x, weight: func.jvp(layer, (x, weight), (x, weight)),
    "forward_ad": forward_gradient,
    "functionalize": lambda x, weight: func.functionalize(write_a_row)(x),
    "functional_call": lambda x, weight: func.functional_call(nn.Linear(3, 3, False), {"weight": weight}, x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_function_transforms(name):
    assert_same_as_cpu(TRANSFORMS[name], torch.randn(2, 3), torch.randn(3, 3))


def test_inference_mode(device):
    weight = torch.ones(2, 2, device=device, requires_grad=True)
    with torch.inference_mode():
        result = weight @ weight
        result.t()[0].add_(1)
        moved = nn.Linear(2, 2).to(device)(result)
        torch_xla.sync()
    assert result.is_inference() and moved.is_inference() and not result.requires_grad
    assert result.tolist() == [[3, 2], [3, 2]]
    with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
        result.add_(1)


def test_the_default_device(device):
    torch.set_default_device("xla")
    try:
        model = nn.Linear(2, 1)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.5)
        before = model.bias.item()
        model(torch.tensor([1.0, 2.0]) + torch.arange(2) + torch.randn(2)).sum().backward()
        optimizer.step()
        assert (
            torch.get_default_device() == model.bias.device == copy.deepcopy(model.bias.grad).device == device
        )
        assert model.bias.item() == pytest.approx(before - 0.5)
    finally:
        torch.set_default_device(None)
    with device:
        assert torch.eye(2).device == device


def test_a_model_made_on_meta_can_be_filled_on_the_device(device):
    source = nn.Linear(2, 2)
    model = nn.Linear(2, 2, device="meta").to_empty(device=device)
    model.load_state_dict(source.state_dict())
    torch.testing.assert_close(to_cpu(model.state_dict()), source.state_dict())


@torch.library.custom_op("lazuli_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x * x * x


cube.register_autograd(
    lambda ctx, grad: 3 * ctx.x.square() * grad,
    setup_context=lambda ctx, inputs, output: setattr(ctx, "x", inputs[0]),
)


@torch.library.custom_op("lazuli_tests::sort_", mutates_args=["x"], device_types="cpu")
def sort_with_numpy(x: torch.Tensor) -> None:
    x.numpy().sort()


def test_a_custom_operator_is_recorded_and_differentiated():
    assert_same_as_cpu(
        lambda x: torch.autograd.grad(cube(x.requires_grad_()).square().sum(), x), torch.randn(3)
    )


def test_a_custom_operator_for_the_cpu_falls_back_and_writes_through_a_view(device):
    x = torch.tensor([9.0, 3.0, 1.0, 2.0], device=device)
    sort_with_numpy(x[1:])
    assert x.tolist() == [9, 1, 2, 3]
    assert met.executed_fallback_ops() == ["lazuli_tests::sort_"]


@torch.library.custom_op("lazuli_tests::twice", mutates_args=(), device_types="xla")
def twice(x: torch.Tensor) -> torch.Tensor:
    return x + x


def test_a_custom_operator_may_have_a_kernel_for_the_device(device):
    assert twice(torch.ones(1, device=device)).tolist() == [2]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch takes such rules only for cpu and cuda")
def test_a_custom_operator_may_have_an_autocast_rule_for_the_device(device):
    torch.library.register_autocast(twice, "xla", torch.bfloat16)
    with torch.autocast("xla"):
        result = twice(torch.ones(1, device=device))
    assert (result.dtype, result.tolist()) == (torch.bfloat16, [2])


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.RNN, {"nonlinearity": "relu", "num_layers": 2}),
        (nn.LSTM, {"proj_size": 2, "batch_first": True}),
        (nn.GRU, {"bidirectional": True}),
    ],
)
def test_recurrent_layers(kind, options, packed):
    def run(x, module):
        module, inputs = copy.deepcopy(module).to(x.device), x.requires_grad_()
        if packed:
            inputs = nn.utils.rnn.pack_padded_sequence(x, [1, 3, 2], module.batch_first, enforce_sorted=False)
        output, state = module(inputs)
        if packed:
            output, _ = nn.utils.rnn.pad_packed_sequence(output)
        return output, state, torch.autograd.grad(output.square().sum(), [x, *module.parameters()])

    assert_same_as_cpu(run, torch.randn(3, 3, 2), kind(2, 3, **options))


@pytest.mark.parametrize("kind", [nn.RNN, nn.LSTM, nn.GRU])
def test_recurrent_layers_under_autocast(device, kind):
    module, x = kind(2, 3), torch.randn(2, 1, 2)
    with torch.autocast("xla", torch.bfloat16):
        output, _ = copy.deepcopy(module).to(device)(x.to(device))
    # A few roundings to 8 bits, of values below 1.
    torch.testing.assert_close(output.cpu().float(), module(x)[0], rtol=0, atol=4 * 2**-8)


def test_backward_on_a_thread_that_has_recorded_nothing(device):
    x = torch.tensor([1.0, 2.0], device=device, requires_grad=True)
    y, seed = x * x, torch.ones(2, device=device)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(torch.autograd.grad, y, x, seed, retain_graph=True).result()[0].tolist() == [2, 4]
    with torch.autograd.set_multithreading_enabled(True):
        y.backward(seed)
    assert x.grad.tolist() == [2, 4]


def test_threads_train_side_by_side_and_share_a_tensor(device):
    data = torch.randn(4, 3)

    def train(weight, data):
        for _ in range(4):
            (grad,) = torch.autograd.grad(layer(data, weight.requires_grad_()).sum(), weight)
            weight = weight.detach() - grad
            torch_xla.sync()
        return weight.cpu()

    weights, shared = torch.randn(4, 3, 3).unbind(), to_device(data)
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(train, to_device(weights), [shared] * 4))
    torch.testing.assert_close(actual, [train(weight, data) for weight in weights])


def test_no_write_from_any_thread_is_lost(device):
    counts = torch.zeros(4, device=device)

    def count(index):
        for _ in range(5):
            counts[index].add_(index)
        return counts[index].item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, range(4))) == counts.tolist() == [0, 5, 10, 15]
