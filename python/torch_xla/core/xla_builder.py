"""Writes a part of the program in XLA's operations, or in JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torch_xla import _XLAC
from torch_xla._internal.builder.by_name import mkleaf as mkleaf
from torch_xla._internal.builder.by_name import mkop as mkop
from torch_xla._internal.builder.computations import Builder, Computation
from torch_xla._internal.builder.op import Op as Op
from torch_xla._internal.builder.op import create_computation as create_computation
from torch_xla._internal.builder.op import mkparam as mkparam
from torch_xla._internal.builder.protos import computation_from_module_proto as computation_from_module_proto
from torch_xla._internal.builder.shapes import Shape as Shape
from torch_xla._internal.builder.shapes import Type as Type
from torch_xla._internal.builder.shapes import shape_of
from torch_xla._internal.interop.jax_calls import call_jax as call_jax


def create_builder(name: str) -> Builder:
    """Starts a computation. Give it parameters with `mkparam`, and end it with its result's `build`."""
    return Builder(name)


def mkshape(dtype: str, sizes: Sequence[int], dynamic_dimensions: Sequence[bool] | None = None) -> Shape:
    """The same as `Shape.create`."""
    return Shape.create(dtype, sizes, dynamic_dimensions)


def tensor_shape(tensor: torch.Tensor | Sequence[torch.Tensor], device: str = "") -> Any:
    """Returns the tensor's `Shape`, or a list of them for a list."""
    return shape_of(tensor) if isinstance(tensor, torch.Tensor) else [shape_of(each) for each in tensor]


def get_computation_hlo(computation: Computation) -> str:
    """Returns the computation as HLO text."""
    return _XLAC.export_function(computation.function, as_hlo=True)


def xla_computation_as_func(computation: Computation, name: str | None = None) -> Callable[..., Any]:
    """Returns a function from a list of tensors to the computation's result, or a list of its results."""

    def call(tensors: Sequence[torch.Tensor]) -> Any:
        results = tree_leaves(computation(*tensors))
        return results[0] if len(results) == 1 else results

    return call


def create_placeholder_tensor(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Returns a tensor on the device that has no contents, and takes no memory.

    It can be sharded and computed with. What depends on it is recorded but never run, and raises when read.
    """
    tensor = torch.empty(tuple(shape), dtype=dtype, device="xla")
    _XLAC.make_placeholder(tensor)
    return tensor
