"""What is done through jaxlib's bindings of MLIR. Only `call_jax` and bytecode need them."""

import hashlib
import importlib
from typing import Any

from torch_xla._internal.interop.mlir import Imported


def import_module(module: Any) -> Imported:
    """Takes one of jaxlib's modules, which stays as it is. One of its functions must be `main`."""
    ir = importlib.import_module("jaxlib.mlir.ir")
    with module.context:
        copy = module.operation.clone(ip=False)
        prefix = "m" + hashlib.sha256(_text_of(copy).encode()).hexdigest()[:16]
        symbols = list(copy.regions[0].blocks[0])
        for symbol in symbols:
            name = ir.SymbolTable.get_symbol_name(symbol).value
            ir.SymbolTable.replace_all_symbol_uses(name, f"{prefix}_{name}", copy)
            ir.SymbolTable.set_symbol_name(symbol, f"{prefix}_{name}")
            if "sym_visibility" in symbol.attributes:
                ir.SymbolTable.set_visibility(symbol, "private")
        return Imported(f"@{prefix}_main", "".join(_text_of(symbol.operation) + "\n" for symbol in symbols))


def _text_of(operation: Any) -> str:
    """With no alias or location that would be defined outside it."""
    return str(operation.get_asm(enable_debug_info=False, use_local_scope=True))


def custom_calls(module: Any, target: str) -> list[Any]:
    advance, found = importlib.import_module("jaxlib.mlir.ir").WalkResult.ADVANCE, []

    def visit(operation: Any) -> Any:
        if (
            operation.name == "stablehlo.custom_call"
            and operation.attributes["call_target_name"].value == target
        ):
            found.append(operation)
        return advance

    module.operation.walk(visit)
    return found


def to_bytecode(text: str) -> bytes:
    """StableHLO's portable form, which later versions of StableHLO promise to read."""
    try:
        stablehlo = importlib.import_module("jaxlib.mlir.dialects.stablehlo")
    except ImportError:
        raise ImportError(
            "StableHLO bytecode needs jaxlib: pip install jaxlib. The text needs nothing."
        ) from None
    version = stablehlo.get_version_from_compatibility_requirement(
        stablehlo.StablehloCompatibilityRequirement.WEEK_12
    )
    if '"chlo.' in text:  # That form has no CHLO, which only JAX's serializer expands.
        return bytes(importlib.import_module("jax.extend.mlir").serialize_portable_artifact(text, version))
    return bytes(stablehlo.serialize_portable_artifact_str(text, version))
