"""A GRU whose steps in time are a loop, so that its program does not grow with the sequence."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_xla._internal.tracing.structure import is_on_device
from torch_xla.experimental.scan import scan


class GRU(nn.GRU):
    """`torch.nn.GRU`, with the same arguments, parameters and results.

    A packed sequence, or an input that is not on the device, takes PyTorch's own way.
    """

    def forward(self, input, hx=None):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN201  # As nn.GRU's.
        if not is_on_device(input) or input.dim() not in (2, 3) or input.numel() == 0:
            return super().forward(input, hx)
        if hx is not None and hx.dim() != input.dim():
            raise RuntimeError(f"GRU: for a {input.dim()}-D input, hx must be too, but is {hx.dim()}-D")
        batch_dim, is_batched = int(not self.batch_first), input.dim() == 3
        if not is_batched:
            input, hx = input.unsqueeze(batch_dim), None if hx is None else hx.unsqueeze(1)
        if hx is None:
            hx = input.new_zeros(self.get_expected_hidden_size(input, None))
        self.check_forward_args(input, hx, None)
        output, last = _run_layers(self, input.movedim(batch_dim, 1), hx)
        output = output.movedim(1, batch_dim)
        return (output, last) if is_batched else (output.squeeze(batch_dim), last.squeeze(1))


def _run_layers(gru: GRU, sequence: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    weights: Any = gru.all_weights
    directions, last = 1 + gru.bidirectional, []
    for layer in range(gru.num_layers):
        if layer:
            sequence = F.dropout(sequence, gru.dropout, gru.training)
        outputs = []
        for backwards in range(directions):
            index = layer * directions + backwards
            hidden, output = _run_direction(
                sequence.flip(0) if backwards else sequence, first[index], *weights[index]
            )
            outputs.append(output.flip(0) if backwards else output)
            last.append(hidden)
        sequence = torch.cat(outputs, -1)
    return sequence, torch.stack(last)


def _run_direction(
    sequence: Tensor,
    first: Tensor,
    input_weight: Tensor,
    hidden_weight: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    def step(hidden: Tensor, from_input: Tensor) -> tuple[Tensor, Tensor]:
        input_reset, input_update, input_new = from_input.chunk(3, -1)
        reset, update, new = F.linear(hidden, hidden_weight, hidden_bias).chunk(3, -1)
        new = torch.tanh(input_new + torch.sigmoid(input_reset + reset) * new)
        hidden = (new + torch.sigmoid(input_update + update) * (hidden - new)).to(hidden.dtype)
        return hidden, hidden

    # The input's share needs no loop.
    return scan(step, first, F.linear(sequence, input_weight, input_bias))
