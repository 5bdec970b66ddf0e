"""JAX's kernels for a paged cache."""

from collections.abc import Mapping
from typing import Any

import jax
from jax import numpy as jnp
from jax.experimental.pallas.ops.tpu import paged_attention as separate
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as combined
from torch import Tensor

from torch_xla._internal.kernels.tpu.calling import record

# As in torch_xla. JAX's tuned blocks need more than a kernel gets by default.
_VMEM_BYTES = 120 * 2**20
# The pages and the queries of a block, where JAX cannot look up tuned ones. They fit every TPU from v4.
_BLOCK = 32


def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    lengths: Tensor,
    table: Tensor,
    pages_per_block: int,
    megacore_mode: str | None,
    soft_cap: float | None,
) -> Tensor:
    options = {"pages_per_compute_block": pages_per_block, "megacore_mode": megacore_mode}
    operands = q, k_pages, v_pages, lengths, table
    result: Tensor = record("paged_attention", _paged, *operands, attn_logits_soft_cap=soft_cap, **options)
    return result


def _paged(q: Any, k_pages: Any, v_pages: Any, lengths: Any, table: Any, **options: Any) -> Any:
    # The kernel reads whole blocks of pages, also beyond a sequence's end.
    table = table.clip(0, k_pages.shape[1] - 1)
    result = separate.paged_attention(q, k_pages, v_pages, lengths, table, **options)
    return jnp.where(lengths[:, None, None] > 0, result, 0)


def ragged_paged_attention(
    q: Tensor,
    kv_pages: Tensor,
    lengths: Tensor,
    table: Tensor,
    starts: Tensor,
    count: Tensor,
    options: Mapping[str, Any],
) -> Tensor:
    result: Tensor = record(
        "ragged_paged_attention", _ragged, q, kv_pages, lengths, table, starts, count, **options
    )
    return result


def _ragged(q: Any, kv_pages: Any, lengths: Any, table: Any, starts: Any, count: Any, **options: Any) -> Any:
    blocks = {"num_kv_pages_per_block": table.shape[1], "num_queries_per_block": len(q)}
    if any(options[name] for name in blocks) or jax.default_backend() != "tpu":
        options |= {name: options[name] or min(_BLOCK, most) for name, most in blocks.items()}
    options["vmem_limit_bytes"] = options["vmem_limit_bytes"] or _VMEM_BYTES
    table = table.clip(0, len(kv_pages) - 1)
    count = count.clip(0, len(table))
    result = combined.ragged_paged_attention(q, kv_pages, lengths, table, starts, count, **options)
    # The kernel does not write the rows of no sequence.
    return jnp.where(jnp.arange(len(q))[:, None, None] < starts[count[0]], result, 0)
