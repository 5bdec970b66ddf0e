"""Programs that differ in one detail must never be taken for each other."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import compiles, to_cpu, to_device

import torch_xla

# Each takes two square matrices and a number from 0 to 2, which stands for an attribute or a scalar.
OPERATIONS = {
    "add": lambda x, y, n: torch.add(x, y, alpha=n),
    "subtract": lambda x, y, n: x - y - n,
    "scale": lambda x, y, n: x * (1, 1.0, True)[n] + y,
    "product": lambda x, y, n: (x.double() @ y.double()).clamp(-9, 9 + n),
    "power": lambda x, y, n: x.clamp(-3, 3) ** n,
    "maximum": lambda x, y, n: torch.maximum(x, y[n]),
    "sum": lambda x, y, n: x + y.sum((0, 1, (0, 1))[n], keepdim=True),
    "cumsum": lambda x, y, n: x.cumsum(n - 1),
    "triu": lambda x, y, n: x.triu(n - 1),
    "flip": lambda x, y, n: x.flip(((0,), (1,), (0, 1))[n]),
    "cast": lambda x, y, n: x.to((torch.int32, torch.float64, torch.int64)[n]),
    "transpose": lambda x, y, n: x.t() if n else x,
    "window": lambda x, y, n: torch.cat([x, y])[n : n + 3],
    "strided": lambda x, y, n: torch.cat([x, y]).as_strided((3, 3), (n + 1, 3 - n)).clone(),
    "write_row": lambda x, y, n: (x[n].copy_(y[0].clone()), x)[1],
    "write_column": lambda x, y, n: (x[:, n].copy_(y[0].clone()), x)[1],
    "decrement": lambda x, y, n: x.sub_(n),
}

OPERAND = st.integers(0, 7)
STEP_FIELDS = [st.sampled_from(list(OPERATIONS)), OPERAND, OPERAND, st.integers(0, 2)]
INPUT_FORMS = st.sampled_from(["plain", "transposed", "integer", "the first again"])


@st.composite
def nearly_equal_programs(draw):
    """A program is its inputs' forms, its steps, and which of the first values it keeps."""
    steps = draw(st.integers(2, 5))
    fields = [INPUT_FORMS] * 3 + [st.booleans()] * (3 + steps - 1) + STEP_FIELDS * steps
    first = [draw(field) for field in fields]
    changed = draw(st.sampled_from(range(len(fields))[::-1]))
    second = list(first)
    second[changed] = draw(fields[changed].filter(lambda value: value != first[changed]))
    cut = 3 + 3 + steps - 1
    return [
        (flat[:3], [flat[i : i + 4] for i in range(cut, len(flat), 4)], [*flat[3:cut], True])
        for flat in (first, second)
    ]


def run(program, matrices):
    forms, steps, kept = program
    values = []
    for form, matrix in zip(forms, matrices, strict=True):
        matrix = {"transposed": matrix.t(), "integer": matrix.int()}.get(form, matrix)
        values.append(values[0] if values and form == "the first again" else matrix)
    for name, x, y, number in steps:
        values.append(OPERATIONS[name](values[-1 - x % len(values)], values[-1 - y % len(values)], number))
    return [value for is_kept, value in zip(kept, values, strict=True) if is_kept]


@pytest.mark.parametrize("examples", [60, pytest.param(600, marks=pytest.mark.slow)])
def test_nearly_equal_programs_each_give_their_own_results(examples):
    @settings(max_examples=examples)
    @given(nearly_equal_programs())
    def holds(programs):
        def check(program):
            matrices = [torch.randint(-4, 5, (3, 3)).float() for _ in range(3)]
            actual = run(program, to_device(matrices))
            torch_xla.sync()
            torch.testing.assert_close(to_cpu(actual), run(program, matrices), rtol=0, atol=0)

        for program in programs:
            check(program)
        # They went through the cache: the same programs on new data compile nothing.
        compiled = compiles()
        for program in programs:
            check(program)
        assert compiles() == compiled

    holds()


def test_the_default_dtype_is_part_of_the_key(device):
    x = torch.tensor([1, 2], device=device)
    assert (x / 3).cpu().dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert (x / 3).tolist() == [1 / 3, 2 / 3]
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_sign_of_a_zero_scalar_is_kept(device):
    x = torch.ones(1, device=device)
    assert [(1 / (x * zero)).item() for zero in (0.0, -0.0)] == [torch.inf, -torch.inf]
