"""The device's kernels for ATen's flash attention, which serves `torch.nn.attention.varlen`."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from torch_xla._internal.attention.packing import Spans, key_ranges, moved

_SEEDS = 1 << 62


@dataclasses.dataclass
class _Call:
    """Tensors are `[positions, heads, features]` with offsets, and otherwise have a batch before that."""

    query: Tensor
    key: Tensor
    value: Tensor
    query_offsets: Tensor | None
    key_offsets: Tensor | None
    dropout: float
    is_causal: bool
    scale: float | None = None
    window_size_left: int | None = None
    window_size_right: int | None = None
    seqused_k: Tensor | None = None
    alibi_slopes: Tensor | None = None
    block_table: Tensor | None = None
    num_splits: int | None = None  # It only tunes CUDA's kernel.

    def __post_init__(self) -> None:
        if self.alibi_slopes is not None:
            raise NotImplementedError("varlen_attn: alibi_slopes is not supported; use flex_attention")
        if fault := self._fault_of_tensors() or self._fault_of_offsets():
            raise ValueError(f"varlen_attn: {fault}")

    def _fault_of_tensors(self) -> str | None:
        query, key, value = self.query, self.key, self.value
        if not query.is_floating_point() or not query.dtype == key.dtype == value.dtype:
            return f"expected floats of one dtype, but got {query.dtype}, {key.dtype} and {value.dtype}"
        of_query = ["batch"] * (self.query_offsets is None) + ["positions", "heads", "features"]
        of_key = of_query if self.block_table is None else ["pages", "positions", "heads", "features"]
        if (
            (query.dim(), key.dim()) != (len(of_query), len(of_key))
            or key.shape[:-1] != value.shape[:-1]
            or query.shape[-1] != key.shape[-1]
            or key.shape[-2] == 0
            or query.shape[-2] % key.shape[-2]
            or (self.query_offsets is None and len(query) != len(key))
        ):
            return (
                f"expected a query of [{', '.join(of_query)}], and a key and value of [{', '.join(of_key)}] whose "
                f"heads divide the query's, but got {list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
            )
        return None

    def _fault_of_offsets(self) -> str | None:
        if self.block_table is not None and (self.seqused_k is None or self.query_offsets is None):
            return "block_table needs cu_seq_q and seqused_k"
        if self.block_table is None and (self.query_offsets is None) != (self.key_offsets is None):
            return "cu_seq_q and cu_seq_k must be given together"
        count = len(self.query) if self.query_offsets is None else self.query_offsets.numel() - 1
        for name, tensor, rank, length in (
            ("cu_seq_q", self.query_offsets, 1, max(count, 0) + 1),
            ("cu_seq_k", self.key_offsets, 1, count + 1),
            ("seqused_k", self.seqused_k, 1, count),
            ("block_table", self.block_table, 2, count),
        ):
            if tensor is None:
                continue
            if (
                tensor.dim() != rank
                or len(tensor) != length
                or tensor.dtype not in (torch.int32, torch.int64)
            ):
                return (
                    f"for {count} sequences {name} must be integers of the shape [{length}{', pages' * (rank - 1)}], "
                    f"but it is {tensor.dtype} {list(tensor.shape)}"
                )
            if tensor.device != self.query.device:
                return f"{name} must be on {self.query.device}, as the query is, but it is on {tensor.device}"
        return None

    def by_head(self, x: Tensor) -> Tensor:
        return (x if self.query_offsets is None else x[None]).transpose(1, 2)

    def by_position(self, x: Tensor, like: Tensor) -> Tensor:
        x = x.transpose(1, 2) if self.query_offsets is None else x[0].transpose(0, 1)
        return torch.empty_like(like).copy_(x) if x.shape == like.shape else x.contiguous()

    def operands(self, seed: Tensor) -> tuple[Any, ...]:
        """Those of `lazuli::attention_forward`."""
        left, right = (
            None if x is None or x < 0 else x for x in (self.window_size_left, self.window_size_right)
        )
        window = left, 0 if self.is_causal else right
        key, value, ranges = (
            self._in_batches(*window)
            if self.query_offsets is None
            else self._packed(self.query_offsets, *window)
        )
        masks = None, None, None, ranges
        numbers = self.dropout, False, self.scale, None, False
        return *map(self.by_head, (self.query, key, value)), *masks, seed if self.dropout else None, *numbers

    def _in_batches(self, left: int | None, right: int | None) -> tuple[Tensor, Tensor, Tensor]:
        key, value, count = self.key, self.value, self.query.shape[1]
        ends = key.new_full((1,), key.shape[1], dtype=torch.int32)
        if self.seqused_k is not None:
            ends = self.seqused_k.int()
            is_used = torch.arange(key.shape[1], device=key.device) < ends[:, None]
            key, value = (torch.where(is_used[..., None, None], x, 0) for x in (key, value))
        # As if the batches' queries lay end to end, and all their keys began at 0.
        queries = Spans.of(torch.arange(len(ends) + 1, device=key.device) * count)
        ranges = key_ranges(len(ends) * count, queries, Spans(torch.zeros_like(ends), ends), left, right)
        return key, value, ranges.view(len(ends), count, 2)

    def _packed(
        self, query_offsets: Tensor, left: int | None, right: int | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        key, value, offsets = self.key, self.value, self.key_offsets
        if self.block_table is not None and self.seqused_k is not None:
            (count, pages), page = self.block_table.shape, key.shape[1]
            offsets = torch.arange(count + 1, device=key.device) * (pages * page)
            # The rest of the table may hold anything.
            is_used = torch.arange(pages, device=key.device) * page < self.seqused_k[:, None]
            table = torch.where(is_used, self.block_table, 0).flatten()
            key, value = (pool.index_select(0, table).flatten(0, 1) for pool in (key, value))
        assert offsets is not None
        keys = Spans.of(offsets, self.seqused_k)
        if self.seqused_k is not None:
            key, value = (moved(x, keys, keys, len(x)) for x in (key, value))
        queries = Spans.of(query_offsets)
        ranges = key_ranges(len(self.query), queries, keys, left, right)[None]
        are_bad = queries.are_outside(len(self.query)) | keys.are_outside(len(key))
        message = "varlen_attn was given offsets that fall, or sequences that overlap or pass the end of their tensor"
        return key, value, torch.ops.lazuli.checked(ranges, are_bad, message)


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offsets: Tensor | None,
    key_offsets: Tensor | None,
    longest_query: int,
    longest_key: int,
    dropout: float,
    is_causal: bool,
    return_debug_mask: bool,
    **options: Any,
) -> tuple[Tensor, ...]:
    if return_debug_mask:
        raise NotImplementedError("varlen_attn: return_debug_mask is not supported")
    call = _Call(query, key, value, query_offsets, key_offsets, dropout, is_causal, **options)
    state = query.new_zeros(2, dtype=torch.int64)
    state = state.random_(_SEEDS) if dropout else state
    result, logsumexp, _ = torch.ops.lazuli.attention_forward(*call.operands(state[0]))
    return (
        call.by_position(result, query),
        (logsumexp if query_offsets is None else logsumexp[0]).contiguous(),
        state.view(torch.uint64),
        query.new_zeros((), dtype=torch.uint64),
        query.new_empty(0),
    )


def _forward_into(
    out: Tensor, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
) -> Tensor:
    if (out.shape, out.dtype) != (shape := (*query.shape[:-1], *value.shape[-1:]), query.dtype):
        raise ValueError(
            f"varlen_attn: out must be {query.dtype} {list(shape)}, but is {out.dtype} {list(out.shape)}"
        )
    result, logsumexp, *_ = _forward(query, key, value, *args, **options)
    out.copy_(result)
    return logsumexp


def _backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    logsumexp: Tensor,
    query_offsets: Tensor | None,
    key_offsets: Tensor | None,
    longest_query: int,
    longest_key: int,
    dropout: float,
    is_causal: bool,
    state: Tensor,
    unused: Tensor,
    **options: Any,
) -> tuple[Tensor, ...]:
    call = _Call(query, key, value, query_offsets, key_offsets, dropout, is_causal, **options)
    logsumexp = logsumexp if query_offsets is None else logsumexp[None]
    grads = torch.ops.lazuli.attention_backward(
        *call.operands(state.view(torch.int64)[0]),
        call.by_head(result),
        logsumexp,
        call.by_head(grad),
        None,
    )
    return tuple(call.by_position(x, like) for x, like in zip(grads, (query, key, value), strict=False))


KERNELS: dict[str, Any] = {
    "aten::_flash_attention_forward": _forward,
    "aten::_flash_attention_backward": _backward,
}
IN_PLACE = "aten::_flash_attention_forward_no_dropout_inplace"


def register() -> None:
    for name, kernel in KERNELS.items():
        torch.library.impl(name, "XLA", kernel)


def register_in_place() -> None:
    torch.library.impl(IN_PLACE, "XLA", _forward_into)
