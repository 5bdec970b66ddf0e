"""Counts the work in a compiled program. XLA's own cost analysis is not offered for devices that are absent."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torch_xla._internal.planning.hlo import Array, Computation, Instruction, Module

_COLLECTIVES = (
    "all-gather",
    "all-reduce",
    "all-to-all",
    "collective-broadcast",
    "collective-permute",
    "reduce-scatter",
    "send",
    "recv",
)
# These only name memory, or wait for what another instruction started.
_NO_WORK = {
    *(
        "add-dependency",
        "after-all",
        "bitcast",
        "constant",
        "get-tuple-element",
        "opt-barrier",
        "parameter",
        "tuple",
    ),
    *("async-update", "async-done", "copy-done", *(f"{name}-done" for name in _COLLECTIVES)),
}
_READS_A_PART = ("slice", "dynamic-slice", "gather")
# With the position of the operand that they write into their first.
_WRITES_A_PART = {"dynamic-update-slice": 1, "scatter": 2}


@dataclasses.dataclass(frozen=True)
class Kernel:
    runs: int
    bytes_moved: int
    flops: Counter[str]  # By the operands' type, where "tf32" is a float32 that may be rounded.


class Transfer(NamedTuple):
    collective: str
    runs: int
    operand_bytes: int
    result_bytes: int
    is_overlapped: bool


def kernels_of(module: Module) -> list[Kernel]:
    return [
        Kernel(runs, _bytes_moved(instruction), _flops(instruction))
        for instruction, runs in _launched(module.entry)
        if _collective(instruction) is None
    ]


def transfers_of(module: Module) -> list[Transfer]:
    transfers, overlapped = [], _overlapped(module)
    for instruction, runs in _launched(module.entry):
        if name := _collective(instruction):
            # The result of one that only starts holds its operands too.
            end = next((user for user in instruction.users if user.opcode == f"{name}-done"), instruction)
            operand_bytes = sum(operand.result_bytes for operand in instruction.operands)
            transfers.append(Transfer(name, runs, operand_bytes, end.result_bytes, instruction in overlapped))
    return transfers


def _overlapped(module: Module) -> set[Instruction]:
    """What the schedule starts before a matmul or a convolution, and awaits after it."""
    found: set[Instruction] = set()
    for computation in module.computations.values():
        running: set[Instruction] = set()
        for instruction in computation.instructions:
            if instruction.opcode.endswith("-start"):
                running.add(instruction)
            elif instruction.opcode.endswith("-done"):
                running.discard(instruction.operands[0])
            elif running - found and _flops(instruction):
                found |= running
    return found | {each.called[0].root for each in found if each.opcode == "async-start"}


def has_open_loop(module: Module) -> bool:
    """Whether a loop's length depends on the data. Its body is counted once."""
    return any(each.opcode == "while" and _rounds(each) is None for each in module.instructions())


def _collective(instruction: Instruction) -> str | None:
    name = instruction.opcode.removesuffix("-start")
    return name if name in _COLLECTIVES else None


def _rounds(loop: Instruction) -> int | None:
    known = loop.backend_config.get("known_trip_count")
    return None if known is None else int(known.get("n", 0))


def _launched(computation: Computation, runs: int = 1) -> Iterator[tuple[Instruction, int]]:
    """What the device is given to do, and how often. Of a conditional, that is its busiest branch."""
    for instruction in computation.instructions:
        if instruction.opcode == "while":
            rounds = _rounds(instruction)
            for part in instruction.called:
                yield from _launched(part, runs * (1 if rounds is None else rounds))
        elif instruction.opcode == "conditional":
            branches = (list(_launched(branch, runs)) for branch in instruction.called)
            yield from max(branches, key=lambda work: sum(_bytes_moved(each) * n for each, n in work))
        elif instruction.opcode in ("call", "async-start"):
            yield from _launched(instruction.called[0], runs)
        elif instruction.opcode not in _NO_WORK:
            yield instruction, runs


def _bytes_moved(kernel: Instruction) -> int:
    """Each operand is read once and each result written once, but for the parts that are not touched."""
    if kernel.opcode == "fusion":
        body = kernel.called[0]
        roots = body.root.operands if body.root.opcode == "tuple" else [body.root]
        read = sum(_bytes_read(parameter, body.root) for parameter in body.parameters)
        return read + sum(map(_bytes_written, roots))
    return sum(_bytes_read_by(kernel, operand) for operand in set(kernel.operands)) + _bytes_written(kernel)


