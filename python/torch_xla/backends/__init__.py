"""Settings of the XLA backend, in the manner of `torch.backends`."""

from torch_xla._internal.device import precision as _precision

__all__ = ["get_mat_mul_precision", "set_mat_mul_precision"]


def set_mat_mul_precision(precision: _precision.Precision) -> None:
    """Sets how exactly float32 matmuls and convolutions are computed from now on.

    Until this is called they follow `torch.set_float32_matmul_precision`, whose `"medium"` is `"default"` here.
    Work that is already recorded is launched first. The CPU computes in full float32 whatever the setting.

    Args:
        precision: `"highest"` is full float32. `"high"` and `"default"` let an
            accelerator round the operands, as a TPU does to three passes and to one pass of bfloat16.
    """
    _precision.choose(precision)


def get_mat_mul_precision() -> _precision.Precision:
    """Returns the setting of `set_mat_mul_precision`, or else what stands for PyTorch's own."""
    return _precision.current()
