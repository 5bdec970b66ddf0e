"""Placeholders, and the recorded graph as text."""

import re

import pytest
import torch
from on_devices import grid, on_devices, sharded, spec_for
from support import compiles, executions, samples
from torch import nn
from torch.nn import functional

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
from torch_xla import _XLAC
from torch_xla.core.xla_builder import create_placeholder_tensor

NODE = re.compile(r"  %(\d+) = (.+?) (\w+::\w+)\((.*?)\), xla_shape=\2(.*)")


def placeholder(*shape, dtype=torch.float32):
    return create_placeholder_tensor(shape, dtype)


def nodes_of(tensors):
    """Each line's shape, operator, operands and attributes. The text must be well formed."""
    first, *lines, last = _XLAC._get_xla_tensors_text(tensors).splitlines()
    assert (first, last) == ("IR {", "}")
    nodes = []
    for line in lines:
        number, shape, name, operands, attributes = NODE.fullmatch(line).groups()
        assert int(number) == len(nodes)
        assert all(int(operand) < len(nodes) for operand in re.findall(r"%(\d+)", operands))
        nodes.append((shape, name, operands, attributes))
    assert sorted(map(int, re.findall(r"ROOT=(\d+)", "".join(lines)))) == list(range(len(tensors)))
    return nodes


def signature_of(tensors):
    [entry] = [line for line in _XLAC._get_xla_tensors_hlo(tensors).splitlines() if line.startswith("ENTRY")]
    parameters, results = re.fullmatch(r"ENTRY \S+ \((.*)\) -> \((.*)\) \{", entry).groups()
    return re.findall(r"(p\d+)\.\d+: (\w+\[[\d,]*\])", parameters), re.findall(r"\w+\[[\d,]*\]", results)


def test_a_placeholder_has_a_type_and_no_value(device):
    tensor, real = placeholder(1 << 20, 1 << 20, dtype=torch.int8), torch.ones(2).to(device)
    assert (tensor.shape, tensor.dtype, tensor.device) == ((1 << 20, 1 << 20), torch.int8, device)
    assert [_XLAC._is_placeholder(each) for each in (tensor, tensor + 1, real)] == [True, False, False]
    for read in torch.Tensor.cpu, torch.Tensor.tolist, torch.nonzero, lambda x: x.sum().item():
        with pytest.raises(RuntimeError, match="placeholder"):
            read(placeholder(3))


def test_real_work_goes_on_beside_a_placeholder(device):
    real = torch.ones(3, device=device) * 2
    mixed = placeholder(3) + real
    torch_xla.sync()
    assert (real + 1).tolist() == [3] * 3
    assert [name for _, name, *_ in nodes_of([mixed])] == ["xla::device_data"] * 2 + ["aten::add"]


def test_a_placeholder_that_is_overwritten_has_a_value():
    tensor = placeholder(2).copy_(torch.tensor([1.0, 2.0]))
    assert not _XLAC._is_placeholder(tensor) and tensor.tolist() == [1, 2]


def test_handles_tell_values_apart(device):
    first, second, real = placeholder(2), placeholder(2), torch.ones(2).to(device)
    handles = _XLAC._get_tensors_handle([first, second, real, first])
    assert len(set(handles)) == 3 and handles[0] == handles[3]


def test_the_text_has_a_line_for_each_operator_and_each_distinct_input():
    x, weight = placeholder(5, 3, dtype=torch.bfloat16), placeholder(3, 3, dtype=torch.bfloat16)
    values, indices = (x.cos() @ weight @ weight).max(1)
    assert _XLAC._get_xla_tensors_text([indices, values]) == (
        "IR {\n"
        "  %0 = bf16[3,3]{1,0} xla::device_data(), xla_shape=bf16[3,3]{1,0}\n"
        "  %1 = bf16[5,3]{1,0} xla::device_data(), xla_shape=bf16[5,3]{1,0}\n"
        "  %2 = bf16[5,3]{1,0} aten::cos(%1), xla_shape=bf16[5,3]{1,0}\n"
        "  %3 = bf16[5,3]{1,0} aten::mm(%2, %0), xla_shape=bf16[5,3]{1,0}\n"
        "  %4 = bf16[5,3]{1,0} aten::mm(%3, %0), xla_shape=bf16[5,3]{1,0}\n"
        "  %5 = (bf16[5]{0}, s64[5]{0}) aten::max(%4), xla_shape=(bf16[5]{0}, s64[5]{0}), num_outputs=2, dim=1, "
        "keepdim=False, ROOT=1, ROOT=0\n"
        "}\n"
    )