def _workspace(instruction: Instruction) -> Array | None:
    """The scratch space that a library call lists as its last result."""
    if instruction.opcode != "custom-call" or len(instruction.results) < 2:
        return None
    last = instruction.results[-1]
    return last if last.dtype in ("s8", "u8") and len(last.dims) == 1 else None


def _bytes_read(value: Instruction, root: Instruction) -> int:
    if value is root:
        return value.result_bytes
    parts = (
        _bytes_read(user, root) if user.opcode == "bitcast" else _bytes_read_by(user, value, root)
        for user in value.users
    )
    return min(value.result_bytes, sum(parts))


def _bytes_read_by(user: Instruction, value: Instruction, root: Instruction | None = None) -> int:
    if value is user.operands[0]:
        if user.opcode in _READS_A_PART:
            return min(value.result_bytes, user.result_bytes)
        if user.opcode in _WRITES_A_PART and (root is None or _is_result(user, root)):
            return _bytes_written(user) if user.opcode == "scatter" else 0
    return value.result_bytes


def _is_result(value: Instruction, root: Instruction) -> bool:
    passed_on = (user for user in value.users if user.opcode in ("bitcast", "tuple"))
    return value is root or any(_is_result(user, root) for user in passed_on)


def _bytes_written(result: Instruction) -> int:
    if result.opcode == "bitcast":
        return _bytes_written(result.operands[0])
    if result.opcode == "get-tuple-element" and result.results == [_workspace(result.operands[0])]:
        return 0
    if workspace := _workspace(result):
        return result.result_bytes - workspace.bytes
    if result.opcode in _WRITES_A_PART and len(result.results) == 1:
        return min(result.result_bytes, result.operands[_WRITES_A_PART[result.opcode]].result_bytes)
    return result.result_bytes


def _flops(instruction: Instruction) -> Counter[str]:
    """Of matmuls and convolutions alone, as PyTorch's FlopCounterMode counts."""
    if instruction.opcode == "fusion":
        return sum(map(_flops, instruction.called[0].instructions), Counter())
    if not (terms := _multiplications(instruction)):
        return Counter()
    dtype = instruction.operands[0].results[0].dtype
    return Counter({"tf32" if dtype == "f32" and _may_round(instruction) else dtype: 2 * terms})


def _multiplications(instruction: Instruction) -> int:
    target = instruction.custom_call_target
    if target.startswith("__cudnn$fmha"):
        return _attention_multiplications(instruction)
    is_matmul = instruction.opcode == "dot" or _gemm_config(instruction)
    if not (is_matmul or instruction.opcode == "convolution" or target.startswith("__cudnn$conv")):
        return 0
    first, second, result = (each.results[0] for each in (*instruction.operands[:2], instruction))
    if is_matmul:
        in_config = (
            _gemm_config(instruction).get("dot_dimension_numbers", {}).get("lhs_contracting_dimensions")
        )
        summed = instruction.contracted_dims if in_config is None else map(int, in_config)
        return result.elements * math.prod(first.dims[dim] for dim in summed)
    # cuDNN's gradients are described by the forward convolution.
    weight, output = {
        "__cudnn$convBackwardInput": (second, first),
        "__cudnn$convBackwardFilter": (result, second),
    }.get(target, (second, result))
    return output.elements * weight.elements // max(1, weight.dims[instruction.kernel_output_dim])


def _attention_multiplications(call: Instruction) -> int:
    """Two matmuls, or five for the gradients, of which causality spares half."""
    config = call.backend_config["cudnn_fmha_backend_config"]
    scores = math.prod(map(int, config["intermediate_tensor_shape"]["dimensions"]))
    matmuls = 5 if call.custom_call_target.endswith("Backward") else 2
    return matmuls * scores * call.results[0].dims[-1] // (2 if config.get("mask_type") == "CAUSAL" else 1)


def _gemm_config(instruction: Instruction) -> dict[str, dict[str, list[str]]]:
    is_gemm = instruction.custom_call_target.startswith("__cublas$")
    return instruction.backend_config.get("gemm_backend_config", {}) if is_gemm else {}


def _may_round(instruction: Instruction) -> bool:
    precisions = _gemm_config(instruction).get("precision_config", {}).get("operand_precision")
    return not instruction.has_highest_precision if precisions is None else "HIGHEST" not in precisions
