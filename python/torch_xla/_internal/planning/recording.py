"""Records steps in a dry run, and compiles their programs for the planned devices."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch_xla import _XLAC
from torch_xla._internal.device import platforms
from torch_xla._internal.planning import report
from torch_xla._internal.planning.cuda.compiler import Compiler
from torch_xla._internal.planning.cuda.models import Gpu, gpu_named
from torch_xla._internal.replicas import world
from torch_xla._internal.steps import step_closures

_MOST_DEVICES = 2**16


@dataclasses.dataclass(frozen=True)
class Hardware:
    """What a step is planned for. Without a GPU, it is the device that is running."""

    gpu: Gpu | None
    compiler: Compiler | None
    replicas: int
    partitions: int

    @classmethod
    def of(cls, target: str | None, devices: int | None, is_spmd: bool) -> "Hardware":
        """Checks all that can be checked before the step is called."""
        gpu = None if target is None else gpu_named(target)
        present = _XLAC.physical_device_count() if is_spmd else world.place().size
        devices = present if devices is None else devices
        if not isinstance(devices, int) or isinstance(devices, bool) or not 1 <= devices <= _MOST_DEVICES:
            raise ValueError(f"devices must be a whole number from 1 to {_MOST_DEVICES}, but is {devices!r}")
        if devices != present and is_spmd:
            raise ValueError(
                f"devices is {devices}, but this process's meshes are over {present}; start it with "
                f"PJRT_DEVICE=CPU CPU_NUM_DEVICES={devices}"
            )
        if devices != present and present > 1:
            raise ValueError(f"devices is {devices}, but this job has {present} ranks; plan in one process")
        if devices != present and gpu is None:
            raise ValueError(f"devices is {devices}, but only one is running; name a target")
        replicas, partitions = (1, devices) if is_spmd else (devices, 1)
        return cls(gpu, None if gpu is None else Compiler(gpu, devices), replicas, partitions)

    @property
    def platform(self) -> platforms.Platform | None:
        """None for the device that is running."""
        if (gpu := self.gpu) is None:
            return None
        return platforms.Platform("cuda", gpu.product_name, gpu.multiprocessors, 10 * gpu.compute_capability)

    def plan(self, programs: Sequence[_XLAC.DryProgram]) -> report.StepPlan:
        # Beside a lone program, only the values that are kept to be put back are idle.
        idle_bytes = [program.idle_bytes if len(programs) > 1 else 0 for program in programs]
        distinct = {program.key: program for program in programs}
        compiled = {key: self._compile(program) for key, program in distinct.items()}
        in_order = [compiled[program.key] for program in programs]
        return report.summarize(in_order, self.gpu, self.replicas * self.partitions, idle_bytes)

    def _compile(self, program: _XLAC.DryProgram) -> _XLAC.Compiled:
        if self.gpu is None or self.compiler is None:
            return program.compile()
        stablehlo, open_results, options = program.lower_for("cuda", self.gpu.product_name)
        return self.compiler.compile(
            stablehlo,
            replicas=self.replicas,
            partitions=self.partitions,
            open_results=open_results,
            options=options,
        )


@contextlib.contextmanager
def dry_run(caller: str, hardware: Hardware, reads_zeros: bool = False) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.enter_context(step_closures.ignored())
        undo.enter_context(world.imagined(hardware.replicas))
        undo.enter_context(platforms.imagined(hardware.platform))
        _XLAC.begin_dry_run(caller, reads_zeros)
        undo.callback(_XLAC.end_dry_run)
        yield


def steady_programs(caller: str, step: Callable[[], Any], hardware: Hardware) -> list[_XLAC.DryProgram]:
    """Those of the step's second call. The first makes the optimizer's state."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(dry_run(caller, hardware))
        undo.callback(_XLAC.set_in_step, _XLAC.in_step())
        _XLAC.set_in_step(True)
        for _ in range(2):
            first = len(_XLAC.dry_programs())
            results = step()
            _XLAC.flush()
            del results  # Until now they were outputs.
        return _XLAC.dry_programs()[first:]