def test_the_text_shows_python_numbers_and_views():
    nodes = nodes_of([placeholder(4, 6)[1:].t() * 2.5])
    assert [shape for shape, *_ in nodes] == ["f32[4,6]{1,0}", "f32[6,3]{1,0}", "f32[6,3]{1,0}"]
    assert "offset=6" in nodes[1][3] and "2.5" in nodes[2][3]


def test_parameters_are_numbered_depth_first_from_each_operators_last_operand():
    a, b, c, d = (placeholder(*shape) for shape in [(1, 2), (2, 3), (3, 4), (4,)])
    assert signature_of([a @ b @ c, d.sin()]) == (
        [("p0", "f32[3,4]"), ("p1", "f32[2,3]"), ("p2", "f32[1,2]"), ("p3", "f32[4]")],
        ["f32[1,4]", "f32[4]"],
    )


def training_step(device):
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Dropout(), nn.Flatten(), nn.Linear(12, 5))
    logits = model.to(device)(placeholder(2, 2, 4, 4))
    functional.cross_entropy(logits, placeholder(2, dtype=torch.int64)).backward()
    torch.optim.AdamW(model.parameters()).step()
    return list(model.parameters())


def written_through_a_view(device):
    base = torch.zeros(3, 4, device=device)
    base[1:, ::2] = placeholder(2, 2)
    return [base, base[0]]


GRAPHS = {
    "nothing": lambda device: [],
    "an input, twice": lambda device: [placeholder(2)] * 2,
    "no input": lambda device: [torch.arange(3, device=device), torch.empty(2, device=device)],
    "no element, no dimension": lambda device: [placeholder(0, 3).sum(), placeholder(0, 3) + 1],
    "other dtypes": lambda device: [placeholder(2, dtype=torch.complex64).conj(), placeholder(2) > 0],
    "several results": lambda device: list(placeholder(4, 3).sort(0)),
    "a write": written_through_a_view,
    "training": training_step,
}
HLO_NAMES = {torch.float32: "f32", torch.int64: "s64", torch.bool: "pred", torch.complex64: "c64"}


@pytest.mark.parametrize("graph", GRAPHS)
def test_any_graph_is_printed_and_nothing_runs(graph, device):
    tensors = GRAPHS[graph](device)
    inputs = [shape.partition("{")[0] for shape, name, *_ in nodes_of(tensors) if name == "xla::device_data"]
    parameters, results = signature_of(tensors)
    assert [shape for _, shape in parameters] == inputs
    assert results == [f"{HLO_NAMES[each.dtype]}[{','.join(map(str, each.shape))}]" for each in tensors]
    assert (compiles(), executions(), samples("TransferFromDeviceTime")) == (0, 0, 0)


@pytest.mark.parametrize("call", [_XLAC._get_xla_tensors_text, _XLAC._get_xla_tensors_hlo, xm.get_stablehlo])
def test_only_tensors_on_one_device_are_printed(call):
    with pytest.raises(RuntimeError, match="cpu"):
        call([torch.ones(2)])
    with pytest.raises(RuntimeError, match="xla:1"):
        call([torch.ones(2, device="xla:0"), torch.ones(2, device="xla:1")])


@on_devices()
def test_the_texts_show_shardings():
    result = sharded(torch.ones(3, 8), "x", "y").sin()
    xs.mark_sharding(result, grid(), ("y", None))
    hlo = _XLAC._get_xla_tensors_hlo([result])
    assert f"f32[3,8]{{1,0}} parameter(0), sharding={spec_for('x', 'y')}" in hlo
    assert f'custom_call_target="Sharding", sharding={spec_for("y", None)}' in hlo
    assert [attributes for *_, attributes in nodes_of([result])] == [
        f", sharding={spec_for('x', 'y')}",
        "",
        f", sharding={spec_for('y', None)}, ROOT=0",
    ]
    assert "mhlo.num_partitions = 8" in xm.get_stablehlo([result])
