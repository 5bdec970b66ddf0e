"""`nn.RNN`, `nn.GRU` and `nn.LSTM` as loops.

PyTorch's own version records some twenty operators for each position, and a long sequence takes minutes to compile.
It is still used for packed sequences, projections, and tensors that are being traced or transformed.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from torch_xla import _XLAC

_KINDS = ("rnn_tanh", "rnn_relu", "gru", "lstm")
OPERATORS = tuple(f"aten::{kind}.input" for kind in _KINDS)
_SHORTEST_LOOP = 4


def register() -> None:
    for kind, name in zip(_KINDS, OPERATORS, strict=True):
        torch.library.impl(name, ("XLA", "AutogradXLA"), functools.partial(_run, kind))


def _run(kind: str, input: Tensor, hx: Any, params: Sequence[Tensor], *options: Any) -> tuple[Tensor, ...]:
    has_biases, layers, dropout, is_training, is_bidirectional, batch_first = options
    firsts, directions, each = (hx if kind == "lstm" else [hx]), 1 + is_bidirectional, 4 if has_biases else 2
    sequence = input.transpose(0, 1) if batch_first and input.dim() == 3 else input
    if not _suits_loop(kind, sequence, firsts, params, layers * directions, each):
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        results: tuple[Tensor, ...] = getattr(torch.ops.aten, kind).input._op_dk(
            composite, input, hx, params, *options
        )
        return results
    states, cells = [], []
    for layer in range(layers):
        if layer and dropout:
            sequence = F.dropout(sequence, dropout, is_training)
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            weights = [*params[index * each : (index + 1) * each], None, None]
            is_reversed = index % directions == 1
            from_input = F.linear(sequence.flip(0) if is_reversed else sequence, weights[0], weights[2])  # type: ignore[arg-type]
            # Autocast has chosen that dtype.
            weight, bias = (x if x is None else x.to(from_input.dtype) for x in (weights[1], weights[3]))
            output, cell = _Recurrence.apply(
                kind, from_input, firsts[0][index], firsts[-1][index], weight, bias
            )
            outputs.append(output.flip(0) if is_reversed else output)
            states.append(output[-1])
            cells.append(cell)
        sequence = torch.cat(outputs, -1)
    lasts = map(torch.stack, (states, cells)[: len(firsts)])
    return sequence.transpose(0, 1) if batch_first else sequence, *lasts


def _suits_loop(
    kind: str, sequence: Tensor, firsts: Sequence[Tensor], params: Sequence[Tensor], count: int, each: int
) -> bool:
    """What is wrong is left to PyTorch's checks."""
    tensors = sequence, *firsts, *params
    if (
        not all(map(_XLAC.has_cell, tensors))
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    ):
        return False
    if (
        sequence.dim() != 3
        or len(sequence) < _SHORTEST_LOOP
        or len(params) != count * each
        or len(firsts) != 1 + (kind == "lstm")
    ):
        return False
    shape = count, sequence.size(1), params[1].size(-1)
    dtypes = {x.dtype for x in (firsts if torch.is_autocast_enabled("xla") else tensors)}
    return (
        all(x.shape == shape for x in firsts)
        and len(dtypes) == 1
        and all(x.is_floating_point() and x.numel() for x in tensors)
    )


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kind: str, *operands: Tensor | None) -> tuple[Tensor, Tensor]:
        states, cell, saved = torch.ops.lazuli.recurrence(kind, *operands)
        ctx.kind = kind
        ctx.save_for_backward(states, saved, *operands)
        return states, cell

    @staticmethod
    def backward(ctx: Any, of_states: Tensor, of_cell: Tensor) -> tuple[Tensor | None, ...]:
        states, saved, *operands = ctx.saved_tensors
        with torch._C._DisableAutocast():
            if torch.is_grad_enabled():
                return None, *_differentiable_gradients(ctx.kind, operands, of_states, of_cell)
            _, first, _, weight, bias = operands
            of_input, of_gates, *of_firsts = torch.ops.lazuli.recurrence_backward(
                ctx.kind, of_states, of_cell, saved, weight
            )
            before = torch.cat([first[None], states[:-1]]).to(weight.dtype)
            of_weight = of_gates.flatten(0, 1).T @ before.flatten(0, 1)
            return None, of_input, *of_firsts, of_weight, None if bias is None else of_gates.sum((0, 1))


def _differentiable_gradients(kind: str, operands: list[Any], *grads: Tensor) -> list[Tensor | None]:
    own = [x if x is None else x.view_as(x) for x in operands]  # One tensor may be several operands.
    wanted = [x for x in own if x is not None and x.requires_grad]
    results = torch.ops.lazuli.unrolled_recurrence(kind, *own)
    pairs = [(result, grad) for result, grad in zip(results, grads, strict=False) if result.requires_grad]
    outputs, weights = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(outputs, wanted, weights, create_graph=True, allow_unused=True))
    return [next(found) if x is not None and x.requires_grad else None for x in own]
