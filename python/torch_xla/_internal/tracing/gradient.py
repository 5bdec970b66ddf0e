"""A traced function's backward pass, as a second function of the program. A loop's is a loop in reverse."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._internal.device import offloading
from torch_xla._internal.tracing.body import Roles, Saving
from torch_xla._internal.tracing.trace import Input, Trace, forked_generator, handle_of, placeholder_like


class Gradient:
    """The forward pass that keeps what the backward pass reads, and that backward pass."""

    def __init__(
        self,
        trace: Trace,
        inputs: list[Input],
        results: list[Tensor],
        forward: range,
        roles: Roles | None,
        saving: Saving,
    ) -> None:
        """Traces the backward pass of the records in `forward`. There are no roles for a call.

        What only the backward pass closes over is appended to `inputs`.
        """
        self._device, self._roles, self._loops = trace.device, roles or Roles(), roles is not None
        carried, varying = self._roles.carried, self._roles.varying
        self.differentiable = [
            j for j, result in enumerate(results) if (inputs[j] if j < carried else result).requires_grad
        ]
        cotangents = {j: placeholder_like(results[j]) for j in self.differentiable}
        known = len(trace.closures)
        sources = [j for j in self.differentiable if results[j].requires_grad]
        trace.backward([results[j] for j in sources], [cotangents[j].clone() for j in sources])
        inputs += (late for _, late in trace.closures[known:])

        # A loop carries the gradients of what was carried and the sums of the invariants', and stacks the rest.
        grads = {i: each.root.grad for i, each in enumerate(inputs) if each.root.grad is not None}
        threaded = [j for j in self.differentiable if j < carried]
        self._summed = [i for i in grads if i >= varying and self._loops]
        sums = [placeholder_like(inputs[i].placeholder) for i in self._summed]
        self._sum_types = [(total.shape, total.dtype) for total in sums]
        grads |= {i: total + grads[i] for i, total in zip(self._summed, sums, strict=True)}
        grads |= {j: torch.zeros_like(cotangents[j]) for j in threaded if j not in grads}
        self._targets = list(dict.fromkeys([*threaded, *self._summed, *grads]))
        self._operand_count, self._result_count, self._threaded = len(inputs), len(results), len(threaded)
        outputs = [grads[i].clone() for i in self._targets]
        backward = range(forward.stop if saving is Saving.ALL else forward.start, _XLAC.tape_position())

        placeholders = [each.placeholder for each in inputs]
        given = list(cotangents.values())
        given[len(threaded) : len(threaded)] = sums
        read = trace.capture(given, outputs, backward).constants
        residuals, invariants = self._sort_reads(trace, read, placeholders, forward)
        self._offloaded = len(residuals) if saving is Saving.CARRY_ON_HOST else 0
        self._forward = trace.capture(placeholders, [*results, *residuals], forward)
        self._invariants = trace.capture(placeholders[varying:], invariants, forward) if invariants else None
        parameters = [*given, *residuals, *(placeholders[i] for i in self._kept), *invariants]
        self._backward = trace.capture(parameters, outputs, backward)
        self._is_random = trace.is_random(self._backward, parameters)
        same_each_iteration = len(invariants) + sum(i >= varying for i in self._kept)
        threads = len(threaded) + len(sums)
        self._backward_roles = Roles(threads, len(parameters) - threads - same_each_iteration)

    def _sort_reads(
        self, trace: Trace, read: list[Tensor], placeholders: list[Tensor], forward: range
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Notes the operands that are kept as they are. Returns the values to keep from each iteration, and once."""
        position_of = {handle_of(placeholder): i for i, placeholder in enumerate(placeholders)}
        invariant = placeholders[self._roles.varying :]

        def is_invariant(value: Tensor) -> bool:
            if not (self._loops and invariant):
                return False
            alone = trace.capture(invariant, [value], forward)
            return not any(map(_XLAC.depends_on_placeholder, alone.constants)) and not trace.is_random(
                alone, invariant
            )

        self._kept: list[int] = []
        residuals: list[Tensor] = []
        invariants: list[Tensor] = []
        for value in filter(_XLAC.depends_on_placeholder, read):
            if (position := position_of.get(handle_of(value), -1)) >= self._roles.carried:
                self._kept.append(position)
            else:
                (invariants if is_invariant(value) else residuals).append(value)
        self._kept.sort()
        return residuals, invariants

    def forward(self, operands: Sequence[Tensor], length: int | None) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the results, and what to save for `backward`."""
        # A recomputation must repeat the forward pass's random ops.
        state = [_XLAC.default_generator(self._device.index).get_state()] if self._is_random else []
        if self._offloaded:
            offloading.say_if_it_saves_nothing()
        results = self._roles.run(self._forward, operands, length, offloaded=self._offloaded)
        # A clone shares the value, and is safe from later writes.
        saved = [*results[self._result_count :], *(operands[i].detach().clone() for i in self._kept)]
        if self._invariants is not None:
            saved += self._invariants.call(operands[self._roles.varying :])
        return results[: self._result_count], [*saved, *state]

    def backward(
        self, saved: Sequence[Tensor], grads: Sequence[Tensor], length: int | None
    ) -> list[Tensor | None]:
        """From a gradient for each result to one for each operand."""
        given = [grads[j] for j in self.differentiable]
        given[self._threaded : self._threaded] = (
            torch.zeros(shape, dtype=dtype, device=self._device) for shape, dtype in self._sum_types
        )
        saved, state = (saved[:-1], saved[-1]) if self._is_random else (saved, None)
        with forked_generator(self._device, state):
            outputs = self._backward_roles.run(self._backward, [*given, *saved], length, reverse=True)
        by_operand = dict(zip(self._targets, outputs, strict=True))
        return [by_operand.get(i) for i in range(self._operand_count)]
