"""What pads a jagged tensor, such as pooling after attention, stays on the device."""

import pytest
import torch
from support import to_cpu

import torch_xla.debug.metrics as met

aten = torch.ops.aten
FUNCTIONS = {
    "padded": lambda x: x.to_padded_tensor(-1.5),
    "cut": lambda x: x.detach().to_padded_tensor(0.0, (4, 2, 3, 2)),
    "mean": lambda x: x.detach().mean(1),
    "amax": lambda x: x.amax(1),
    "softmax": lambda x: x.detach().softmax(1).values(),
    "bools": lambda x: (x > 0).to_padded_tensor(True),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("bounds", [[0, 3, 4, 8, 9], [0, 0, 4, 9, 9]])
def test_padding_gives_the_cpus_values_and_gradients(name, bounds):
    rows = torch.randn(9, 3, 2)

    def on(device):
        values, offsets = rows.to(device).requires_grad_(), torch.tensor(bounds, device=device)
        result = FUNCTIONS[name](torch.nested.nested_tensor_from_jagged(values, offsets, max_seqlen=5))
        return result, torch.autograd.grad(result.sin().nansum(), values) if result.requires_grad else ()

    torch.testing.assert_close(to_cpu(on("xla")), on("cpu"), equal_nan=True)
    assert met.executed_fallback_ops() == []


@pytest.mark.parametrize("bounds", [[0, 3], [0, 1, 3]])
def test_the_last_offset_is_the_default_count_of_rows(bounds):
    dense, offsets = torch.randn(len(bounds) - 1, 4, 2), torch.tensor(bounds, dtype=torch.int32)
    found = aten._padded_dense_to_jagged_forward(dense.to("xla"), [offsets.to("xla")])
    assert torch.equal(found.cpu(), aten._padded_dense_to_jagged_forward(dense, [offsets]))


@pytest.mark.parametrize("bounds", [[0, 4, 3], [0, 2, 6], [-1, 2, 5]])
def test_bad_offsets_raise_at_the_read(bounds):
    offsets = [torch.tensor(bounds).to("xla")]
    with pytest.raises(ValueError, match="offsets that fall, or that leave its 5 rows"):
        aten._jagged_to_padded_dense_forward(torch.ones(5, 2).to("xla"), offsets, [4]).cpu()
    with pytest.raises(ValueError, match="must rise to its 5 rows, in steps of up to the padded 4"):
        aten._padded_dense_to_jagged_forward(torch.ones(2, 4, 2).to("xla"), offsets, 5).cpu()
