"""Operators written in XLA's terms, or in JAX, give what the same ones give in PyTorch."""

import os

import pytest
import torch
import torch.nn.functional as F
from support import to_cpu, to_device

import torch_xla
import torch_xla.core.xla_builder as xb
import torch_xla.core.xla_op_registry as xor
from torch_xla.core.xla_builder import Op, Type
from torch_xla.experimental.assume_pure import j2t_autograd

os.environ["JAX_PLATFORMS"] = "cpu"


def number(x, value, dtype=Type.F32):
    return Op.scalar(x.builder(), value, dtype)


def image(x):
    return x.reshape([1, 1, 4, 4])


def count_to_three(x, y):
    return Op.mkwhile(
        [number(x, 0, Type.S32), x],
        lambda i, x: i < i.scalar_like(3),
        lambda i, x: (i + i.ones_like(), x * x.scalar_like(2)),
    ).get_tuple_element(1)


def pooling_gradient(x, y):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(F.max_pool2d(x[None], 2), x, y[None, :2, :2])[0]


CASES = {
    "arithmetic": (
        lambda x, y: (x * y - x.sin()) / y.exp() + (-x).max(y),
        lambda x, y: (x * y - x.sin()) / y.exp() + (-x).max(y),
    ),
    "integers": (
        lambda x, y: (x * x.scalar_like(9)).cast(Type.S32) / number(x, 2, Type.S32),
        lambda x, y: (x * 9).int().div(2, rounding_mode="trunc"),
    ),
    "clz": (lambda x, y: number(x, 5, Type.S32).clz(), lambda x, y: torch.tensor(29, dtype=torch.int32)),
    "select": (
        lambda x, y: (x > y).select(x @ y, y.transpose([1, 0])),
        lambda x, y: torch.where(x > y, x @ y, y.T),
    ),
    "slices": (
        lambda x, y: Op.concat_in_dim([x.slice([0, 1], [4, 4], [2, 1]), y.slice_in_dim(0, 3, 1).rev([0])], 0),
        lambda x, y: torch.cat([x[::2, 1:], y[:, :3].flip(0)]),
    ),
    "broadcast": (
        lambda x, y: x.broadcast_in_dim([4, 2, 4], [2, 0]),
        lambda x, y: x.T[:, None].expand(4, 2, 4),
    ),
    "iota": (
        lambda x, y: Op.iota(x.builder(), x.shape(), 0),
        lambda x, y: torch.arange(4.0)[:, None].expand(4, 4),
    ),
    "dynamic": (
        lambda x, y: x.dynamic_update_slice(
            y.dynamic_slice([number(x, 9, Type.S32)] * 2, [2, 4]), [number(x, 0, Type.S32)] * 2
        ),
        lambda x, y: torch.cat([y[2:], x[2:]]),
    ),
    "pad": (
        lambda x, y: x.pad(number(x, 7), [(1, 0, 0), (0, -1, 0)]),
        lambda x, y: F.pad(x, (0, -1, 1, 0), value=7),
    ),
    "tuple": (
        lambda x, y: Op.tuple([x + y, Op.call(lambda a, b: a - b, [x, y])]),
        lambda x, y: [x + y, x - y],
    ),
    "reduce": (lambda x, y: x.reduce(number(x, 0), lambda a, b: a + b, [1]), lambda x, y: x.sum(1)),
    "reduce_all": (lambda x, y: x.reduce_all(number(x, -torch.inf), Op.max), lambda x, y: x.max()),
    "map": (lambda x, y: Op.map([x, y], lambda a, b: a * b + a.ones_like(), [0, 1]), lambda x, y: x * y + 1),
    "sort": (
        lambda x, y: Op.sort([x, y], lambda a, b, c, d: a > b, 0),
        lambda x, y: [x.sort(0, True)[0], y.gather(0, x.argsort(0, True))],
    ),
    "while": (count_to_three, lambda x, y: x * 8),
    "conditional": (
        lambda x, y: number(x, False, Type.PRED).mkconditional([x, y], Op.max, Op.min),
        torch.minimum,
    ),
    "max_pool": (
        lambda x, y: image(x).max_pool([1, 1, 2, 2], [1, 1, 2, 2], 0, 1, [2, 3]),
        lambda x, y: F.max_pool2d(image(x), 2),
    ),
    "select_and_scatter": (
        lambda x, y: x.select_and_scatter(
            y.slice([0, 0], [2, 2]), number(x, 0), [2, 2], [2, 2], lambda a, b: a >= b, lambda a, b: a + b
        ),
        pooling_gradient,
    ),
    "conv": (
        lambda x, y: image(x).conv(image(y).slice([0] * 4, [1, 1, 3, 3]), [1, 1], padding="same"),
        lambda x, y: F.conv2d(image(x), image(y)[..., :3, :3], padding=1),
    ),
    "conv_general": (
        lambda x, y: x.reshape([1, 8, 2]).conv_general(
            y.reshape([2, 2, 4]), [2], [(1, 1)], 0, 2, 1, 2, 0, 2, [1], [0], [1]
        ),
        lambda x, y: F.conv1d(x.view(1, 8, 2).mT, y.view(2, 2, 4).permute(2, 1, 0), stride=2, padding=1).mT,
    ),
    "solve": (
        lambda x, y: x.triangualr_solve(y, left_side=True, lower=True, unit_diagonal=True),
        lambda x, y: torch.linalg.solve_triangular(x, y, upper=False, unitriangular=True),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_an_operation_has_xlas_meaning(name):
    built, plain = CASES[name]
    inputs = torch.randn(4, 4), torch.randn(4, 4)
    torch.testing.assert_close(to_cpu(xor.register(name, built)(*to_device(inputs))), plain(*inputs))


def test_an_operator_is_built_once_for_each_shape_and_keyword():
    built = []

    def scale(x, by):
        built.append(by)
        return x * x.scalar_like(by)

    operator = xor.register("scale", scale)
    results = [
        operator(torch.ones(n).to("xla"), by=by).sum().item() for n, by in [(2, 3), (2, 3), (2, 4), (1, 3)]
    ]
    assert (results, built) == ([6, 6, 8, 3], [3, 4, 3])


def test_a_computation_prints_as_hlo_and_checks_its_arguments():
    builder = xb.create_builder("sum")
    x, y = (xb.mkparam(builder, i, xb.mkshape(Type.F32, [2])) for i in range(2))
    computation = (x + y).build("sum")
    assert "f32[2]{0} add(" in xb.get_computation_hlo(computation)
    with pytest.raises(ValueError, match=r"\[2\], but it is float32 \[3\]"):
        xb.xla_computation_as_func(computation)([torch.ones(3).to("xla")] * 2)


def test_a_jax_function_is_traced_once_and_runs_in_the_program():
    import jax

    traces = []

    def function(x, given, power, dtype):
        traces.append(None)
        return {"a": (jax.nn.softmax(x) ** power).astype(dtype), "b": [jax.numpy.cumsum(given["n"])]}

    for _ in range(2):
        x, n = torch.randn(2, 3), torch.tensor([2**40, 1])
        result = xb.call_jax(function, (x.to("xla") * 2, {"n": n.to("xla")}, 2), {"dtype": torch.float16})
        torch.testing.assert_close(
            to_cpu(result), {"a": ((x * 2).softmax(1) ** 2).half(), "b": [n.cumsum(0)]}
        )
    assert len(traces) == 1


def test_a_jax_function_can_have_a_gradient():
    import jax

    x, at = torch.randn(3, requires_grad=True), torch.tensor([0, 2, 2])
    on_device = x.detach().to("xla").requires_grad_()
    j2t_autograd(lambda x, at, scale: (jax.numpy.sin(x[at]) * scale, at))(on_device, at.to("xla"), scale=2)[
        0
    ].sum().backward()
    (x[at].sin() * 2).sum().backward()
    torch.testing.assert_close(on_device.grad.cpu(), x.grad)


def test_jax_functions_whose_helpers_have_one_name_stay_apart():
    import jax

    def calling(inner):
        inner.__name__ = 'main" @helper'
        return lambda x: jax.lax.fori_loop(0, 2, lambda _, y: jax.jit(inner)(y), x)

    x = torch.tensor([1.0, 2.0], device="xla")
    doubled, raised = (xb.call_jax(calling(inner), (x,)) for inner in (lambda y: y * 2, lambda y: y + 1))
    assert (doubled + raised).tolist() == [7, 12]


def test_gather_and_scatter_take_xlas_dimension_numbers():
    def pick_and_add(x, pairs, rows):
        numbers = {"collapsed_slice_dims": [0, 1], "start_index_map": [0, 1], "index_vector_dim": 1}
        picked = xb.mkop("Gather", (x.op, pairs.op), offset_dims=[], slice_sizes=[1, 1], **numbers)
        as_columns = x.gather(rows, [0], [0], [0], 1)
        added = x.scatter(pairs, picked, lambda old, new: old + new, [], [0, 1], [0, 1], 1)
        return Op.tuple([picked, as_columns, added])

    x, pairs, rows = torch.randn(3, 4), torch.tensor([[0, 1], [2, 3], [0, 1]]), torch.tensor([2, 0])
    picked = x[*pairs.T]
    torch.testing.assert_close(
        to_cpu(xor.register("pick_and_add", pick_and_add)(*to_device((x, pairs, rows)))),
        [picked, x[rows].T, x.index_put((*pairs.T,), picked, accumulate=True)],
    )


def test_dimension_numbers_that_do_not_fit_are_refused():
    x, rows = Op(torch.ones(3, 4).to("xla")), Op(torch.tensor([2, 0]).to("xla"))
    for call, message in (
        (lambda: x.gather(rows, [1], [0], [0, 1], 1), r"cannot index the dimensions \[0, 1\]"),
        (lambda: x.gather(rows, [], [0], [0], 1), "keeps 1 dimensions"),
        (lambda: x.gather(rows, [1], [0], [0], 1, slice_sizes=[1, 5]), r"slices of \[1, 5\]"),
        (lambda: x.scatter(rows, x, Op.max, [1], [0], [0], 1), r"must have the shape \[2\]"),
        (lambda: xb.mkop("Fft", [x.op]), "no operation 'Fft'"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_operations_can_be_asked_for_by_xlas_names():
    def by_name(x):
        iota = xb.mkleaf("Iota", x.builder(), shape=x.shape().shape, iota_dimension=0)
        one = xb.mkleaf("Constant", x.builder(), value=torch.tensor(1))
        joined = xb.mkop("ConcatInDim", [xb.mkop("Sub", [x.op, iota.op]).op, x.op], dimension=0)
        part = xb.mkop("DynamicSlice", [joined.op], start_indices=[one.op], slice_sizes=[3])
        return xb.mkop("Convert", [xb.mkop("Log1p", [part.op]).op], to_type=Type.F16)

    result = xor.register("by_name", by_name)(torch.tensor([4.0, 6.0]).to("xla"))
    torch.testing.assert_close(result.cpu(), torch.tensor([5.0, 4.0, 6.0]).log1p().half())


def test_a_serialized_module_becomes_a_computation():
    traced = torch.ones(2, 3).to("xla")
    context = torch_xla._XLAC.lowering.LoweringContext()
    context.build([traced.erf(), traced.sum(1) > 0])
    computation = xb.computation_from_module_proto("both", context.hlo())
    x = torch.randn(2, 3)
    results = xor.register("both", lambda x: Op.call(computation, [x], x.builder()))(x.to("xla"))
    torch.testing.assert_close(to_cpu(results), [x.erf(), x.sum(1) > 0])
    for damaged in b"", b"no module", context.hlo()[:99]:
        with pytest.raises(ValueError, match="damaged is not a valid module"):
            xb.computation_from_module_proto("damaged", damaged)
