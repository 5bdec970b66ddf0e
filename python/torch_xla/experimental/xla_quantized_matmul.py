"""A linear layer with 8-bit weights, and its operator `torch.ops.xla.quantized_matmul`, for any device."""

import torch
from torch import Tensor
from torch.nn import functional

_PER_CHANNEL = -1


def quantized_matmul(
    x: Tensor,
    w: Tensor,
    scaler: Tensor,
    zero_point: Tensor | None = None,
    block_size: int | None = _PER_CHANNEL,
    int4_weight: bool | None = False,
    quantize_activation: bool | None = False,
) -> Tensor:
    """Multiplies `x`, of shape `[..., in]`, by the weights `w * scaler - zero_point`, and returns `[..., out]`.

    Args:
        x: The activations.
        w: int8, of shape `[out, in]`, or with blocks `[in / block_size, block_size, out]`.
        scaler: Of shape `[out]`, or with blocks `[in / block_size, out]`.
        zero_point: Of the shape of `scaler`, and in the units of the real weights.
        block_size: The inputs that share a scale, or -1 for all.
        int4_weight: Says that `w` is from -8 to 7. It still takes a byte an element, and the result is the same.
        quantize_activation: Round each row of `x` to int8 too, and multiply integers. Not with blocks.
    """
    block_size = _PER_CHANNEL if block_size is None else block_size
    if x.dim() == 0 or scaler.dim() == 0 or not x.is_floating_point():
        raise ValueError(
            f"quantized_matmul: expected floating-point activations and a scale for each output, but got "
            f"{x.dtype}{list(x.shape)} and {list(scaler.shape)}"
        )
    shapes = _shapes(x.shape[-1], scaler.shape[-1], block_size, bool(quantize_activation))
    _check_weights(w, scaler, zero_point, *shapes)
    result_type = torch.promote_types(x.dtype, scaler.dtype)
    # Sums of products with unscaled weights are beyond the range of float16.
    working_type = torch.float32 if result_type == torch.float16 else result_type
    x, scaler = x.to(working_type), scaler.to(working_type)
    zero_point = None if zero_point is None else zero_point.to(working_type)
    if block_size != _PER_CHANNEL:
        result = _by_block(x, w, scaler, zero_point)
    elif quantize_activation:
        integers, row_scales = _quantize_rows(x)
        result = _by_channel(integers, w, scaler, zero_point) * row_scales
    else:
        result = _by_channel(x, w, scaler, zero_point)
    return result.to(result_type)


quantized_matmul_xla = quantized_matmul


def _by_channel(x: Tensor, w: Tensor, scaler: Tensor, zero_point: Tensor | None) -> Tensor:
    result = functional.linear(x, w.to(x.dtype)) * scaler
    return result if zero_point is None else result - x.sum(-1, keepdim=True) * zero_point


def _by_block(x: Tensor, w: Tensor, scaler: Tensor, zero_point: Tensor | None) -> Tensor:
    weights = w * scaler[:, None]
    return x @ (weights if zero_point is None else weights - zero_point[:, None]).flatten(0, 1)


def _quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """The integers are int32, in which their products are summed. Having been int8, they reach a matrix unit so."""
    scales = x.abs().amax(-1, keepdim=True) / 127
    return (x / scales.where(scales != 0, 1)).round().clamp(-128, 127).int().to(torch.int8).int(), scales


def _shapes(
    inputs: int, outputs: int, block_size: int, quantize_activation: bool
) -> tuple[list[int], list[int]]:
    """Those of the weights and of the scales."""
    if block_size == _PER_CHANNEL:
        return [outputs, inputs], [outputs]
    if block_size < 1 or inputs % block_size:
        raise ValueError(f"quantized_matmul: block_size must be -1 or divide {inputs}, but got {block_size}")
    if quantize_activation:
        raise ValueError("quantized_matmul: quantize_activation needs a block_size of -1")
    return [inputs // block_size, block_size, outputs], [inputs // block_size, outputs]


def _check_weights(
    w: Tensor, scaler: Tensor, zero_point: Tensor | None, weight_shape: list[int], scale_shape: list[int]
) -> None:
    if w.dtype != torch.int8:
        raise TypeError(f"quantized_matmul: the weight must be torch.int8, but is {w.dtype}")
    expected = (
        ("weight", w, weight_shape),
        ("scaler", scaler, scale_shape),
        ("zero point", zero_point, scale_shape),
    )
    for name, tensor, shape in expected:
        if tensor is not None and list(tensor.shape) != shape:
            raise ValueError(
                f"quantized_matmul: the {name} must have the shape {shape}, but has {list(tensor.shape)}"
            )


_library = torch.library.Library("xla", "FRAGMENT")
_library.define(
    "quantized_matmul(Tensor x, Tensor w, Tensor scale, Tensor? zero_point=None, int? block_size=-1, "
    "bool? int4_weight=False, bool? quantize_activation=False) -> Tensor"
)
_library.impl("quantized_matmul", quantized_matmul, "CompositeImplicitAutograd")


class XlaQuantizedLinear(torch.nn.Module):
    """A linear layer without a bias, whose weights are buffers. Fill it with `load_quantized_weight`.

    With `is_symmetric` it has no zero points. The other options are those of `quantized_matmul`.
    """

    weight: Tensor
    weight_scaler: Tensor
    zero_point: Tensor | None

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        is_symmetric: bool = False,
        block_size: int = _PER_CHANNEL,
        int4_weight: bool = False,
        quantize_activation: bool = False,
    ) -> None:
        super().__init__()
        self.input_dim, self.output_dim, self.is_symmetric = input_dim, output_dim, is_symmetric
        self.block_size, self.int4_weight, self.quantize_activation = (
            block_size,
            int4_weight,
            quantize_activation,
        )
        self._shapes = weight_shape, scale_shape = _shapes(
            input_dim, output_dim, block_size, quantize_activation
        )
        self.register_buffer("weight", torch.zeros(weight_shape, dtype=torch.int8))
        self.register_buffer("weight_scaler", torch.zeros(scale_shape))
        self.register_buffer("zero_point", None if is_symmetric else torch.zeros(scale_shape))

    def load_quantized_weight(
        self, weight: Tensor, weight_scaler: Tensor, zero_point: Tensor | None = None
    ) -> None:
        """Takes the `w`, `scaler` and `zero_point` of `quantized_matmul`. A layer on the device stays there."""
        _check_weights(weight, weight_scaler, zero_point, *self._shapes)
        if self.int4_weight and weight.is_cpu and ((weight < -8) | (weight > 7)).any():
            raise ValueError("load_quantized_weight: with int4_weight, the weights must be from -8 to 7")
        if zero_point is None and not self.is_symmetric:
            zero_point = torch.zeros_like(weight_scaler)
        device = self.weight.device if self.weight.device.type == "xla" else weight.device
        self.weight, self.weight_scaler = weight.to(device), weight_scaler.to(device)
        self.zero_point = None if zero_point is None else zero_point.to(device)

    def forward(self, x: Tensor) -> Tensor:
        options = self.block_size, self.int4_weight, self.quantize_activation
        result: Tensor = torch.ops.xla.quantized_matmul(
            x, self.weight, self.weight_scaler, self.zero_point, *options
        )
        return result
