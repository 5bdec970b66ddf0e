"""What a plan says. `torch_xla.distributed.spmd` exports these."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from torch_xla import _XLAC
from torch_xla._internal.planning import costs, hlo
from torch_xla._internal.planning.cuda import roofline
from torch_xla._internal.planning.cuda.models import Gpu


class Collectives(NamedTuple):
    """The collectives of one kind: how many a step runs, and their results' bytes on one device."""

    calls: int
    result_bytes: int


@dataclasses.dataclass(frozen=True)
class StepPlan:
    """What XLA's compiler says about one device in one step. Nothing in it was measured on hardware.

    If the step is several programs, the first four are those of the program that needs most memory. A plan for the
    device that is running has `None` from `target` on.

    Attributes:
        argument_bytes: The parameters, optimizer state and batch that the step starts with.
        output_bytes: What it leaves behind.
        aliased_bytes: The part of the outputs that overwrites arguments.
        temporary_bytes: Activations, gathered weights and other scratch space.
        collectives: By HLO name, such as `"all-gather"`.
        devices: How many the step runs on.
        programs: More than one if the step syncs, or tests a value, before its end.
        has_open_loop: Whether a loop's length depends on the data. Its body is counted once.
        target: The GPU's product name.
        capacity_bytes: Its memory.
        flops: Of the matmuls and convolutions.
        bytes_moved: What the kernels read from the device's memory, and write to it.
        kernels: How many are launched. Library calls and copies count, and collectives do not.
        estimated_seconds_by_limit: The parts of `estimated_seconds` that are bound by `"arithmetic"`, by `"memory"`
            and by the `"links"` between devices.
        overlapped_bytes: The part of the collectives' bytes during which the schedule runs a matmul or a convolution.
        host_bytes: What is offloaded to the host's memory, beside all that is on the device.
    """

    argument_bytes: int
    output_bytes: int
    temporary_bytes: int
    aliased_bytes: int
    collectives: dict[str, Collectives]
    devices: int = 1
    programs: int = 1
    has_open_loop: bool = False
    target: str | None = None
    capacity_bytes: int | None = None
    flops: int | None = None
    bytes_moved: int | None = None
    kernels: int | None = None
    estimated_seconds_by_limit: dict[str, float] | None = None
    overlapped_bytes: int | None = None
    host_bytes: int = 0

    @property
    def bytes_per_device(self) -> int:
        """The memory that one device needs for the step."""
        return self.argument_bytes + self.output_bytes - self.aliased_bytes + self.temporary_bytes

    @property
    def collective_bytes(self) -> int:
        """The results of all the collectives, on one device."""
        return sum(each.result_bytes for each in self.collectives.values())

    @property
    def fits(self) -> bool | None:
        """Whether the target has that much memory."""
        return None if self.capacity_bytes is None else self.bytes_per_device <= self.capacity_bytes

    @property
    def estimated_seconds(self) -> float | None:
        """A roofline estimate of the step's time, at the target's peak rates. Expect a real step to take longer."""
        return sum(self.estimated_seconds_by_limit.values()) if self.estimated_seconds_by_limit else None

    def __str__(self) -> str:
        rows = [
            _size_row("memory per device", self.bytes_per_device),
            _size_row("  arguments", self.argument_bytes),
            _size_row("  new outputs", self.output_bytes - self.aliased_bytes),
            _size_row("  temporaries", self.temporary_bytes),
        ]
        if self.host_bytes:
            rows.append(_size_row("offloaded to the host", self.host_bytes))
        if self.capacity_bytes:
            verdict, share = "yes" if self.fits else "no", self.bytes_per_device / self.capacity_bytes
            rows.insert(0, f"One step on {self.devices} x {self.target}: compiled, not run")
            rows.append(_row("fits", verdict, f"({share:.1%} of {self.capacity_bytes / 2**30:.1f} GiB)"))
        if self.flops is not None and self.bytes_moved is not None:
            rows.append(_row("FLOPs per device", f"{self.flops / 1e9:,.2f}", "G"))
            rows.append(_size_row("bytes moved", self.bytes_moved))
            rows.append(_row("kernels", f"{self.kernels:,}"))
        if self.programs > 1:
            rows.append(_row("programs", f"{self.programs:,}"))
        rows += [_size_row(f"{calls} x {name}", size) for name, (calls, size) in self.collectives.items()]
        if self.collectives and self.overlapped_bytes is not None:
            rows.append(_size_row("  overlapped with matmuls", self.overlapped_bytes))
        if parts := self.estimated_seconds_by_limit:
            rows.append(_row("roofline estimate", f"{sum(parts.values()) * 1e3:,.3f}", "ms at peak rates"))
            rows += [
                _row(f"  bound by {name}", f"{part * 1e3:,.3f}", "ms") for name, part in parts.items() if part
            ]
        if self.has_open_loop:
            rows.append("A loop's length depends on the data, so its body is counted once.")
        return "\n".join(rows)


def _row(label: str, figure: str, unit: str = "") -> str:
    return f"{label:28}{figure:>12} {unit}".rstrip()


def _size_row(label: str, size: int) -> str:
    return _row(label, f"{size / 2**20:,.1f}", "MiB")


def summarize(
    programs: Sequence[_XLAC.Compiled], gpu: Gpu | None, devices: int = 1, idle_bytes: Sequence[int] = (0,)
) -> StepPlan:
    """`idle_bytes` has, for each program, what only the step's other programs use."""
    modules = [hlo.Module(program.module) for program in programs]
    transfers = [transfer for module in modules for transfer in costs.transfers_of(module)]
    collectives: dict[str, Collectives] = {}
    for name, runs, _, size, _ in sorted(transfers):
        calls, total = collectives.get(name, (0, 0))
        collectives[name] = Collectives(calls + runs, total + runs * size)
    each = (
        StepPlan(program.memory[0] + idle, *program.memory[1:], collectives, devices, len(programs))
        for program, idle in zip(programs, idle_bytes, strict=True)
    )
    largest = max(each, key=lambda plan: plan.bytes_per_device, default=StepPlan(0, 0, 0, 0, {}, devices, 0))
    plan = dataclasses.replace(
        largest,
        has_open_loop=any(map(costs.has_open_loop, modules)),
        host_bytes=max((program.host_bytes for program in programs), default=0),
    )
    if gpu is None:
        return plan
    kernels = [kernel for module in modules for kernel in costs.kernels_of(module)]
    return dataclasses.replace(
        plan,
        target=gpu.product_name,
        capacity_bytes=gpu.memory_bytes,
        flops=sum(kernel.runs * kernel.flops.total() for kernel in kernels),
        bytes_moved=sum(kernel.runs * kernel.bytes_moved for kernel in kernels),
        kernels=sum(kernel.runs for kernel in kernels),
        estimated_seconds_by_limit=roofline.seconds_by_limit(kernels, transfers, gpu, devices),
        overlapped_bytes=sum(each.runs * each.result_bytes for each in transfers if each.is_overlapped),
    )
