"""XLA's gather and scatter, with their dimension numbers."""

from collections.abc import Sequence

from torch import Tensor

from torch_xla import _XLAC
from torch_xla._internal.builder import windows
from torch_xla._internal.builder.computations import Computation
from torch_xla._internal.interop import mlir

_Ints = Sequence[int]


def gather(
    operand: Tensor,
    indices: Tensor,
    offsets: _Ints,
    collapsed: _Ints,
    starts: _Ints,
    vector: int,
    sizes: _Ints,
) -> Tensor:
    batch = _batch_shape("gather", operand, indices, starts, vector)
    if len(sizes) != operand.dim() or not all(
        0 <= size <= (1 if axis in collapsed else length)
        for axis, (size, length) in enumerate(zip(sizes, operand.shape, strict=True))
    ):
        raise ValueError(
            f"gather: cannot take slices of {list(sizes)} from {list(operand.shape)} and collapse the dimensions "
            f"{list(collapsed)}"
        )
    _check_window("gather", operand, len(batch), offsets, collapsed)
    window = iter([size for axis, size in enumerate(sizes) if axis not in collapsed])
    rest = iter(batch)
    shape = [next(window if axis in offsets else rest) for axis in range(len(batch) + len(offsets))]
    attributes = (
        f"dimension_numbers = #stablehlo.gather<offset_dims = {list(offsets)}, collapsed_slice_dims = "
        f"{list(collapsed)}, start_index_map = {list(starts)}, index_vector_dim = {vector}>, "
        f"slice_sizes = {mlir.array(sizes)}"
    )
    return _XLAC.record_foreign("stablehlo.gather", [operand, indices], [(shape, operand.dtype)], attributes)[
        0
    ]


def scatter(
    operands: tuple[Tensor, Tensor, Tensor],
    combine: Computation,
    window: _Ints,
    inserted: _Ints,
    starts: _Ints,
    vector: int,
) -> Tensor:
    operand, indices, updates = operands
    batch = _batch_shape("scatter", operand, indices, starts, vector)
    _check_window("scatter", operand, len(batch), window, inserted)
    if [size for axis, size in enumerate(updates.shape) if axis not in window] != batch:
        raise ValueError(
            f"scatter: outside their windows the updates must have the shape {batch}, but they are "
            f"{list(updates.shape)} with the window dimensions {list(window)}"
        )
    attributes = (
        f"scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = {list(window)}, "
        f"inserted_window_dims = {list(inserted)}, scatter_dims_to_operand_dims = {list(starts)}, "
        f"index_vector_dim = {vector}>"
    )
    return windows.with_regions("scatter", operands, mlir.types_of([operand]), attributes, combine)[0]


def _batch_shape(name: str, operand: Tensor, indices: Tensor, starts: _Ints, vector: int) -> list[int]:
    lengths = [*indices.shape, 1]  # XLA's index vector may be an implied last dimension.
    if (
        not 0 <= vector <= indices.dim()
        or lengths[vector] != len(starts)
        or not set(starts) <= set(range(operand.dim()))
    ):
        raise ValueError(
            f"{name}: indices of shape {list(indices.shape)} with index_vector_dim={vector} cannot index the "
            f"dimensions {list(starts)} of {list(operand.shape)}"
        )
    return [size for axis, size in enumerate(indices.shape) if axis != vector]


def _check_window(name: str, operand: Tensor, batch_rank: int, window: _Ints, dropped: _Ints) -> None:
    kept = set(range(operand.dim())).difference(dropped)
    if len(kept) != len(window) or list(window) != [
        i for i in range(batch_rank + len(window)) if i in window
    ]:
        raise ValueError(
            f"{name}: a window keeps {len(kept)} dimensions of {list(operand.shape)}, so it needs as many rising "
            f"positions below {batch_rank + len(kept)}, but got {list(window)}"
        )
