"""Chooses between JAX's kernel for a TPU and the plain form."""

import warnings

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._internal.base import settings
from torch_xla._internal.device import platforms
from torch_xla._internal.interop import jax_lowering


def is_for_tpu(tensor: Tensor) -> bool:
    return (
        tensor.device.type == "xla" and platforms.current().name == "tpu" and settings.flag("LAZULI_KERNELS")
    )


def wants_kernel(caller: str, tensor: Tensor) -> bool:
    """Raises if it would, and JAX is missing."""
    if not is_for_tpu(tensor):
        return False
    if not jax_lowering.has_jax():
        raise ImportError(
            f"{caller} needs JAX on a TPU: pip install jax, or set LAZULI_KERNELS=0 for its plain form"
        )
    return True


def is_clear(caller: str, obstacle: str | None) -> bool:
    """An obstacle to the kernel is counted and mentioned, since the plain form is slower."""
    if obstacle is not None:
        _XLAC.count("PlainKernelForm")
        warnings.warn(f"{caller} takes its plain form, and not the TPU's kernel: {obstacle}", stacklevel=1)
    return obstacle is None


def obstacle_in(*operands: Tensor) -> str | None:
    for operand in operands:
        if operand.dtype not in (torch.float32, torch.bfloat16):
            return f"that takes float32 and bfloat16, but not {operand.dtype}"
        if operand.numel() == 0:
            return "an operand is empty"
    return None


def refuse_second_derivative(caller: str) -> None:
    """In the backward pass of a kernel."""
    if torch.is_grad_enabled():
        raise NotImplementedError(
            f"{caller}: the TPU's kernel has no second derivative; set LAZULI_KERNELS=0 for the plain form"
        )
