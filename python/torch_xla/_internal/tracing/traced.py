"""A Python function, traced once, that then runs as one operator: with its gradients and its writes."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torch_xla import _XLAC
from torch_xla._internal.tracing.body import Roles, Saving
from torch_xla._internal.tracing.gradient import Gradient
from torch_xla._internal.tracing.structure import Structure, is_on_device
from torch_xla._internal.tracing.trace import Input, Trace, lifted, tracing

# From the proxies to the next carried values, and any nested outputs.
Step = Callable[[list[Tensor]], tuple[Sequence[Tensor], Any]]


class CarryMismatchError(ValueError):
    """An iteration does not return what the next one takes."""


class Traced:
    """The function's operands are the tensors that it is given, and those that it closes over.

    In a loop, the closures that it writes to are its `state`, and are carried after the given carry.
    """

    def __init__(
        self, step: Step, tensors: Sequence[Tensor], roles: Roles | None = None, saving: Saving = Saving.ALL
    ) -> None:
        """Without roles the function is called, and not looped."""
        self._given = roles or Roles()
        self.device = tensors[0].device if tensors else torch.device("xla", _XLAC.current_device())
        for tensor in tensors:
            if tensor.device != self.device:
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two devices, "
                    f"{self.device} and {tensor.device}!"
                )
        # A carry that starts without a gradient may have one after an iteration, and is then traced again with one.
        promoted: set[int] = set()
        while True:
            with tracing(self.device, promoted) as trace:
                start = _XLAC.tape_position()
                inputs, results = self._run(trace, step, tensors, loops=roles is not None)
                forward = range(start, _XLAC.tape_position())
                carries = zip(inputs[: self.roles.carried], results, strict=False)
                if late := {
                    each.key for each, new in carries if new.requires_grad and not each.requires_grad
                }:
                    promoted |= late
                    continue
                self.gradient = None
                if any(result.requires_grad for result in results):
                    known = len(trace.closures)
                    self.gradient = Gradient(trace, inputs, results, forward, roles and self.roles, saving)
                    self.closures += (tensor for tensor, _ in trace.closures[known:])
                self.body = trace.capture([each.placeholder for each in inputs], results, forward)
                return

    def _run(
        self, trace: Trace, step: Step, tensors: Sequence[Tensor], loops: bool
    ) -> tuple[list[Input], list[Tensor]]:
        """Runs the function, and returns its inputs and results in the order of the roles."""
        carried, varying = self._given.carried, self._given.varying
        inputs = [
            trace.input(i, tensor, is_sliced=carried <= i < varying, is_copy=i < carried)
            for i, tensor in enumerate(tensors)
        ]
        with trace:
            carry, nested = step([each.proxy for each in inputs])
        self.outputs, outputs = Structure.split(nested)
        carry, outputs = trace.lift(list(carry)), trace.lift(outputs)
        _check_carry(inputs[:carried], carry)
        _check_constants(self.outputs, self.device)

        state = [(tensor, each) for tensor, each in trace.closures if loops and each.is_written]
        others = [(tensor, each) for tensor, each in trace.closures if not (loops and each.is_written)]
        self.state, self.closures = [tensor for tensor, _ in state], [tensor for tensor, _ in others]
        self.roles = Roles(carried + len(state), self._given.sliced)
        inputs = [
            *inputs[:carried],
            *(each for _, each in state),
            *inputs[carried:],
            *(each for _, each in others),
        ]
        results = [*carry, *(each.proxy for _, each in state), *outputs]
        # For each written operand, the result that has its new value, and whether autograd saw the write.
        self.writes: dict[int, tuple[int, bool]] = {}
        for i, each in enumerate(inputs):
            if i >= carried and each.is_written:
                self.writes[i] = (i if i < self.roles.carried else len(results)), each.has_new_version
                results += [each.proxy] if i >= self.roles.carried else []
        return inputs, [result.clone() for result in results]

    def __call__(self, tensors: Sequence[Tensor], length: int | None = None) -> tuple[list[Tensor], Any]:
        """Returns the last carry, and the outputs. A loop has a length, and stacks its outputs."""
        operands = self.operands(tensors)
        if self.gradient is None:
            return self.finish(operands, self.roles.run(self.body, operands, length))
        forward = functools.partial(self.gradient.forward, length=length)
        backward = functools.partial(self.gradient.backward, length=length)
        return self.finish(
            operands, WithGradient.apply(forward, backward, self.gradient.differentiable, *operands)
        )

    def operands(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        carried = self._given.carried
        operands: list[Tensor] = lifted([*tensors[:carried], *self.state, *tensors[carried:], *self.closures])
        if seen_writes := [i for i, (_, is_seen) in self.writes.items() if is_seen]:
            users = collections.Counter(map(_XLAC._xla_get_tensor_id, operands[carried:]))
            for i in seen_writes:
                if users[_XLAC._xla_get_tensor_id(operands[i])] > 1:
                    raise RuntimeError(
                        f"a traced function writes to a tensor of shape {list(operands[i].shape)} that shares "
                        "its memory with another of its inputs; clone one of them, or take the views inside"
                    )
        return operands

    def finish(self, operands: Sequence[Tensor], results: Sequence[Tensor]) -> tuple[list[Tensor], Any]:
        """Makes the function's writes, and returns its carry and outputs."""
        for i, (j, is_seen) in self.writes.items():
            target = operands[i]
            if is_seen:
                is_parameter = target.is_leaf and target.requires_grad
                with torch.set_grad_enabled(torch.is_grad_enabled() and not is_parameter):
                    target.copy_(results[j])
            elif (
                torch._debug_has_internal_overlap(target) != 1
            ):  # Then only a barrier or a sharding was put on it.
                target.data.copy_(results[j].detach())
        return list(results[: self._given.carried]), self.outputs.fill(results[self.roles.carried :])


class WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        forward: Callable[[Sequence[Tensor]], tuple[list[Tensor], list[Tensor]]],
        backward: Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor | None]],
        differentiable: list[int],
        *operands: Tensor,
    ) -> tuple[Tensor, ...]:
        results, saved = forward(operands)
        ctx.run_backward = backward
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(
            *(results[j] for j in set(range(len(results))).difference(differentiable))
        )
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.run_backward(ctx.saved_tensors, grads)


def _check_carry(inputs: Sequence[Input], carry: Sequence[Tensor]) -> None:
    for each, new in zip(inputs, carry, strict=True):
        old = each.placeholder
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            raise CarryMismatchError(
                f"a loop's body must keep the shape and dtype of what it carries, but turned {old.dtype} "
                f"{list(old.shape)} into {new.dtype} {list(new.shape)}"
            )


def _check_constants(outputs: Structure, device: torch.device) -> None:
    for constant in outputs.constants:
        if isinstance(constant, Tensor):
            raise TypeError(
                f"a traced function must return plain tensors on {device}, but returned a "
                f"{type(constant).__name__} on {constant.device}"
            )
        attributes = tree_leaves(getattr(constant, "__dict__", None))
        if any(is_on_device(value) and _XLAC.depends_on_placeholder(value) for value in attributes):
            raise TypeError(
                f"a traced function returned tensors inside a {type(constant).__name__}; use a tuple, list or "
                "dict, or register the class with torch.utils._pytree"
            )
