"""Says which sizes will vary, and what to pad them to. docs/shapes.md tells what happens without that."""

from collections.abc import Iterable

import torch

from torch_xla._internal.device import varying_sizes


def mark_varying(tensor: torch.Tensor, dim: int, buckets: Iterable[int] = ()) -> torch.Tensor:
    """Has the graphs that use this tensor compiled for a bucket of sizes of `dim`, and returns the tensor.

    The tensor keeps its shape, and no result changes. Its size is padded to the least of `buckets` that holds it,
    and otherwise to one of the usual ones. The mark lasts until the tensor is written to.
    """
    if not isinstance(tensor, torch.Tensor) or tensor.device.type != "xla":
        raise TypeError(
            f"mark_varying: expected an xla tensor, but got {getattr(tensor, 'device', tensor)!r}"
        )
    tensor.size(dim)  # Raises for a dimension that it lacks.
    varying_sizes.mark(tensor, dim, varying_sizes.checked_buckets(buckets))
    return tensor
