"""The device's kernels for the two higher-order operators behind `torch.nn.attention.flex_attention`."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._C import DispatchKey
from torch._compile import _disable_dynamo
from torch._higher_order_ops.flex_attention import (
    _permute_strides,
    create_fw_bw_graph,
    flex_attention,
    flex_attention_backward,
)
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

from torch_xla._internal.attention.flex_functions import ScoreGradient
from torch_xla._internal.attention.flex_passes import Attention, Operands
from torch_xla._internal.attention.flex_tiles import Blocks
from torch_xla._internal.tracing.cache import TraceCache, cache_of
from torch_xla._internal.tracing.structure import is_on_device
from torch_xla._internal.tracing.trace import without_saved_tensor_hooks

_Function = Callable[..., Any]
_AUTOCAST: Any = torch._C._parse_dispatch_key("AutocastXLA")
# PyTorch's block, when the call has no mask.
_BLOCK_OF_EVERYTHING = 1 << 30
_JOINT_GRAPHS_KEPT = 32
_joint_graphs: weakref.WeakKeyDictionary[fx.GraphModule, dict[Hashable, fx.GraphModule]] = (
    weakref.WeakKeyDictionary()
)


def register() -> None:
    # After a graph break at the operator, Dynamo would go on into its kernels.
    flex_attention.py_impl(DispatchKey.XLA)(_disable_dynamo(_forward))
    flex_attention.py_impl(_AUTOCAST)(_with_autocast)
    flex_attention_backward.py_impl(DispatchKey.XLA)(_disable_dynamo(_backward))
    for operator in flex_attention, flex_attention_backward:
        operator._dispatch_cache.clear()


def check_operands(check_device: _Function, query: Tensor, key: Tensor, value: Tensor) -> None:
    """Takes the place of PyTorch's list of devices, and refuses what its own checks let through."""
    if query.device.type != "xla":
        check_device(query, key, value)
    elif not query.is_floating_point() or not key.is_floating_point() or not value.is_floating_point():
        raise ValueError(
            f"flex_attention: expected floats, but got a query of {query.dtype}, a key of {key.dtype} and a value "
            f"of {value.dtype}"
        )
    elif query.dim() == key.dim() == value.dim() == 4 and (
        key.shape[:3] != value.shape[:3] or (len(key) != len(query) and len(key) != 1)
    ):
        raise ValueError(
            "flex_attention: the key and value must have the same batch, heads and positions, and the query's batch "
            f"or 1, but the query is {list(query.shape)}, the key {list(key.shape)} and the value {list(value.shape)}"
        )


@_disable_dynamo
def keep_joint_graph(
    make: _Function, score: _Function, examples: Sequence[Tensor], captures: Sequence[Any]
) -> Any:
    """Outside `torch.compile`, PyTorch traces the score function's gradient at each call."""
    if examples[0].device.type != "xla":
        return make(score, examples, captures)
    if not is_on_device(examples[0]):
        # A captured float that has changed is a tensor, and the symbol for its value would be taken for a leak.
        shapes = getattr(torch._guards.detect_fake_mode(examples), "shape_env", None)
        with shapes.ignore_fresh_unbacked_symbols() if shapes else contextlib.nullcontext():
            return make(score, examples, captures)
    numbers = {
        i: (x.item(), x.dtype)
        for i, x in enumerate((*examples, *captures))
        if isinstance(x, Tensor) and x.is_cpu and x.dim() == 0 and not x.requires_grad
    }

    def with_numbers(*given: Any) -> Any:
        """Dynamo's graph reads such a float, which of fake tensors only a constant allows."""
        known = {i: torch.tensor(value, dtype=dtype, device="cpu") for i, (value, dtype) in numbers.items()}
        return score(*(known.get(i, x) for i, x in enumerate(given)))

    key = (
        repr(numbers),
        *(
            (x.shape, x.stride(), x.dtype, x.device, x.requires_grad) if isinstance(x, Tensor) else x
            for x in (*examples, *captures)
        ),
    )
    graphs = _joint_graphs.setdefault(score, {}) if isinstance(score, fx.GraphModule) else {}
    if key not in graphs:
        if len(graphs) >= _JOINT_GRAPHS_KEPT:
            del graphs[next(iter(graphs))]
        # A checkpoint around the call would take the trace's fake tensors for its own.
        with without_saved_tensor_hooks():
            graphs[key] = make(with_numbers, examples, captures)[1]
    return score, graphs[key]


