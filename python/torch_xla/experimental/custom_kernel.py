"""Pallas kernels of your own, and kernels for attention, mixtures of experts and 8-bit weights.

On a TPU these call JAX's kernels, which have been lowered and never compiled. Elsewhere the named ones take a plain
form that needs no JAX, and yours run through Pallas's interpreter. Each named one is also in `torch.ops.xla`.
"""

import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_xla._internal.interop import jax_calls, jax_lowering, mlir
from torch_xla._internal.jax_workarounds import jax_import_guard as jax_import_guard
from torch_xla._internal.jax_workarounds import requires_jax as requires_jax
from torch_xla._internal.kernels import attention_operands, flash, grouped, operators, paged
from torch_xla._internal.kernels.checks import Checks
from torch_xla._internal.kernels.tpu import payloads
from torch_xla.distributed.spmd.mapping import shard_map
from torch_xla.distributed.spmd.marking import mark_sharding_with_gradients
from torch_xla.distributed.spmd.mesh import Mesh, PartitionSpec, mesh_or_global
from torch_xla.experimental.xla_quantized_matmul import quantized_matmul

# For operators of your own in `torch.ops.xla`.
XLA_LIB = torch.library.Library("xla", "FRAGMENT")
DEFAULT_MASK_VALUE = -0.7 * torch.finfo(torch.float32).max

Tiling = Sequence[int]


def make_kernel_from_pallas(
    kernel: Callable[..., Any], output_shape_dtype_fn: Callable[..., Sequence[mlir.Type]]
) -> Callable[..., Any]:
    """Returns a function of xla tensors that records a JAX function with Pallas kernels in it. It has no gradient.

    The function returns a tensor, or a tuple of several. Its other arguments are all static, and it is traced once
    for each set of those and of shapes. Under SPMD, call it inside `shard_map`.

    Args:
        kernel: The JAX function. It may do more than call a kernel.
        output_shape_dtype_fn: From the positional arguments to a list with each result's shape and dtype.
    """
    caller = "make_kernel_from_pallas"

    def call(*args: Any, static_argnums: Any = None, static_argnames: Any = None, **kwargs: Any) -> Any:
        declared = output_shape_dtype_fn(*args)
        if not isinstance(declared, list | tuple) or not all(
            isinstance(each, list | tuple) and len(each) == 2 and isinstance(each[1], torch.dtype)
            for each in declared
        ):
            raise TypeError(
                f"{caller}: output_shape_dtype_fn must return a list of (shape, dtype), but gave {declared!r}"
            )
        traced = jax_calls.traced(caller, kernel, args, kwargs)
        if [(tuple(shape), dtype) for shape, dtype in declared] != traced.types:
            raise ValueError(
                f"{caller}: the kernel returns {mlir.spelled(traced.types)}, but output_shape_dtype_fn gives "
                f"{mlir.spelled(declared)}"
            )
        results = traced.nesting.flatten_up_to(traced.record())
        return results[0] if len(results) == 1 else tuple(results)

    return call


def trace_pallas(
    kernel: Callable[..., Any],
    *args: Any,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    use_cache: bool = False,
    **kwargs: Any,
) -> tuple[str, list[Tensor]]:
    """Returns the TPU's payload for the one Pallas kernel that a JAX function calls, and the tensors in `args`.

    `torch_xla._XLAC._xla_tpu_custom_call(operands, payload, shapes, dtypes)` records it, with the operands of its
    `pallas_call`, and returns a list. The payload is made on any device, and the others interpret its kernel.

    Args:
        kernel: The JAX function.
        args: Its arguments. Of a tensor, only the shape and dtype count.
        static_argnums: As for `jax.jit`.
        static_argnames: As for `jax.jit`.
        use_cache: It has no effect. A payload is always traced once for each set of shapes and other values.
        kwargs: Its other arguments.
    """
    static: dict[str, Any] = {"static_argnums": static_argnums, "static_argnames": static_argnames}
    static = {
        name: each if isinstance(each, int | str | None) else tuple(each) for name, each in static.items()
    }
    return payloads.trace(kernel, args, kwargs, static), [each for each in args if isinstance(each, Tensor)]


