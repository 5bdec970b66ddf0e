"""JAX's ragged paged attention, for `call_jax`. `custom_kernel.ragged_paged_attention` is the same for tensors."""

import importlib
from typing import Any

from torch_xla._internal.interop import jax_lowering

_PACKAGE = "jax.experimental.pallas.ops.tpu.ragged_paged_attention"


def __getattr__(name: str) -> Any:
    if not name.startswith("_"):
        jax_lowering.import_jax(__name__)
        for module in "kernel", "tuned_block_sizes":
            if name in (members := vars(importlib.import_module(f"{_PACKAGE}.{module}"))):
                return members[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
