"""The operators that attend over a paged cache. They have no gradient."""

from typing import Any

import torch
from torch import Tensor

from torch_xla._internal.kernels import choice, operators, paged_plain
from torch_xla._internal.kernels.checks import Checks
from torch_xla._internal.kernels.splitting import Split

_LANES = 128
_MEGACORE_MODES = {"kv_head": "kv_heads", "batch": "batch"}


def _check_cache(
    check: Checks,
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    lengths: Tensor,
    table: Tensor,
    soft_cap: float | None,
) -> None:
    for name, pages in ("k_pages", k_pages), ("v_pages", v_pages):
        check.floats(name, pages, "kv_heads", "pages", "page_size", "features")
    check.one_device(q=q, k_pages=k_pages, v_pages=v_pages)
    check.integers("lengths", lengths, "batch")
    check.integers("page_indices", table, "batch", "pages_per_sequence")
    _check_sizes(check, check.sizes["kv_heads"], soft_cap)


def _check_sizes(check: Checks, kv_heads: int, soft_cap: float | None) -> None:
    check.divides("the number of the cache's heads", kv_heads, "that of q's", check.sizes["heads"])
    check.require(check.sizes["pages"] > 0 and check.sizes["page_size"] > 0, "the cache has no slots")
    check.require(soft_cap != 0, "the soft cap must not be 0; None means that there is none")


def _indices(q: Tensor, *tensors: Tensor) -> list[Tensor]:
    return [tensor.to(q.device, torch.int32) for tensor in tensors]


def _within(
    caller: str, lengths: Tensor, table: Tensor, page_size: int, is_used: Tensor | bool = True
) -> Tensor:
    room = table.shape[1] * page_size
    message = (
        f"{caller} was given a length that is negative, or more than the {room} slots of a sequence's pages"
    )
    within = lengths.clamp(0, room)
    checked: Tensor = torch.ops.lazuli.checked(within, (within != lengths) & is_used, message)
    return checked


def _obstacle(q: Tensor) -> str | None:
    if q.shape[-1] % _LANES:
        return f"the heads have {q.shape[-1]} features, which is no multiple of {_LANES}"
    return choice.obstacle_in(q)


def _on_separate_pages(
    q: Tensor, k_pages: Tensor, v_pages: Tensor, table: Tensor, stops: Tensor, soft_cap: float | None
) -> Tensor:
    def read(pages: Tensor) -> tuple[Tensor, Tensor]:
        return k_pages[:, pages], v_pages[:, pages]

    return paged_plain.attend(q, read, len(k_pages), k_pages.shape[2], table, stops, soft_cap=soft_cap)


def _paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    lengths: Tensor,
    page_indices: Tensor,
    pages_per_compute_block: int,
    megacore_mode: str | None = None,
    attn_logits_soft_cap: float | None = None,
) -> Tensor:
    check = Checks(caller := "paged_attention")
    check.floats("q", q, "batch", "heads", "features")
    _check_cache(check, q, k_pages, v_pages, lengths, page_indices, attn_logits_soft_cap)
    check.divides(
        "pages_per_compute_block", pages_per_compute_block, "a sequence's pages", page_indices.shape[1]
    )
    pieces = {"kv_heads": len(k_pages), "batch": len(q)}
    if megacore_mode is not None:
        check.require(
            megacore_mode in _MEGACORE_MODES,
            f"megacore_mode must be 'kv_head', 'batch' or None, but is {megacore_mode!r}",
        )
        halved = _MEGACORE_MODES[megacore_mode]
        check.divides("the number of cores", 2, f"{halved} under megacore_mode", pieces[halved])
        pieces[halved] //= 2
    uses_kernel = choice.wants_kernel(caller, q) and choice.is_clear(
        caller, _obstacle(q) or choice.obstacle_in(k_pages, v_pages)
    )
    lengths, table = _indices(q, lengths, page_indices)
    lengths = _within(caller, lengths, table, k_pages.shape[2])
    operands = [(q, "bh_"), (k_pages, "h___"), (v_pages, "h___"), (lengths, "b"), (table, "b_")]
    split = Split({"h": pieces["kv_heads"], "b": pieces["batch"]}, [operands[1], *operands], uses_kernel)
    q, k_pages, v_pages, lengths, table = (split.shard(*each) for each in operands)
    if uses_kernel:
        from torch_xla._internal.kernels.tpu import paged

        options = pages_per_compute_block, megacore_mode, attn_logits_soft_cap
        result = paged.paged_attention(q, k_pages, v_pages, lengths, table, *options)
    else:
        result = _on_separate_pages(
            q[:, None], k_pages, v_pages, table, lengths[:, None], attn_logits_soft_cap
        )[:, 0]
    return split.join(result, "bh_").contiguous()


