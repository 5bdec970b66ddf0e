"""Loops and calls stay loops and calls in the program, and give the values and gradients of plain Python."""

import copy

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import min_cut_rematerialization_partition
from support import compiles, executions, to_cpu, to_device
from torch import nn
from torch._higher_order_ops.while_loop import while_loop_op

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
from torch_xla.experimental import eager_mode_context
from torch_xla.experimental.assume_pure import PureModule, assume_pure
from torch_xla.experimental.fori_loop import fori_loop, while_loop
from torch_xla.experimental.gradient_accumulation import gradient_accumulation
from torch_xla.experimental.gru import GRU
from torch_xla.experimental.scan import scan, value_and_grad_partitioned
from torch_xla.experimental.scan_layers import scan_layers

PARTITIONS = [None, min_cut_rematerialization_partition]


def python_scan(function, carry, xs):
    ys = []
    for x in xs:
        carry, y = function(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


def with_gradients(function, *inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    results = function(*inputs)
    sum(result.sin().sum() for result in results if result.requires_grad).backward()
    return to_cpu([list(results), [x.grad for x in inputs]])


def gradients_of(module):
    return {name: parameter.grad.cpu() for name, parameter in module.named_parameters()}


@pytest.mark.parametrize("partition", PARTITIONS)
def test_scan_gives_gradients_to_its_carry_its_slices_and_what_it_closes_over(partition):
    def run(loop):
        return lambda init, xs, weight: loop(lambda h, x: ((h @ weight + x).tanh(), h * x), init, xs)

    inputs = torch.randn(2, 3), torch.randn(5, 2, 3), torch.randn(3, 3)
    actual = with_gradients(run(lambda *given: scan(*given, partition_fn=partition)), *to_device(inputs))
    torch.testing.assert_close(actual, with_gradients(run(python_scan), *inputs))


def test_scan_takes_nested_data_and_is_a_loop_in_the_program():
    xs = {"a": torch.arange(4.0).to("xla"), "b": (torch.ones(4, 2).to("xla"),)}
    (total,), ys = scan(
        lambda c, x: ((c[0] + x["a"],), [x["b"][0] * c[0], None]), (torch.zeros((), device="xla"),), xs
    )
    assert "stablehlo.while" in xm.get_stablehlo([total])
    assert (total.item(), ys[0][:, 0].tolist(), ys[1]) == (6, [0, 0, 1, 3], None)


@pytest.mark.parametrize("partition", PARTITIONS)
def test_each_round_has_its_own_dropout_mask_and_the_gradient_uses_it(partition):
    xs = torch.ones(3, 64).to("xla").requires_grad_()
    _, ys = scan(lambda c, x: (c, F.dropout(x, 0.5) * x), torch.zeros((), device="xla"), xs, partition)
    ys.sum().backward()
    ys = ys.detach().cpu()
    assert not torch.equal(ys[0], ys[1])
    torch.testing.assert_close(xs.grad.cpu(), 2 * ys)


def test_a_pure_function_is_traced_once_and_draws_anew():
    calls = []

    def step(carry, x):
        calls.append(None)
        return carry, torch.rand_like(x)

    given = torch.zeros((), device="xla"), torch.zeros(2, 8, device="xla")
    first, second = (scan(step, *given, is_fn_pure=True)[1].cpu() for _ in range(2))
    assert len(calls) == 1 and not torch.equal(first, second)


def test_a_fault_in_a_round_is_raised():
    table = torch.ones(3, 2).to("xla")
    _, rows = scan(lambda c, i: (c, F.embedding(i, table)), table, torch.tensor([[0], [7], [1]]).to("xla"))
    with pytest.raises(IndexError, match="embedding"):
        rows.cpu()


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda c, x: (c.sum(), x), ValueError, "keep the shape"),
        (lambda c, x: ((c, c), x), ValueError, "in the form"),
        (lambda c, x: (c * x.sum().item(), x), RuntimeError, "placeholder"),
        (lambda c, x: (c, x.nonzero()), RuntimeError, "nonzero"),
    ],
)
def test_a_bad_body_is_refused_and_the_device_goes_on(function, error, words):
    x = torch.ones(2, 2).to("xla")
    with pytest.raises(error, match=words):
        scan(function, x[0], x)
    assert x.sum().item() == 4


def test_the_two_passes_of_a_round_can_be_run_by_hand():
    carry, xs = torch.tensor(2.0).to("xla"), torch.tensor([3.0]).to("xla")
    forward, backward = value_and_grad_partitioned(lambda c, x: (c * x, c + x), carry, xs)
    product, (total, saved) = forward(carry, xs[0])
    grads = backward(torch.ones_like(carry), (torch.ones_like(carry), saved))
    assert [x.item() for x in (product, total, *grads)] == [6, 5, 4, 3]


def stack_of(depth):
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.GELU()) for _ in range(depth))
    )


@pytest.mark.parametrize("partition", PARTITIONS)
def test_scan_layers_is_the_layers_in_turn(partition):
    expected, x = stack_of(3), torch.randn(6, 4)
    layers = copy.deepcopy(expected).to("xla")
    actual = with_gradients(lambda x: [scan_layers(layers, x, partition)], x.to("xla"))
    torch.testing.assert_close(actual, with_gradients(lambda x: [expected(x)], x))
    torch.testing.assert_close(gradients_of(layers), gradients_of(expected))
    torch.testing.assert_close(to_cpu(layers.state_dict()), expected.state_dict())


def test_the_program_holds_one_layer_whatever_the_depth():
    def products(depth):
        layers = stack_of(depth).to("xla")
        scan_layers(layers, torch.ones(6, 4).to("xla")).sum().backward()
        return xm.get_stablehlo([parameter.grad for parameter in layers.parameters()]).count("dot_general")

    assert 0 < products(2) == products(24)


