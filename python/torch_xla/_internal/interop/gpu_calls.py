"""Fits the GPU kernels in a module of JAX's to the CUDA plugin, which may be of another release."""

import importlib
import os
from typing import Any

from torch_xla._internal.interop import mlir_bindings
from torch_xla._internal.plugins.base import packaged_file

TRITON = "__gpu$xla.gpu.triton"
_MOSAIC = "mosaic_gpu_v2"
_CONFIG = "mhlo.backend_config"
_MOSAIC_RUNTIME = "MOSAIC_GPU_RUNTIME_LIB_PATH"


def adapt(caller: str, module: Any) -> None:
    ir = importlib.import_module("jaxlib.mlir.ir")
    for call in mlir_bindings.custom_calls(module, TRITON):
        # Only the Triton of JAX's own release reads its bytecode. The text changes far less.
        context = importlib.import_module("jax._src.pallas.triton.lowering")._new_ir_context()
        text = str(ir.Module.parse(_config_of(call)["ir"].value_bytes, context))
        with module.context:
            call.attributes[_CONFIG] = ir.DictAttr.get(_config_of(call) | {"ir": ir.StringAttr.get(text)})
    for call in mlir_bindings.custom_calls(module, _MOSAIC):
        _find_mosaic_runtime(caller)
        # JAX 0.12 leaves this out, and the plugin of 0.11 requires it.
        with module.context:
            defaults = {"use_custom_barrier": ir.BoolAttr.get(False)}
            call.attributes[_CONFIG] = ir.DictAttr.get(defaults | _config_of(call))


def _config_of(call: Any) -> dict[str, Any]:
    return {each.name: each.attr for each in call.attributes[_CONFIG]}


def _find_mosaic_runtime(caller: str) -> None:
    """The plugin links each kernel against it, and would only name a missing symbol."""
    if _MOSAIC_RUNTIME in os.environ:
        return
    if not (library := packaged_file("jax_cuda13_plugin", "libmosaic_gpu_runtime.so")):
        raise ImportError(
            f"{caller}: a Mosaic GPU kernel needs its runtime: pip install jax-cuda13-plugin, in the version of "
            "jax-cuda13-pjrt"
        )
    os.environ[_MOSAIC_RUNTIME] = library