def _multi_queries_paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    lengths: Tensor,
    page_indices: Tensor,
    effective_q_lens: Tensor,
    num_kv_pages_per_compute_block: int,
    num_queries_per_compute_block: int,
    use_kernel: bool,
    attn_logits_soft_cap: float | None = None,
) -> Tensor:
    """JAX ships no kernel for it."""
    check = Checks("multi_queries_paged_attention")
    check.floats("q", q, "batch", "queries", "heads", "features")
    _check_cache(check, q, k_pages, v_pages, lengths, page_indices, attn_logits_soft_cap)
    check.integers("effective_q_lens", effective_q_lens, "batch")
    if use_kernel:
        pages = page_indices.shape[1]
        check.divides(
            "num_kv_pages_per_compute_block", num_kv_pages_per_compute_block, "a sequence's pages", pages
        )
        check.positive(num_queries_per_compute_block=num_queries_per_compute_block)
    lengths, table, q_lengths = _indices(q, lengths, page_indices, effective_q_lens)
    lengths = _within(check.caller, lengths, table, k_pages.shape[2])
    ends = torch.arange(1, q.shape[1] + 1, dtype=torch.int32, device=q.device)
    stops = torch.minimum((lengths - q_lengths)[:, None] + ends, lengths[:, None])
    operands = [(q, "b_h_"), (k_pages, "h___"), (v_pages, "h___"), (table, "b_"), (stops, "b_")]
    split = Split({"h": len(k_pages), "b": len(q)}, [operands[1], *operands], is_opaque=False)
    q, k_pages, v_pages, table, stops = (split.shard(*each) for each in operands)
    result = _on_separate_pages(q, k_pages, v_pages, table, stops, attn_logits_soft_cap)
    return split.join(result, "b_h_").contiguous()