def test_layers_that_differ_are_refused():
    with pytest.raises(ValueError, match="Shape mismatch in weight"):
        scan_layers([nn.Linear(2, 2).to("xla"), nn.Linear(2, 3).to("xla")], torch.ones(2).to("xla"))


@pytest.mark.parametrize("loop", [while_loop, torch.while_loop])
def test_the_data_decides_how_long_a_while_loop_runs(loop):
    for start, expected in ((1, 128), (70, 140), (300, 300)):
        met.clear_all()
        (result,) = loop(lambda x: x < 100, lambda x: (x * 2,), (torch.tensor(start).to("xla"),))
        assert result.item() == expected and not met.counter_value("HostLoop")
    assert compiles() == 0


def test_a_while_loop_has_gradients():
    def on_device(x, weight):
        return while_loop(
            lambda i, x: i < 3, lambda i, x: (i + 1, (x * weight).sin()), (torch.tensor(0).to("xla"), x)
        )[1:]

    def unrolled(x, weight):
        return [(((x * weight).sin() * weight).sin() * weight).sin()]

    inputs = torch.randn(3), torch.randn(3)
    torch.testing.assert_close(
        with_gradients(on_device, *to_device(inputs)), with_gradients(unrolled, *inputs)
    )


@pytest.mark.parametrize("bound", [int, lambda n: torch.tensor(n).to("xla")])
def test_fori_loop_counts_its_rounds(bound):
    _, result = fori_loop(bound(2), bound(7), lambda x: x * 2, torch.ones(()).to("xla"))
    assert result.item() == 32


def test_accumulated_gradients_are_those_of_the_whole_batch():
    expected, x, y = nn.Linear(3, 2), torch.randn(4, 5, 3), torch.randn(4, 5, 2)
    model = copy.deepcopy(expected).to("xla")
    loss = gradient_accumulation(lambda x, y: F.mse_loss(model(x), y), to_device((x, y)), model)
    assert xm.get_stablehlo().count("stablehlo.while") == 1
    wanted = F.mse_loss(expected(x), y)
    wanted.backward()
    torch.testing.assert_close((loss.cpu(), gradients_of(model)), (wanted.detach(), gradients_of(expected)))


def test_assume_pure_records_its_operators_once_for_each_shape():
    def function(x, y, scale=1):
        return [(x @ y).tanh() * scale]

    pure = assume_pure(function)
    for rows in (2, 2, 3, 2):
        inputs = torch.randn(rows, 3), torch.randn(3, 3)
        torch.testing.assert_close(
            with_gradients(pure, *to_device(inputs)), with_gradients(function, *inputs)
        )
    assert met.counter_value("xla::tanh") == 2
    assert pure(*to_device(inputs), scale=0)[0].sum().item() == 0


def test_a_pure_module_follows_its_weights_and_its_mode():
    module = nn.Sequential(nn.Linear(3, 32), nn.Dropout()).to("xla")
    pure, x = PureModule(module), torch.ones(1, 3).to("xla")
    assert (pure(x) == 0).any()
    nn.init.ones_(module[0].weight)
    torch.testing.assert_close(pure.eval()(x).cpu(), module(x).cpu())


def test_the_scanned_gru_is_pytorchs():
    expected, x = nn.GRU(3, 4, num_layers=2), torch.randn(5, 2, 3)
    gru = GRU(3, 4, num_layers=2)
    gru.load_state_dict(expected.state_dict())
    torch.testing.assert_close(with_gradients(gru.to("xla"), x.to("xla")), with_gradients(expected, x))


def test_eager_mode_launches_each_operator_except_in_a_step():
    x = torch.ones(3).to("xla")
    with eager_mode_context(True):
        y = x.sin().cos()
        assert executions() == 2
        z = torch_xla.compile(lambda y: y.sin().cos())(y)
        assert executions() == 3
    torch.testing.assert_close(z.cpu(), torch.ones(3).sin().cos().sin().cos())


@pytest.mark.parametrize(
    "read",
    [
        torch.Tensor.item,
        torch.Tensor.tolist,
        torch.Tensor.cpu,
        torch.Tensor.nonzero,
        bool,
        torch.ops.aten._local_scalar_dense.default,
        lambda x: torch.igamma(x, x),
        lambda x: torch.masked_select(x, x > 0),
    ],
)
def test_each_way_of_needing_a_traced_value_raises_one_type(device, read):
    with pytest.raises(torch_xla._XLAC.PlaceholderError):
        scan(lambda carry, x: (carry, read(x)), torch.ones(1, device=device), torch.ones(2, 1, device=device))


def test_a_users_error_is_not_taken_for_that_by_its_text(device):
    def body(x):
        raise RuntimeError("this depends on a placeholder")

    with pytest.raises(RuntimeError, match="this depends on"):
        while_loop_op(lambda x: x < 0, body, (torch.ones((), device=device),), ())


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="PyTorch 2.16 has no torch.jit.script")
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_a_scripted_body_that_reads_its_values_runs_on_the_host(device):
    @torch.jit.script
    def double(x):
        return x + x.item()

    [result] = while_loop_op(lambda x: x < 10, lambda x: (double(x),), (torch.ones((), device=device),), ())
    assert (result.item(), met.counter_value("HostLoop")) == (16, 1)


def test_a_body_may_first_use_a_closure_under_vmap(device):
    table, rows = torch.randn(5), torch.tensor([[0, 4], [2, 2]])
    on_device = table.to(device)

    def body(total, row):
        return total + torch.vmap(lambda i: on_device * i)(row).sum(0), None

    total, _ = scan(body, torch.zeros(5, device=device), rows.to(device))
    torch.testing.assert_close(total.cpu(), table * rows.sum())
