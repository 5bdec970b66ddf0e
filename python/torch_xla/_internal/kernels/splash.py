"""Splash attention: JAX's kernel for a TPU where that fits, and Lazuli's attention everywhere else."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_xla._internal.kernels import attention_operands, choice, operators, splash_options, splitting
from torch_xla._internal.kernels.checks import Checks
from torch_xla._internal.kernels.splash_options import Options

_CALLER = "splash_attention"


def check(q: Tensor, k: Tensor, v: Tensor, ids: Tensor | None, options: Options) -> None:
    check = Checks(_CALLER)
    check.floats("q", q, "batch", "heads", "queries", "features")
    check.floats("k", k, "batch", "kv_heads", "keys" if ids is None else "queries", "features")
    check.floats("v", v, "batch", "kv_heads", k.shape[2], "value_features")
    check.one_device(q=q, k=k, v=v)
    check.require(q.device.type == "xla", f"expected xla tensors, but got ones on {q.device}")
    check.divides("the number of k's heads", k.shape[1], "that of q's", q.shape[1])
    if ids is not None:
        check.shape("decoder_segment_ids", ids, "batch", "queries")
    check.blocks([f"sa_{name}" for name, _ in options.blocks], [size for _, size in options.blocks])
    for layout in options.layouts:
        check.require(
            layout in splash_options.LAYOUTS,
            f"a layout is one of {splash_options.LAYOUTS}, but got {layout!r}",
        )
    check.require(
        options.window is None or (isinstance(options.window, int) and options.window >= 0),
        f"slide_window_size must be a whole number from 0, but is {options.window!r}",
    )
    check.require(
        options.soft_cap is None or 0 < options.soft_cap < math.inf,
        f"attn_logits_soft_cap must be positive, but is {options.soft_cap}",
    )


def attend(q: Tensor, k: Tensor, v: Tensor, ids: Tensor | None, options: Options, is_marked: bool) -> Tensor:
    """`is_marked` says that `q` and the result are marked with a sharding that keeps each head's scores whole."""
    if ids is not None:
        (ids,) = attention_operands.as_integers(ids.to(q.device))
    if choice.wants_kernel(_CALLER, q) and choice.is_clear(_CALLER, _obstacle(q, k, v, is_marked)):
        of_kernel: Tensor = torch.ops.lazuli.tpu_splash_attention(q, k, v, ids, options.to_text())[0]
        return of_kernel
    ranges = None if options.window is None else _key_ranges(q, k, min(options.window, 2**30))
    settings = {"is_causal": options.causal, "scale": 1.0, "soft_cap": options.soft_cap}
    plain: Tensor = torch.ops.lazuli.attention(q, k, v, None, ids, ids, ranges, **settings)[0]
    return plain


def _key_ranges(q: Tensor, k: Tensor, window: int) -> Tensor:
    queries = torch.arange(q.shape[2], dtype=torch.int32, device=q.device)
    return torch.stack([queries - window, queries + window + 1], -1).clamp(0, k.shape[2])[None]


def _obstacle(q: Tensor, k: Tensor, v: Tensor, is_marked: bool) -> str | None:
    if not is_marked and splitting.is_partitioned(q, k, v):
        return "the config has no mesh, or splits more than the batch and the heads"
    if q.shape[2] != k.shape[2]:
        return "there are not as many keys as queries"
    return choice.obstacle_in(q, k, v)


def _on_shards(
    name: str, tensors: list[Tensor | None], letters: list[str], options: str
) -> tuple[Any, splitting.Split]:
    """The tensors end with `q`, `k`, `v` and the segments."""
    from torch_xla._internal.kernels.tpu import calling, splash

    operands = list(zip(tensors, [*letters, "bh__", "bh__", "bh__", "b_"], strict=True))
    k = tensors[-3]
    assert k is not None
    split = splitting.Split({"b": len(k), "h": k.shape[1]}, operands, is_opaque=True)
    function = getattr(splash, name)
    return calling.record(
        _CALLER, function, *split.shards(operands), splash_options.from_text(options)
    ), split


def _forward(q: Tensor, k: Tensor, v: Tensor, ids: Tensor | None, options: str) -> tuple[Tensor, Tensor]:
    (result, logsumexp), split = _on_shards("forward", [q, k, v, ids], [], options)
    return split.join(result, "bh__"), split.join(logsumexp, "bh_")


def _forward_like(q: Tensor, k: Tensor, v: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    return q.new_empty((*q.shape[:-1], v.shape[-1])), q.new_empty(q.shape[:-1], dtype=torch.float32)


def _backward(*arguments: Any) -> list[Tensor]:
    *tensors, options = arguments
    grads, split = _on_shards("backward", tensors, ["bh__", "bh__", "bh_"], options)
    return [split.join(each, "bh__") for each in grads]


def _backward_like(*arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[3:6]]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.options = inputs
    ctx.save_for_backward(*output, *tensors)
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    choice.refuse_second_derivative(_CALLER)
    return *torch.ops.lazuli.tpu_splash_attention_backward(grad, *ctx.saved_tensors, ctx.options), None, None


_ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor? ids, str options"
operators.define(
    "lazuli::tpu_splash_attention", f"({_ARGUMENTS}) -> (Tensor, Tensor)", _forward, _forward_like
)
operators.define(
    "lazuli::tpu_splash_attention_backward",
    f"(Tensor grad, Tensor result, Tensor logsumexp, {_ARGUMENTS}) -> Tensor[]",
    _backward,
    _backward_like,
)
torch.library.register_autograd("lazuli::tpu_splash_attention", _gradients, setup_context=_keep)
