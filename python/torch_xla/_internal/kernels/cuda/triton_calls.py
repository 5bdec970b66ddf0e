"""A Triton kernel in a program. Triton gives its IR, and XLA's CUDA compiler does the rest."""

import dataclasses
import functools
import importlib
import inspect
import numbers
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._internal.base import settings
from torch_xla._internal.device import platforms
from torch_xla._internal.interop import custom_calls, gpu_calls, mlir

_DEFAULTS = {"num_warps": 4, "num_stages": 3}
_ELEMENTS = {
    torch.bool: "i1",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
    torch.uint64: "u64",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
_SIGNATURE = re.compile(r"^\s*tt\.func public @([\w$]+)\((.*)\)( attributes .*)? \{$", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class _Pointer:
    dtype: torch.dtype


@dataclasses.dataclass(frozen=True)
class Launch:
    """A kernel with all its arguments but the arrays."""

    kernel: Any
    # The type keeps 1, 1.0 and True apart.
    arguments: tuple[tuple[str, type, Any], ...]
    grid: tuple[int, ...]
    options: tuple[tuple[str, int], ...]
    prints_ir: bool

    @property
    def pointers(self) -> dict[str, torch.dtype]:
        return {name: value.dtype for name, _, value in self.arguments if isinstance(value, _Pointer)}


def launch(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any], grid: Any, prints_ir: bool) -> Launch:
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        raise ImportError("triton_call needs Triton: pip install triton") from error
    if not isinstance(kernel, triton.JITFunction) and not _is_interpreted(kernel):
        raise TypeError(
            f"triton_call: the kernel must come straight from triton.jit, without autotune or heuristics, but is a "
            f"{type(kernel).__name__}"
        )
    options = {name: operator.index(kwargs.get(name, default)) for name, default in _DEFAULTS.items()}
    if options["num_warps"].bit_count() != 1 or min(options.values()) < 1:
        raise ValueError(
            f"triton_call: num_warps must be a power of 2, and num_stages positive, but got {options}"
        )
    try:
        bound = inspect.signature(kernel.fn).bind(
            *args, **{k: v for k, v in kwargs.items() if k not in options}
        )
    except TypeError as error:
        raise TypeError(f"triton_call: {kernel.fn.__name__} cannot take these arguments: {error}") from None
    bound.apply_defaults()
    arguments = {name: _described(name, value) for name, value in bound.arguments.items()}
    return Launch(
        kernel,
        tuple((name, type(value), value) for name, value in arguments.items()),
        _grid(grid(bound.arguments) if callable(grid) else grid),
        tuple(options.items()),
        prints_ir,
    )


def _is_interpreted(kernel: Any) -> bool:
    """Triton makes such kernels under TRITON_INTERPRET=1."""
    return type(kernel).__name__ == "InterpretedFunction"


def _described(name: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        if value.dtype not in _ELEMENTS:
            raise TypeError(f"triton_call: {name} is of {value.dtype}, which Triton lacks")
        return _Pointer(value.dtype)
    return value.item() if isinstance(value, numbers.Real) and hasattr(value, "item") else value


def _grid(grid: Any) -> tuple[int, ...]:
    sizes = tuple(grid) if isinstance(grid, Sequence) else (grid,)
    if not 1 <= len(sizes) <= 3 or not all(
        isinstance(size, numbers.Integral) and int(size) > 0 for size in sizes
    ):
        raise ValueError(f"triton_call: the grid must be one to three positive integers, but is {grid!r}")
    return (*map(int, sizes), 1, 1)[:3]


def custom_call(
    inputs: Sequence[Tensor], payload: Launch, shapes: Sequence[Sequence[int]], dtypes: Sequence[torch.dtype]
) -> list[Tensor]:
    """Records the kernel, whose pointers are to the inputs and then to results of these shapes and dtypes."""
    caller = "_xla_gpu_custom_call"
    results = custom_calls.kernel_results(caller, inputs, shapes, dtypes)
    if not isinstance(payload, Launch):
        raise TypeError(
            f"{caller}: the payload must come from triton_call, but is a {type(payload).__name__}"
        )
    if (given := [*(x.dtype for x in inputs), *dtypes]) != list(payload.pointers.values()):
        raise ValueError(
            f"{caller}: the kernel's arrays are {payload.pointers}, but the inputs and then the results are {given}"
        )
    if _is_interpreted(payload.kernel):
        return _interpret(payload, inputs, results)
    platform = platforms.current()
    if platform.name != "cuda":
        raise NotImplementedError(
            f"{caller}: only a GPU compiles a Triton kernel; set TRITON_INTERPRET=1 to run it on the host"
        )
    # A plugin need not say which it is. Triton's IR hardly depends on it.
    config = _backend_config(payload, platform.compute_capability or 90)
    return custom_calls.record_kernel(
        gpu_calls.TRITON, inputs, results, {"backend_config": config, "api_version": "4 : i32"}
    )


def _interpret(launch: Launch, inputs: Sequence[Tensor], results: Sequence[mlir.Type]) -> list[Tensor]:
    name = f"triton::{launch.kernel.fn.__name__}"
    if settings.choice("LAZULI_FALLBACK") == "error":
        raise NotImplementedError(
            f"{name} is interpreted, and LAZULI_FALLBACK=error forbids running it on the CPU"
        )
    _XLAC.count(name)
    outputs = [torch.zeros(shape, dtype=dtype, device="cpu") for shape, dtype in results]
    arrays = dict(
        zip(launch.pointers, [*(x.detach().cpu().contiguous() for x in inputs), *outputs], strict=True)
    )
    launch.kernel[launch.grid](**{name: arrays.get(name, value) for name, _, value in launch.arguments})
    return [output.to(inputs[0].device) for output in outputs]


@functools.lru_cache(256)
def _backend_config(launch: Launch, compute_capability: int) -> str:
    name, ir = _ir(launch, compute_capability)
    _XLAC.count("TritonTrace")
    if launch.prints_ir:
        print(ir)
    sizes = dict(zip(("grid_x", "grid_y", "grid_z"), launch.grid, strict=True)) | dict(launch.options)
    fields = [f"name = {mlir.attribute(name)}", f"ir = {mlir.attribute(ir)}", "debug = false"]
    return "{" + ", ".join([*fields, *(f"{field} = {size} : i32" for field, size in sizes.items())]) + "}"


def _ir(launch: Launch, compute_capability: int) -> tuple[str, str]:
    """The kernel's name, and a module in which it takes only the pointers."""
    triton = importlib.import_module("triton")
    fixed = {each.name for each in launch.kernel.params if each.is_constexpr}
    constants = {name: x for name, _, x in launch.arguments if name in fixed or x is None}
    passed = {name: x for name, _, x in launch.arguments if name not in constants}
    signature = {
        name: "constexpr" if name in constants else _type_of(name, x) for name, _, x in launch.arguments
    }
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind[0] == "*"}
    target = importlib.import_module("triton.backends.compiler").GPUTarget("cuda", compute_capability, 32)
    source = triton.compiler.ASTSource(launch.kernel, signature, constants, aligned)
    return _with_numbers_inside(triton.compile(source, target, dict(launch.options)).asm["ttir"], passed)


def _type_of(name: str, value: Any) -> str:
    if isinstance(value, _Pointer):
        return f"*{_ELEMENTS[value.dtype]}"
    if isinstance(value, bool):
        return "i1"
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return "i32" if -(2**31) <= value < 2**31 else "i64"
    if isinstance(value, float):
        return "fp32"
    raise TypeError(
        f"triton_call: {name} must be a tensor, a number of 64 bits or a tl.constexpr, but is {value!r}"
    )


def _with_numbers_inside(ir: str, passed: Mapping[str, Any]) -> tuple[str, str]:
    """XLA gives a kernel only arrays. As `tl.constexpr`, the numbers would lose their types and their methods."""
    header = _SIGNATURE.search(ir)
    if header is None:
        raise RuntimeError(
            "triton_call: this version of Triton writes a kernel's signature in an unknown way"
        )
    pointers, constants = [], []
    for parameter, value in zip(re.split(r", (?=%)", header[2]), passed.values(), strict=True):
        if isinstance(value, _Pointer):
            pointers.append(parameter)
        else:
            name, kind, *_ = parameter.replace(":", " ", 1).split()
            number = mlir.number(value) if isinstance(value, float) else int(value)
            constants.append(f"\n    {name} = arith.constant {number} : {kind}")
    parts = (
        ir[: header.start(2)],
        ", ".join(pointers),
        ir[header.end(2) : header.end()],
        *constants,
        ir[header.end() :],
    )
    return header[1], "".join(parts)