def convert_torch_dtype_to_jax(dtype: torch.dtype) -> Any:
    """Returns JAX's dtype of the same name."""
    return jax_lowering.dtype_of(dtype)


def to_jax_shape_dtype_struct(tensor: Tensor) -> Any:
    """Returns the `jax.ShapeDtypeStruct` that stands for the tensor in `trace_pallas`."""
    return jax_lowering.shape_of(tensor)


_extract_backend_config = payloads.first_in


def _shard_map(
    func: Callable[..., Any], mesh: Mesh, input_specs: Sequence[Any], output_specs: Sequence[Any]
) -> Callable[..., Any]:
    """`xs.shard_map`, but even a lone result's spec is in a list, and what is no tensor may have one too."""

    def mapped(*args: Any) -> Any:
        if len(args) != len(input_specs):
            raise ValueError(f"_shard_map: there are {len(args)} arguments, but {len(input_specs)} specs")
        out_specs: list[Any] = []
        is_lone = False

        def listed(*shards: Any) -> list[Any]:
            nonlocal is_lone
            results = func(*shards)
            is_lone = isinstance(results, Tensor)
            out_specs.extend(_of_tensors(results := [results] if is_lone else list(results), output_specs))
            return results

        results = shard_map(listed, mesh, _of_tensors(args, input_specs), out_specs)(*args)
        return results[0] if is_lone else results

    return mapped


def _of_tensors(values: Sequence[Any], specs: Sequence[Any]) -> list[Any]:
    return [spec if isinstance(value, Tensor) else None for value, spec in zip(values, specs, strict=False)]


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    q_segment_ids: Tensor | None = None,
    kv_segment_ids: Tensor | None = None,
    sm_scale: float = 1.0,
    *,
    ab: Tensor | None = None,
    partition_spec: PartitionSpec | None = None,
    mesh: Mesh | None = None,
) -> Tensor:
    """Returns `softmax((q @ k.mT + ab) * sm_scale) @ v`, with gradients. It takes any shape, and needs no JAX.

    A query that may see no key gives zeros.

    Args:
        q: Of the shape `[batch, heads, queries, features]`. The batch may have several dimensions.
        k: Of the shape `[batch, heads, keys, features]`.
        v: Like `k`.
        causal: Query i sees only the keys up to i.
        q_segment_ids: Of the shape `[batch, queries]`. A query sees only the keys of its own segment.
        kv_segment_ids: Of the shape `[batch, keys]`.
        sm_scale: Note that the default is 1, and not `features ** -0.5`.
        ab: A bias that broadcasts to `[batch, heads, queries, keys]`. It is added before the scaling.
        partition_spec: In SPMD mode, how to shard `q`, `k`, `v`, the result and their gradients.
        mesh: By default the global mesh.
    """
    blocks = [FlashAttention.DEFAULT_BLOCK_SIZES.get(name, size) for name, size in flash.BLOCKS.items()]
    flash.check(q, k, v, ab, q_segment_ids, kv_segment_ids, blocks)
    keeps_scores_whole = False
    if partition_spec is not None:
        mesh = mesh_or_global("flash_attention", mesh)
        axes = [axis for group in mesh.axes_of(partition_spec)[-2:] for axis in group]
        keeps_scores_whole = all(mesh.mesh_shape[axis] == 1 for axis in axes)

    def sharded(tensor: Tensor) -> Tensor:
        if partition_spec is None or mesh is None:
            return tensor
        return mark_sharding_with_gradients(tensor, mesh, partition_spec)

    q, k, v = map(sharded, attention_operands.under_autocast(q, k, v))
    options = bool(causal), sm_scale, blocks, keeps_scores_whole
    # Dynamo cannot follow the choice of a form.
    attend = torch.ops.lazuli.flash_attention if torch.compiler.is_compiling() else flash.attend
    return sharded(attend(q, k, v, ab, q_segment_ids, kv_segment_ids, *options))


