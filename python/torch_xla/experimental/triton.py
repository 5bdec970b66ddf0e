"""Triton kernels in a program, as in torch_xla 2.8. They have been compiled for a GPU, and never run on one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch_xla._internal.kernels.cuda import triton_calls

Grid = int | Sequence[int]


def triton_call(
    *args: Any,
    kernel: Any,
    grid: Grid | Callable[[Mapping[str, Any]], Grid],
    debug: bool = False,
    **metaparams: Any,
) -> triton_calls.Launch:
    """Returns the payload for `torch_xla._XLAC._xla_gpu_custom_call(inputs, payload, shapes, dtypes)`.

    That records the kernel, and returns a list of new tensors. They take the place of the kernel's last pointers,
    and the inputs that of the first. All are row-major, whatever their strides. Under `TRITON_INTERPRET=1` it runs the
    kernel on the host instead, which counts as a fallback.

    Args:
        args: The kernel's arguments. Of a tensor only the dtype counts. A number becomes a part of the program, so
            a new value compiles again.
        kernel: A function under `triton.jit`.
        grid: One to three sizes, or a function from the arguments by name to those.
        debug: Print the kernel's IR.
        metaparams: The kernel's `tl.constexpr` arguments, and `num_warps` and `num_stages`.
    """
    return triton_calls.launch(kernel, args, metaparams, grid, debug)
