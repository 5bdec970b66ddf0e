"""Attention with a sparse mask: JAX's kernel on a TPU, which has only been lowered, and a plain form elsewhere."""

import dataclasses
import functools
import json
from typing import Any

import torch
from torch import Tensor

from torch_xla._internal.kernels import attention_operands, operators, splash, splitting
from torch_xla._internal.kernels.splash_options import Options
from torch_xla.distributed.spmd.marking import mark_sharding_with_gradients
from torch_xla.distributed.spmd.mesh import Mesh, PartitionSpec, sharding_for


@dataclasses.dataclass(frozen=True)
class SplashAttentionConfig:
    """What `splash_attention` takes as JSON. The fields that start with `sa_` only tune the TPU's kernel.

    Attributes:
        mesh: The `str` of a `Mesh`. Without one, or outside SPMD mode, nothing is sharded.
        qkv_partition_spec: For `q`, `k`, `v`, the result and their gradients.
        segment_ids_partition_spec: It has no effect, since the ids are split as the batch is.
        attentiontype_local_sliding: A query sees only the keys that are at most `slide_window_size` from it.
    """

    sa_block_q: int = 2048
    sa_block_kv: int = 2048
    sa_block_kv_compute: int = 2048
    sa_block_q_dkv: int = 2048
    sa_block_kv_dkv: int = 2048
    sa_block_kv_dkv_compute: int = 2048
    sa_block_q_dq: int = 2048
    sa_block_kv_dq: int = 2048
    sa_use_fused_bwd_kernel: bool = True
    sa_q_layout: str = "HEAD_DIM_MINOR"
    sa_k_layout: str = "HEAD_DIM_MINOR"
    sa_v_layout: str = "HEAD_DIM_MINOR"
    mesh: str | None = None
    qkv_partition_spec: PartitionSpec | None = (("data", "fsdp"), None, None, None)
    segment_ids_partition_spec: PartitionSpec | None = (("data", "fsdp"), None)
    attentiontype_local_sliding: bool = False
    slide_window_size: int | None = None

    def to_json(self) -> str:
        """Returns the text that `splash_attention` and `from_json` take."""
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, data: str) -> "SplashAttentionConfig":
        """Returns the config whose `to_json` this is."""
        return cls(**{name: _with_tuples(value) for name, value in json.loads(data).items()})


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def splash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    config: str,
    decoder_segment_ids: Tensor | None = None,
    causal: bool = True,
    attn_logits_soft_cap: float | None = None,
) -> Tensor:
    """Returns `softmax(q @ k.mT) @ v`, with gradients. There is no scale, so scale `q` first.

    Args:
        q: Of the shape `[batch, heads, positions, features]`.
        k: Like `q`, or with a number of heads that divides its.
        v: Like `k`. It may have other features.
        config: From `SplashAttentionConfig.to_json`.
        decoder_segment_ids: Of the shape `[batch, positions]`. A query sees only the keys of its own segment.
        causal: Query i sees only the keys up to i.
        attn_logits_soft_cap: Each score becomes `tanh(score / cap) * cap`.
    """
    if not isinstance(config, str):
        raise TypeError(
            f"splash_attention: config must be the text of to_json(), but is a {type(config).__name__}"
        )
    cap = None if attn_logits_soft_cap is None else float(attn_logits_soft_cap)
    result: Tensor = torch.ops.xla.splash_attention(q, k, v, config, decoder_segment_ids, bool(causal), cap)
    return result


class SplashAttention:
    """`apply` takes the arguments of `splash_attention`."""

    apply = staticmethod(splash_attention)


@functools.lru_cache(64)
def _parse(text: str, causal: bool, soft_cap: float | None) -> tuple[SplashAttentionConfig, Options]:
    try:
        config = SplashAttentionConfig.from_json(text)
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            f"splash_attention: config is no text of SplashAttentionConfig.to_json: {error}"
        ) from None
    if config.attentiontype_local_sliding and config.slide_window_size is None:
        raise ValueError("splash_attention: attentiontype_local_sliding needs a slide_window_size")
    return config, Options(
        causal,
        config.slide_window_size if config.attentiontype_local_sliding else None,
        soft_cap,
        tuple((name.removeprefix("sa_"), size) for name, size in vars(config).items() if "_block_" in name),
        (config.sa_q_layout, config.sa_k_layout, config.sa_v_layout),
        bool(config.sa_use_fused_bwd_kernel),
    )


@functools.lru_cache(64)
def _mesh(text: str) -> Mesh:
    if (mesh := Mesh.from_str(text)) is None:
        raise ValueError(
            f"splash_attention: the config's mesh must be the str of a Mesh of all devices, but is {text!r}"
        )
    return mesh


def _splash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    config: str,
    decoder_segment_ids: Tensor | None = None,
    causal: bool = True,
    attn_logits_soft_cap: float | None = None,
) -> Tensor:
    parsed, options = _parse(config, causal, attn_logits_soft_cap)
    # As in torch_xla, a tensor without dimensions stands for none.
    ids = decoder_segment_ids if decoder_segment_ids is not None and decoder_segment_ids.dim() else None
    splash.check(q, k, v, ids, options)
    spec = parsed.qkv_partition_spec
    if spec is None or parsed.mesh is None or parsed.mesh == "None" or not splitting.is_partitioned(q, k, v):
        return splash.attend(*attention_operands.under_autocast(q, k, v), ids, options, is_marked=False)
    mesh = _mesh(parsed.mesh)
    keeps_scores_whole = sharding_for("splash_attention", q.shape, mesh, spec).tiles[2:] == [1, 1]
    q, k, v = (
        mark_sharding_with_gradients(x, mesh, spec) for x in attention_operands.under_autocast(q, k, v)
    )
    return mark_sharding_with_gradients(splash.attend(q, k, v, ids, options, keeps_scores_whole), mesh, spec)


operators.define_composite(
    "xla::splash_attention",
    "(Tensor q, Tensor k, Tensor v, str config, Tensor? decoder_segment_ids=None, bool causal=True, "
    "float? attn_logits_soft_cap=None) -> Tensor",
    _splash_attention,
)