class FlashAttention:
    """The settings of `flash_attention`'s kernel for a TPU.

    Attributes:
        DEFAULT_BLOCK_SIZES: The largest blocks that it may take, under the names of JAX's `BlockSizes`. Change it to
            tune the kernel.
    """

    DEFAULT_BLOCK_SIZES: ClassVar[dict[str, int]] = dict(flash.BLOCKS)
    DEFAULT_MASK_VALUE = DEFAULT_MASK_VALUE
    MIN_BLOCK_SIZE = 128
    NUM_LANES = 128
    NUM_SUBLANES = 8

    @staticmethod
    def apply(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool,
        q_segment_ids: Tensor | None,
        kv_segment_ids: Tensor | None,
        sm_scale: float,
        ab: Tensor | None,
        partition_spec: PartitionSpec | None,
        mesh: Mesh | None,
    ) -> Tensor:
        """Calls `flash_attention`."""
        sharding: dict[str, Any] = {"partition_spec": partition_spec, "mesh": mesh}
        return flash_attention(q, k, v, causal, q_segment_ids, kv_segment_ids, sm_scale, ab=ab, **sharding)

    @staticmethod
    def prepare_segment_ids(
        q_segment_ids: Tensor | None, kv_segment_ids: Tensor | None
    ) -> tuple[Any, Tensor | None, Tensor | None]:
        """Returns the ids as `trace_pallas` takes them for JAX's kernel, and then as that kernel's two operands."""
        if q_segment_ids is None and kv_segment_ids is None:
            return None, None, None
        if q_segment_ids is None or kv_segment_ids is None:
            raise ValueError("prepare_segment_ids: give both q_segment_ids and kv_segment_ids, or neither")
        shapes = jax_lowering.shape_of(q_segment_ids), jax_lowering.shape_of(kv_segment_ids)
        return (
            importlib.import_module("jax.experimental.pallas.ops.tpu.flash_attention").SegmentIds(*shapes),
            q_segment_ids[:, :, None].expand(-1, -1, FlashAttention.NUM_LANES),
            kv_segment_ids[:, None, :].expand(-1, FlashAttention.NUM_SUBLANES, -1),
        )


def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    lengths: Tensor,
    page_indices: Tensor,
    pages_per_compute_block: int,
    megacore_mode: str | None = None,
    attn_logits_soft_cap: float | None = None,
) -> Tensor:
    """Returns the attention of one query for each sequence over its cached keys, in `q`'s shape. It has no gradient.

    There is no scale, so scale `q` first. A sequence of no keys gives zeros.
    The TPU's kernel reads the cache as bfloat16.

    Args:
        q: Of the shape `[batch, heads, features]`.
        k_pages: Of the shape `[kv_heads, pages, page_size, features]`, where `kv_heads` divides `heads`.
        v_pages: Like `k_pages`.
        lengths: The number of each sequence's keys.
        page_indices: Of the shape `[batch, pages_per_sequence]`: each sequence's pages, in order.
        pages_per_compute_block: How many pages the TPU's kernel takes at once. It must divide `pages_per_sequence`.
        megacore_mode: `"kv_head"` or `"batch"`, to halve that between the two cores of a TPU that has them.
        attn_logits_soft_cap: Each score becomes `tanh(score / cap) * cap`.
    """
    options = pages_per_compute_block, megacore_mode, attn_logits_soft_cap
    result: Tensor = torch.ops.xla.paged_attention(q, k_pages, v_pages, lengths, page_indices, *options)
    return result


def multi_queries_paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    lengths: Tensor,
    page_indices: Tensor,
    effective_q_lens: Tensor,
    num_kv_pages_per_compute_block: int,
    num_queries_per_compute_block: int,
    use_kernel: bool = True,
    attn_logits_soft_cap: float | None = None,
) -> Tensor:
    """`paged_attention` for `q` of the shape `[batch, queries, heads, features]`, with a causal mask.

    A sequence's first `effective_q_lens` queries are its last tokens, and any after those see all its keys. JAX has no
    such kernel, so every device takes the plain form, and the block sizes are only checked, if `use_kernel` is true.
    """
    cache = k_pages, v_pages, lengths, page_indices
    options = num_kv_pages_per_compute_block, num_queries_per_compute_block, use_kernel, attn_logits_soft_cap
    result: Tensor = torch.ops.xla.multi_queries_paged_attention(q, *cache, effective_q_lens, *options)
    return result


