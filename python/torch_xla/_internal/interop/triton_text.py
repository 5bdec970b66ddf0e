"""Respells the Triton kernels in a module of JAX's.

JAX writes them as bytecode, which only the Triton of its own release reads. The CUDA plugin may be of another
release, and Triton's text changes far less.
"""

import importlib
from typing import Any

from torch_xla._internal.interop import mlir_bindings

TARGET = "__gpu$xla.gpu.triton"


def replace_bytecode(module: Any) -> None:
    ir = importlib.import_module("jaxlib.mlir.ir")
    for call in mlir_bindings.custom_calls(module, TARGET):
        config = {each.name: each.attr for each in call.attributes["mhlo.backend_config"]}
        context = importlib.import_module("jax._src.pallas.triton.lowering")._new_ir_context()
        text = str(ir.Module.parse(config["ir"].value_bytes, context))
        with module.context:
            call.attributes["mhlo.backend_config"] = ir.DictAttr.get(config | {"ir": ir.StringAttr.get(text)})