def _ragged_paged_attention(
    q: Tensor,
    kv_pages: Tensor,
    kv_lens: Tensor,
    page_indices: Tensor,
    cu_q_lens: Tensor,
    num_seqs: Tensor,
    sm_scale: float = 1.0,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    mask_value: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    use_kernel: bool = True,
    num_kv_pages_per_block: int | None = None,
    num_queries_per_block: int | None = None,
    vmem_limit_bytes: int | None = None,
) -> Tensor:
    check = Checks(caller := "ragged_paged_attention")
    _check_ragged(check, q, kv_pages, kv_lens, page_indices, cu_q_lens, num_seqs)
    _check_sizes(check, kv_pages.shape[2] // 2, soft_cap)
    tuning = {
        "num_kv_pages_per_block": num_kv_pages_per_block,
        "num_queries_per_block": num_queries_per_block,
        "vmem_limit_bytes": vmem_limit_bytes,
    }
    check.positive(sliding_window=sliding_window, **tuning)
    check.require(
        not use_kernel or (num_kv_pages_per_block or 0) <= page_indices.shape[1],
        f"num_kv_pages_per_block, {num_kv_pages_per_block}, is more than a sequence's {page_indices.shape[1]} pages",
    )
    if q.numel() == 0 or page_indices.numel() == 0:
        return q.new_zeros(q.shape)
    wants_kernel = use_kernel and choice.wants_kernel(caller, q)
    lengths, table, starts, count = _indices(q, kv_lens, page_indices, cu_q_lens, num_seqs)
    is_used = torch.arange(len(table), dtype=torch.int32, device=q.device) < count
    q_lengths = starts.diff()
    are_bad = ((q_lengths < 0) | (q_lengths > lengths) | (starts[1:] > len(q))) & is_used
    message = f"{caller} was given cu_q_lens that fall, or pass the end of q or of a sequence's keys"
    lengths = torch.ops.lazuli.checked(lengths, are_bad, message)
    lengths = _within(caller, lengths, table, kv_pages.shape[1], is_used)
    split = Split({"h": kv_pages.shape[2] // 2}, [(kv_pages, "__h_"), (q, "_h_")], wants_kernel)
    q, kv_pages = split.shard(q, "_h_"), split.shard(kv_pages, "__h_")
    options: dict[str, Any] = {"sliding_window": sliding_window, "soft_cap": soft_cap}
    options |= {"sm_scale": sm_scale, "k_scale": k_scale, "v_scale": v_scale}
    if wants_kernel and choice.is_clear(caller, _obstacle(q) or _obstacle_in_combined(kv_pages)):
        from torch_xla._internal.kernels.tpu import paged

        options |= {"mask_value": mask_value, **tuning}
        result = paged.ragged_paged_attention(q, kv_pages, lengths, table, starts, count, options)
    else:
        result = _on_combined_pages(q, kv_pages, lengths, table, starts, count, **options)
    return split.join(result, "_h_").contiguous()


def _check_ragged(
    check: Checks, q: Tensor, kv_pages: Tensor, lengths: Tensor, table: Tensor, starts: Tensor, count: Tensor
) -> None:
    check.floats("q", q, "tokens", "heads", "features")
    check.shape("kv_pages", kv_pages, "pages", "page_size", "2 * kv_heads", "features")
    check.require(
        kv_pages.shape[2] % 2 == 0,
        f"kv_pages must have a key and a value for each head, but its third dimension is {kv_pages.shape[2]}",
    )
    check.one_device(q=q, kv_pages=kv_pages)
    check.integers("page_indices", table, "sequences", "pages_per_sequence")
    check.integers("kv_lens", lengths, "sequences")
    check.integers("cu_q_lens", starts, len(table) + 1)
    check.integers("num_seqs", count, 1)


def check_lengths(
    q: Tensor, kv_pages: Tensor, lengths: Tensor, table: Tensor, starts: Tensor, count: Tensor
) -> int:
    """Reads those of `ragged_paged_attention`, and returns the number of tokens that the sequences have."""
    check = Checks("ragged_paged_attention")
    _check_ragged(check, q, kv_pages, lengths, table, starts, count)
    sequences, room = int(count), table.shape[1] * kv_pages.shape[1]
    check.require(
        0 <= sequences <= len(table), f"num_seqs is {sequences}, but there is room for {len(table)}"
    )
    bounds: list[int] = starts.tolist()[: sequences + 1]
    check.require(bounds[-1] <= len(q), f"the sequences have {bounds[-1]} tokens, but q has {len(q)}")
    for index, (start, end, keys) in enumerate(zip(bounds, bounds[1:], lengths.tolist(), strict=False)):
        check.require(
            0 <= end - start <= keys <= room,
            f"sequence {index} has {end - start} queries and {keys} keys, and its pages have {room} slots, but "
            "none of these may be more than the next",
        )
    return bounds[-1]


def _obstacle_in_combined(kv_pages: Tensor) -> str | None:
    if kv_pages.dtype not in (torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2):
        return f"that takes no cache of {kv_pages.dtype}"
    words, rest = divmod(kv_pages.shape[2] * kv_pages.itemsize, 4)
    if rest or (words not in (1, 2, 4) and words % 8):
        return f"a device's {kv_pages.shape[2] // 2} heads of {kv_pages.dtype} do not fill the TPU's tiles"
    return None


def _on_combined_pages(
    q: Tensor,
    kv_pages: Tensor,
    lengths: Tensor,
    table: Tensor,
    starts: Tensor,
    count: Tensor,
    *,
    sm_scale: float,
    sliding_window: int | None,
    soft_cap: float | None,
    k_scale: float | None,
    v_scale: float | None,
) -> Tensor:
    def read(pages: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = kv_pages[pages].unflatten(3, (-1, 2)).permute(4, 3, 0, 1, 2, 5)
        return _scaled(keys, k_scale), _scaled(values, v_scale)

    is_used = torch.arange(len(table), dtype=torch.int32, device=q.device) < count
    q_lengths = starts.clamp(0, len(q)).diff().clamp(min=0).where(is_used, 0)
    blocks = paged_plain.Blocks(starts[:-1], q_lengths, len(q))
    stops = ((lengths - q_lengths)[blocks.sequences, None] + blocks.offsets + 1).where(blocks.is_used, 0)
    heads, page_size = kv_pages.shape[2] // 2, kv_pages.shape[1]
    result = paged_plain.attend(
        blocks.pack(q),
        read,
        heads,
        page_size,
        table[blocks.sequences],
        stops,
        scale=sm_scale,
        window=sliding_window,
        soft_cap=soft_cap,
    )
    return blocks.unpack(result)


def _scaled(cached: Tensor, scale: float | None) -> Tensor:
    return cached if scale is None else cached.float() * scale


def _like_q(q: Tensor, *args: object, **kwargs: object) -> Tensor:
    return q.new_empty(q.shape)


_CACHE = "Tensor q, Tensor k_pages, Tensor v_pages, Tensor lengths, Tensor page_indices"
operators.define_without_gradient(
    "xla::paged_attention",
    f"({_CACHE}, int pages_per_compute_block, str? megacore_mode=None, float? attn_logits_soft_cap=None) -> Tensor",
    _paged_attention,
    _like_q,
)
operators.define_without_gradient(
    "xla::multi_queries_paged_attention",
    f"({_CACHE}, Tensor effective_q_lens, int num_kv_pages_per_compute_block, int num_queries_per_compute_block, "
    "bool use_kernel, float? attn_logits_soft_cap=None) -> Tensor",
    _multi_queries_paged_attention,
    _like_q,
)
operators.define_without_gradient(
    "xla::ragged_paged_attention",
    "(Tensor q, Tensor kv_pages, Tensor kv_lens, Tensor page_indices, Tensor cu_q_lens, Tensor num_seqs, "
    "float sm_scale=1, int? sliding_window=None, float? soft_cap=None, float? mask_value=None, float? k_scale=None, "
    "float? v_scale=None, bool use_kernel=True, int? num_kv_pages_per_block=None, int? num_queries_per_block=None, "
    "int? vmem_limit_bytes=None) -> Tensor",
    _ragged_paged_attention,
    _like_q,
)