def _with_autocast(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    """As on CUDA, it computes in autocast's dtype."""
    narrow = torch.get_autocast_dtype("xla")
    query, key, value = (x if x.dtype == torch.float64 else x.to(narrow) for x in (query, key, value))
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_AUTOCAST)):
        return flex_attention(query, key, value, *rest)


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score: _Function,
    block_mask: Sequence[Any],
    scale: float,
    options: Mapping[str, Any],
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    if options.get("BACKEND") == "FLASH":  # Its results have other units.
        raise ValueError(
            "flex_attention: the BACKEND 'FLASH' is a CUDA kernel; leave it out of kernel_options"
        )
    operands = Operands(
        query, key, value, _blocks(block_mask, query, key), scale, score_captures, mask_captures
    )
    if _is_empty(operands):
        lowest = query.new_full(
            query.shape[:3], -torch.inf, dtype=torch.promote_types(query.dtype, torch.float32)
        )
        result, logsumexp, largest = (
            query.new_zeros((*query.shape[:3], value.shape[3])),
            lowest,
            lowest.clone(),
        )
    else:
        result, logsumexp, largest = _call(Attention.forward, operands, score, block_mask[-1], (), "forward")
    return _laid_out_like(result, query), logsumexp.contiguous(), largest.contiguous()


def _backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    logsumexp: Tensor,
    of_result: Tensor | None,
    of_logsumexp: Tensor | None,
    score: _Function,
    joint: _Function | None,
    block_mask: Sequence[Any],
    scale: float,
    options: Mapping[str, Any],
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor, tuple[Tensor | None, ...]]:
    operands = Operands(
        query, key, value, _blocks(block_mask, query, key), scale, score_captures, mask_captures
    )
    if _is_empty(operands):
        zeros = (torch.zeros_like(x) if isinstance(x, Tensor) else None for x in score_captures)
        return torch.zeros_like(query), torch.zeros_like(key), torch.zeros_like(value), tuple(zeros)
    graph = joint if isinstance(joint, fx.GraphModule) else _joint_graph(score, joint, operands)
    of_result = torch.zeros_like(result) if of_result is None else of_result
    of_logsumexp = torch.zeros_like(logsumexp) if of_logsumexp is None else of_logsumexp

    def run(attention: Attention, *given: Tensor) -> Any:
        return attention.backward(ScoreGradient(graph), *given)

    given = result, logsumexp, of_result, of_logsumexp
    of_query, of_key, of_value, of_captures = _call(run, operands, score, block_mask[-1], given, graph)
    return (
        _laid_out_like(of_query, query),
        _laid_out_like(of_key, key),
        _laid_out_like(of_value, value),
        tuple(
            of_captures[i].contiguous().to(x.device) if i in of_captures else None
            for i, x in enumerate(score_captures)
        ),
    )


def _is_empty(operands: Operands) -> bool:
    return 0 in operands.query.shape[:3] or operands.key.shape[2] == 0


def _blocks(block_mask: Sequence[Any], query: Tensor, key: Tensor) -> Blocks | None:
    """Versions of PyTorch differ in what comes between these."""
    blocks = Blocks(*block_mask[2:6], *block_mask[-3:-1])
    if blocks.height == blocks.width == _BLOCK_OF_EVERYTHING:
        return None
    rows = -(-query.shape[2] // blocks.height)
    for counts, columns in blocks[0:2], blocks[2:4]:
        if counts is None or columns is None:
            continue
        sizes = zip((1, 1, *counts.shape)[-3:-1], query.shape, strict=False)
        if (
            counts.dim() > 3
            or counts.shape != columns.shape[:-1]
            or counts.shape[-1] < rows
            or any(own < wanted and (own == 0 or wanted % own) for own, wanted in sizes)
        ):
            raise ValueError(
                f"flex_attention: a BlockMask for a query of {list(query.shape)} needs counts of the shape "
                f"[{len(query)} or 1, {query.shape[1]} or 1, {rows}], and indices with one more dimension, but they "
                f"are {list(counts.shape)} and {list(columns.shape)}"
            )
    return blocks


def _joint_graph(score: _Function, joint: _Function | None, operands: Operands) -> fx.GraphModule:
    """For a caller of the operator itself, which may give a plain function or none."""
    query, captures = operands.query, tuple(operands.score_captures)
    examples: Any = (
        query.new_zeros(()).requires_grad_(),
        *(query.new_zeros((), dtype=torch.int) for _ in range(4)),
    )
    graph: Any = (
        create_fw_bw_graph(score, examples, captures)[1]
        if joint is None
        else make_fx(joint)(*examples, query.new_zeros(()), *captures)
    )
    assert isinstance(graph, fx.GraphModule)
    return graph


def _call(
    run: _Function,
    operands: Operands,
    score: _Function,
    mask: _Function,
    more: Sequence[Tensor],
    key: Hashable,
) -> Any:
    """Records `run(attention, *more)` as one operator. Only graphs are sure to do the same at the next call."""
    are_graphs = isinstance(score, fx.GraphModule) and isinstance(mask, fx.GraphModule)
    cache = cache_of(score) if are_graphs else TraceCache()

    def trace(arguments: Any) -> Any:
        return run(Attention(Operands(**arguments[0]), score, mask), *arguments[1])

    with torch.no_grad(), torch.autocast("xla", enabled=False):
        return cache.call(
            trace, tree_map_only(Tensor, Tensor.detach, (vars(operands), list(more))), (mask, key)
        )


def _laid_out_like(x: Tensor, like: Tensor) -> Tensor:
    """As the operators' fake kernels say."""
    return _permute_strides(x if x.storage_offset() == 0 else x.clone(), like.stride())
