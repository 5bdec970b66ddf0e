"""Compiles a training step for a mesh without its weights, to see what it would need."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from torch_xla import _XLAC

__all__ = ["Collectives", "StepPlan", "plan_step", "to_placeholders"]

_Module = TypeVar("_Module", bound=nn.Module)


class Collectives(NamedTuple):
    """The collectives of one kind: how many the program has, and their results' bytes on one device."""

    calls: int
    result_bytes: int


@dataclasses.dataclass(frozen=True)
class StepPlan:
    """What XLA's analysis of a compiled step says about one device.

    Attributes:
        argument_bytes: The parameters, optimizer state and batch that the step starts with.
        output_bytes: What it leaves behind.
        aliased_bytes: The part of the outputs that overwrites arguments.
        temporary_bytes: Activations, gathered weights and other scratch space.
        collectives: By HLO name, such as `"all-gather"`.
    """

    argument_bytes: int
    output_bytes: int
    temporary_bytes: int
    aliased_bytes: int
    collectives: dict[str, Collectives]

    @property
    def bytes_per_device(self) -> int:
        """The memory that one device needs for the step."""
        return self.argument_bytes + self.output_bytes - self.aliased_bytes + self.temporary_bytes

    def __str__(self) -> str:
        rows = {
            "memory per device": self.bytes_per_device,
            "  arguments": self.argument_bytes,
            "  new outputs": self.output_bytes - self.aliased_bytes,
            "  temporaries": self.temporary_bytes,
            **{f"{calls} x {name}": size for name, (calls, size) in self.collectives.items()},
        }
        return "\n".join(f"{label:28}{size / 2**20:12,.1f} MiB" for label, size in rows.items())


def to_placeholders(module: _Module) -> _Module:
    """Replaces a module's parameters and buffers with placeholders on the device, and returns it.

    Build the module under `torch.device("meta")`, so that its weights never exist. Tied weights stay tied.
    """
    made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    for part in module.modules():
        for name, old in [
            *part.named_parameters(recurse=False, remove_duplicate=False),
            *part.named_buffers(recurse=False, remove_duplicate=False),
        ]:
            if id(old) not in made:
                new = torch.empty_like(old, device="xla")
                made[id(old)] = (
                    old,
                    nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new,
                )
            setattr(part, name, made[id(old)][1])
    _forget([*module.parameters(), *module.buffers()])
    return module


def plan_step(
    step: Callable[[], Any], module: nn.Module, optimizer: torch.optim.Optimizer | None = None
) -> StepPlan:
    """Compiles a step as it would run in the middle of training, and runs nothing.

    Args:
        step: Does one step, without `sync` and without reading a value. It is called twice, since the first call
            makes the optimizer's state. The tensors that it returns count as outputs.
        module: Has been through `to_placeholders`, and then been sharded.
        optimizer: The one that `step` uses, if any. Its state ends as placeholders.
    """

    def state() -> list[torch.Tensor]:
        parameters = list(module.parameters())
        kept = list(optimizer.state.values()) if optimizer else []
        return _on_device([parameters, [each.grad for each in parameters], list(module.buffers()), kept])

    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if not _XLAC.has_cell(tensor) or not _XLAC.depends_on_placeholder(tensor):
            raise ValueError(
                f"plan_step: {name} is not a placeholder, and planning would overwrite it; call to_placeholders"
            )
    _XLAC.forbid_flush("plan_step only records the step")
    try:
        step()
        _forget(state())
        results = _on_device(step())
        sizes, calls = _XLAC.analyze(results + state())
    finally:
        _forget(state())
        _XLAC.forbid_flush(None)
    collectives: dict[str, Collectives] = {}
    for name, size in sorted(calls):
        before = collectives.get(name, Collectives(0, 0))
        collectives[name] = Collectives(before.calls + 1, before.result_bytes + size)
    return StepPlan(*sizes, collectives)


def _on_device(data: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(data) if isinstance(leaf, torch.Tensor) and _XLAC.has_cell(leaf)]


def _forget(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        _XLAC.make_placeholder(tensor)
