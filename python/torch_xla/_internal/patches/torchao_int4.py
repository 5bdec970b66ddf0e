"""Lets torchao's packed int4 weights multiply on the device, which has the operator that they need."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from torch_xla._internal.patches import late_imports

MODULE = "torchao.prototype.quantization.int4.int4_opaque_tensor"


def accept_xla() -> None:
    late_imports.when_imported(MODULE, _extend_the_tables)


def _extend_the_tables(module: ModuleType) -> None:
    kind = vars(module).get("Int4OpaqueTensor")
    functions = {
        "_ATEN_OP_TABLE": torch.ops.aten.linear.default,
        "_TORCH_FN_TABLE": torch.nn.functional.linear,
    }
    for name, function in functions.items():
        table = getattr(kind, name, {}).get(kind, {})
        if function in table:
            table[function] = functools.partial(_linear, table[function])


def _linear(original: Callable[..., Any], function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    x, weight, *rest = args
    if x.device.type != "xla" or getattr(weight, "act_mapping_type", True):
        return original(function, types, args, kwargs)
    if weight.act_pre_scale is not None:
        x = x * weight.act_pre_scale
    rows = torch.ops.aten._weight_int4pack_mm_for_cpu(
        x.reshape(-1, x.size(-1)), weight.qdata, weight.block_size[1], weight.scale_and_zero
    )
    result = rows.unflatten(0, x.shape[:-1]) if x.dim() > 1 else rows[0]
    bias = rest[0] if rest else kwargs.get("bias")
    return result if bias is None else (result + bias).to(result.dtype)
