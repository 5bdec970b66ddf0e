"""PyTorch's affine quantization, `torch.ops.quantized_decomposed`, on the device.

The operators are PyTorch's own compositions of plain ones, so they give its results. Importing this module lets the
per-channel ones take their scales and zero points from the CPU.
"""

import torch
from torch import Tensor
from torch.ao.quantization.fx import _decomposed


def xla_quantize_per_tensor(
    input: Tensor, scale: float, zero_point: int, quant_min: int, quant_max: int, dtype: torch.dtype
) -> Tensor:
    """Returns `round(input / scale) + zero_point`, clamped to the two bounds, in the integer type `dtype`."""
    result: Tensor = _decomposed.quantize_per_tensor(input, scale, zero_point, quant_min, quant_max, dtype)
    return result


def xla_dequantize_per_tensor(
    input: Tensor, scale: float, zero_point: int, quant_min: int, quant_max: int, dtype: torch.dtype
) -> Tensor:
    """Returns `(input - zero_point) * scale` in float32. `dtype` is the input's."""
    result: Tensor = _decomposed.dequantize_per_tensor(input, scale, zero_point, quant_min, quant_max, dtype)
    return result


def xla_quantize_per_channel(
    input: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    axis: int,
    quant_min: int,
    quant_max: int,
    dtype: torch.dtype,
) -> Tensor:
    """Like `xla_quantize_per_tensor`, with a scale and a zero point for each index along `axis`."""
    result: Tensor = _decomposed.quantize_per_channel(
        input, scale.to(input.device), zero_point.to(input.device), axis, quant_min, quant_max, dtype
    )
    return result


def xla_dequantize_per_channel(
    input: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    axis: int,
    quant_min: int,
    quant_max: int,
    dtype: torch.dtype,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Like `xla_dequantize_per_tensor`, with a scale and a zero point for each index along `axis`."""
    zero_point = None if zero_point is None else zero_point.to(input.device)
    result: Tensor = _decomposed.dequantize_per_channel(
        input, scale.to(input.device), zero_point, axis, quant_min, quant_max, dtype, out_dtype=out_dtype
    )
    return result


_library = torch.library.Library("quantized_decomposed", "IMPL")
_library.impl("quantize_per_channel", xla_quantize_per_channel, "XLA")
_library.impl("dequantize_per_channel", xla_dequantize_per_channel, "XLA")
