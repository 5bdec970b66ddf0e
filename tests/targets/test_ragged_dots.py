"""A TPU's grouped matmuls are ragged dots. No compiler for the CPU has those, so JAX's own expansion stands in."""

import re

import numpy as np
import pytest
import torch
from absent_gpu import compile_for_h100
from support import to_device
from targets.programs import only_recording, program

ROWS = 24


def with_jaxs_expansion(text):
    import jax

    from torch_xla._internal.interop.mlir_bindings import import_module

    call = re.search(r'"chlo.ragged_dot"(\(.*?\)) \{(.*)\} : \((.*?)\) ->', text)
    axes = {name: [int(axis)] for name, axis in re.findall(r"(\w+)_dimensions = \[(\d)\]", call[2])}
    summed = axes["lhs_contracting"], axes["rhs_contracting"]
    numbers = jax.lax.RaggedDotDimensionNumbers(
        (summed, ([], [])), axes["lhs_ragged"], axes.get("rhs_group", [])
    )
    operands = [
        np.zeros(list(map(int, shape.split("x"))), {"f": np.float32, "i": np.int32}[kind])
        for shape, kind in re.findall(r"tensor<([\dx]+)x(\w)32>", call[3])
    ]
    lowered = jax.jit(lambda *x: jax.lax.ragged_dot_general(*x, numbers)).lower(*operands)
    expansion = import_module(lowered.compiler_ir("stablehlo"))
    text = text.replace(call[0], f'"func.call"{call[1]} {{callee = {expansion.main}}} : ({call[3]}) ->')
    return text.replace("func.func @main", expansion.declarations + "func.func @main")


def on_jaxlib(text, tensors):
    """Each parameter is known by its shape."""
    import jax.extend

    arrays = {"x".join(map(str, each.shape)): jax.device_put(each.numpy()) for each in tensors}
    shapes = re.findall(r"tensor<([\dx]+)x", re.search(r"@main\((.*?)\) ->", text)[1])
    client = jax.extend.backend.get_backend()
    (result,) = client.compile_and_load(text, client.devices()[:1]).execute([arrays[each] for each in shapes])
    return torch.from_numpy(np.array(result))


@pytest.mark.slow
@pytest.mark.parametrize(("start", "ends"), [(None, [4, 4, ROWS]), (None, [0, 9, 20]), (5, [7, 7, 19])])
@pytest.mark.parametrize("form", ["rows", "sums"])
def test_each_group_meets_only_its_own_rows(form, start, ends):
    first, second = map(torch.randn, [(ROWS, 8), (3, 8, 4)] if form == "rows" else [(4, ROWS), (ROWS, 8)])
    bounds = [torch.tensor(ends).int(), None if start is None else torch.tensor([start]).int()]
    operands = to_device([first, second, *bounds])
    with only_recording():
        text = program("tpu", [getattr(torch.ops.lazuli, f"grouped_{form}")(*operands, torch.float32)])
    assert text.count('"chlo.ragged_dot"') == 1 and "dot_general" not in text
    compile_for_h100(text)  # XLA itself takes the operation.

    groups = list(map(slice, [start or 0, *ends], ends))
    if form == "rows":
        expected = torch.zeros(ROWS, 4)
        for own, matrix in zip(groups, second, strict=True):
            expected[own] = first[own] @ matrix
    else:
        expected = torch.stack([first[:, own] @ second[own] for own in groups])
    given = [each for each in (first, second, *bounds) if each is not None]
    torch.testing.assert_close(on_jaxlib(with_jaxs_expansion(text), given), expected)