def ragged_paged_attention(
    q: Tensor,
    kv_pages: Tensor,
    kv_lens: Tensor,
    page_indices: Tensor,
    cu_q_lens: Tensor,
    num_seqs: Tensor,
    *,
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
    """Returns the causal attention of several sequences' last tokens over their cached keys. It has no gradient.

    Prompts and single tokens mix in one call. The result has `q`'s shape, with zeros for the tokens of no sequence.

    Args:
        q: Of the shape `[tokens, heads, features]`: one sequence's queries after another's, and then any padding.
        kv_pages: Of the shape `[pages, page_size, 2 * kv_heads, features]`, with each head's key before its value.
        kv_lens: The number of each sequence's keys, which include those of its queries.
        page_indices: Of the shape `[sequences, pages_per_sequence]`: each sequence's pages, in order.
        cu_q_lens: Of the shape `[sequences + 1]`: 0, and then where each sequence's queries end.
        num_seqs: Of the shape `[1]`: how many of the sequences are in use. Each of those needs a query.
        sm_scale: The scores' factor.
        sliding_window: A query sees only this many keys, its own among them.
        soft_cap: Each score becomes `tanh(score / cap) * cap`.
        mask_value: What the TPU's kernel adds to a hidden key's score. The plain form leaves such keys out.
        k_scale: The factor of the cached keys, which may be of 8 bits.
        v_scale: That of the values.
        use_kernel: If false, every device takes the plain form. And unlike the operator, this function then reads the
            lengths, checks them, and leaves the padding out of the result, as torch_xla does.
        num_kv_pages_per_block: Tunes the TPU's kernel.
        num_queries_per_block: The same.
        vmem_limit_bytes: The same.
    """
    operands = q, kv_pages, kv_lens, page_indices, cu_q_lens, num_seqs
    tokens = None if use_kernel or torch.compiler.is_compiling() else paged.check_lengths(*operands)
    scores = sm_scale, sliding_window, soft_cap, mask_value, k_scale, v_scale
    tuning = num_kv_pages_per_block, num_queries_per_block, vmem_limit_bytes
    result: Tensor = torch.ops.xla.ragged_paged_attention(*operands, *scores, use_kernel, *tuning)
    return result if tokens is None else result[:tokens]


def gmm(
    lhs: Tensor,
    rhs: Tensor,
    group_sizes: Tensor,
    tiling: Tiling | None = None,
    group_offset: Tensor | None = None,
    transpose_rhs: bool = False,
) -> Tensor:
    """Multiplies each group of rows by its own matrix, with gradients. Returns `[m, n]`, in the dtype of `lhs`.

    A row of no group gives zeros.

    Args:
        lhs: Of the shape `[m, k]`: one group's rows after another's.
        rhs: Of the shape `[groups, k, n]`.
        group_sizes: The number of each group's rows.
        tiling: The sizes along m, k and n of the blocks of the TPU's kernel.
        group_offset: The group of the first matrix, where `rhs` has only some of them.
        transpose_rhs: `rhs` is of the shape `[groups, n, k]`.
    """
    result: Tensor = torch.ops.lazuli.gmm(lhs, rhs, group_sizes, tiling, group_offset, transpose_rhs, None)
    return result


def tgmm(
    lhs: Tensor,
    rhs: Tensor,
    group_sizes: Tensor,
    tiling: Tiling = (512, 512, 512),
    group_offset: Tensor | None = None,
    num_actual_groups: int | None = None,
) -> Tensor:
    """Returns each group's `lhs[:, rows] @ rhs[rows]`, of the shape `[groups, k, n]`, with gradients.

    Args:
        lhs: Of the shape `[k, m]`.
        rhs: Of the shape `[m, n]`.
        group_sizes: As for `gmm`.
        tiling: As for `gmm`.
        group_offset: The first group to compute.
        num_actual_groups: How many to compute. By default, all.
    """
    result: Tensor = torch.ops.lazuli.tgmm(
        lhs, rhs, group_sizes, tiling, group_offset, num_actual_groups, None
    )
    return result


def gmm_backward(
    grad: Tensor, lhs: Tensor, rhs: Tensor, group_sizes: Tensor, tiling: Tiling = (512, 512, 512)
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `lhs` and `rhs`, given that of `gmm`'s result."""
    operands = grad, lhs, rhs, group_sizes, tiling
    return grouped.gradient_of_lhs(*operands), grouped.gradient_of_rhs(*operands)


class GMM:
    """`gmm`, as torch_xla spells it where it needs gradients."""

    @staticmethod
    def apply(lhs: Tensor, rhs: Tensor, group_sizes: Tensor, tiling: Tiling = (512, 512, 512)) -> Tensor:
        """Calls `gmm`."""
        return gmm(lhs, rhs, group_sizes, tiling)


def _histogram(input: Tensor, min: int, max: int) -> Tensor:
    """How often each integer from `min` to `max` occurs, in int32: the `group_sizes` for tokens' experts."""
    if input.dtype != torch.int32:
        raise TypeError(f"_histogram: the input must be int32, but is {input.dtype}")
    if min > max:
        raise ValueError(f"_histogram: min, {min}, is more than max, {max}")
    values = torch.arange(min, max + 1, dtype=torch.int32, device=input.device)
    return (input.flatten() == values[:, None]).sum(1, dtype=torch.int32)


def repeat_with_fixed_output_size(input: Tensor, repeats: Tensor, total_repeat_length: int) -> Tensor:
    """Returns `input.repeat_interleave(repeats)` of two vectors, cut to a length, or filled with the last element."""
    check = Checks("repeat_with_fixed_output_size")
    check.shape("input", input, "elements")
    check.integers("repeats", repeats, "elements")
    check.require(len(input) > 0, "input is empty")
    positions = torch.arange(total_repeat_length, device=input.device)
    return input[torch.searchsorted(repeats.cumsum(0)[:-1], positions, right=True)]


def quantized_matmul_int8(
    x: Tensor,
    w: Tensor,
    scalar: Tensor,
    zero_point: Tensor | None = None,
    quant_block_size: Tensor | None = None,
    quantize_activation: bool = False,
    batch_block_size: int | None = None,
    out_block_size: int | None = None,
    in_block_size: int | None = None,
) -> Tensor:
    """Returns `x @ (w * scalar[:, None]).T`, in the dtype of `x`. JAX has no such kernel, so it is the plain form.

    Args:
        x: Of the shape `[..., in]`.
        w: int8, of the shape `[out, in]`.
        scalar: The scale of each output.
        zero_point: As for `xla_quantized_matmul.quantized_matmul`.
        quant_block_size: It must be `None`. That function takes scales for blocks.
        quantize_activation: Round each row of `x` to int8 too, and multiply integers.
        batch_block_size: It has no effect.
        out_block_size: The same.
        in_block_size: The same.
    """
    if quant_block_size is not None:
        raise NotImplementedError(
            "quantized_matmul_int8: quant_block_size must be None; torch.ops.xla.quantized_matmul takes a block_size"
        )
    Checks("quantized_matmul_int8").positive(
        batch_block_size=batch_block_size, out_block_size=out_block_size, in_block_size=in_block_size
    )
    return quantized_matmul(x, w, scalar, zero_point, quantize_activation=quantize_activation).to(x.dtype)


_GROUPED = "Tensor lhs, Tensor rhs, Tensor group_sizes, int[]? tiling=None, Tensor? group_offset=None"
operators.define_composite("xla::gmm", f"({_GROUPED}, bool transpose_rhs=False) -> Tensor", gmm)
operators.define_composite("xla::tgmm", f"({_GROUPED}, SymInt? num_actual_groups=None) -> Tensor", tgmm)
# The last argument is spelled as in torch_xla's schema.
operators.define_composite(
    "xla::flash_attention", "(Tensor q, Tensor k, Tensor v, bool casual=False) -> Tensor", flash_attention
)
operators.define_composite(
    "xla::quantized_matmul_int8",
    "(Tensor x, Tensor w, Tensor scalar, Tensor? zero_point=None, Tensor? quant_block_size=None, "
    "bool quantize_activation=False, int? batch_block_size=None, int? out_block_size=None, int? in_block_size=None) "
    "-> Tensor",
    quantized_matmul_int8,
)
