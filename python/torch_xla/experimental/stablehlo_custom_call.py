"""Calls a routine that the program's compiler or runtime knows by name."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_xla._internal.interop import custom_calls
from torch_xla.experimental.offloading import (
    place_to_device,
    place_to_host,
    to_device_backward,
    to_host_backward,
)

__all__ = [
    "place_to_device",
    "place_to_host",
    "stablehlo_custom_call",
    "to_device_backward",
    "to_host_backward",
]


def stablehlo_custom_call(
    args: Sequence[torch.Tensor],
    call_target: str,
    output_shapes: Sequence[Sequence[int]],
    output_dtypes: Sequence[torch.dtype],
    has_side_effect: bool = False,
    backend_config: str = "",
    api_version: int = 0,
    frontend_attributes: Mapping[str, str] | None = None,
) -> Any:
    """Records a `stablehlo.custom_call`, and returns its result, or a list of them. It has no gradient.

    Make it the XLA kernel of a `torch.library` operator to keep that operator whole in an export. A target that the
    plugin does not know raises when the step is compiled.
    """
    if len(output_shapes) != len(output_dtypes):
        raise ValueError(
            f"stablehlo_custom_call: got {len(output_shapes)} shapes and {len(output_dtypes)} dtypes"
        )
    types = list(zip(output_shapes, output_dtypes, strict=True))
    results = custom_calls.record(
        call_target, list(args), types, has_side_effect, backend_config, api_version, frontend_attributes
    )
    return results[0] if len(results) == 1 else results
