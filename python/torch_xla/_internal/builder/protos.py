"""Computations from XLA's own serialized modules. jaxlib translates those, since PJRT takes only StableHLO."""

import importlib
from typing import Any

from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from torch_xla._internal.builder.computations import Builder, Computation, placeholder
from torch_xla._internal.builder.shapes import Shape
from torch_xla._internal.interop import mlir, mlir_bindings


def computation_from_module_proto(name: str, proto: bytes) -> Computation:
    """Returns the entry of a serialized `xla.HloModuleProto`, such as `LoweringContext.hlo` gives. It needs jaxlib."""
    try:
        client, xla = map(importlib.import_module, ("jaxlib.xla_client", "jaxlib._jax"))
    except ImportError:
        raise ImportError("computation_from_module_proto needs jaxlib: pip install jaxlib") from None
    try:
        computation = client.XlaComputation(proto)
        signature, stablehlo = computation.program_shape(), xla.mlir.hlo_to_stablehlo(proto)
    except RuntimeError as error:
        raise ValueError(f"computation_from_module_proto: {name} is not a valid module: {error}") from None
    builder = Builder(name)
    builder.parameters = dict(enumerate(placeholder(_shape(each)) for each in signature.parameter_shapes()))
    like, nesting = tree_flatten(placeholder(_shape(signature.result_shape())))
    results = _import(stablehlo).call(tree_leaves([*builder.parameters.values()]), mlir.types_of(like))
    return Computation(name, builder, tree_unflatten(results, nesting))


def _shape(shape: Any) -> Shape:
    if shape.is_tuple():
        return Shape(tuple(_shape(part).shape for part in shape.tuple_shapes()))
    return Shape.create(shape.xla_element_type().name.lower(), shape.dimensions())


def _import(bytecode: bytes) -> mlir.Imported:
    ir = importlib.import_module("jaxlib.mlir.ir")
    registry = ir.DialectRegistry()
    importlib.import_module("jaxlib.mlir._mlir_libs._jax_mlir_ext").register_dialects(registry)
    with ir.Context() as context:
        context.append_dialect_registry(registry)
        importlib.import_module("jaxlib.mlir.dialects.stablehlo").register_dialect(context)
        importlib.import_module("jaxlib.mlir.dialects.chlo").register_dialect(context)
        importlib.import_module("jaxlib.mlir.dialects.mhlo").register_mhlo_dialect(context)
        return mlir_bindings.import_module(ir.Module.parse(bytecode))
