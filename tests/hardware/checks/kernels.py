"""The kernels of `custom_kernel`, in sizes that a TPU's own take, against the same in PyTorch's operators."""

import functools
import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

import torch_xla
from hardware.checks import operators
from hardware.checks.comparing import need
from hardware.results import Result
from torch_xla.debug import metrics
from torch_xla.experimental import custom_kernel
from torch_xla.experimental.splash_attention import SplashAttentionConfig, splash_attention

FEATURES, PAGE_SIZE, PAGES = 128, 16, 32


def case(
    kernel: Callable[..., Tensor], reference: Callable[..., Tensor], *inputs: Tensor | tuple[int, ...]
) -> operators.Case:
    return operators.case(lambda *args: (kernel if args[0].is_xla else reference)(*args), *inputs)


def queries(*shape: int) -> Tensor:
    """The kernels have no scale."""
    return torch.randn(*shape, FEATURES) / math.sqrt(FEATURES)


def cache(*shape: int) -> Tensor:
    """A TPU reads it as bfloat16."""
    return torch.randn(*shape, FEATURES).bfloat16().float()


def page_table(sequences: int) -> Tensor:
    return torch.randperm(sequences * PAGES, dtype=torch.int32).view(sequences, PAGES)


def integers(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def attend(q: Tensor, k: Tensor, v: Tensor, segments: Tensor | None = None) -> Tensor:
    """The queries are the last of the positions."""
    seen = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril(k.shape[-2] - q.shape[-2])
    if segments is not None:
        seen = seen & (segments[:, None, :, None] == segments[:, None, None, :])
    return functional.scaled_dot_product_attention(q, k, v, seen, scale=1, enable_gqa=True)


def with_segments(kernel: Callable[..., Tensor], key_heads: int) -> operators.Case:
    keys, segments = (2, key_heads, 1100, FEATURES), torch.arange(1100) // integers(400, 700)[:, None]
    return case(kernel, attend, queries(2, 4, 1100), keys, keys, segments.int())


def flash() -> operators.Case:
    return with_segments(lambda q, k, v, ids: custom_kernel.flash_attention(q, k, v, True, ids, ids), 4)


def splash() -> operators.Case:
    config = SplashAttentionConfig().to_json()
    return with_segments(lambda q, k, v, ids: splash_attention(q, k, v, config, ids), 2)


def paged() -> operators.Case:
    @torch.no_grad()
    def reference(q: Tensor, k_pages: Tensor, v_pages: Tensor, lengths: Tensor, table: Tensor) -> Tensor:
        results = []
        for query, length, pages in zip(q, lengths, table, strict=True):
            k, v = (each[:, pages].flatten(1, 2)[:, :length] for each in (k_pages, v_pages))
            results.append(attend(query[:, None], k, v)[:, 0])
        return torch.stack(results)

    k_pages, v_pages = cache(2, 2, 3 * PAGES, PAGE_SIZE)
    inputs = queries(3, 16), k_pages, v_pages, integers(5, 512, 130), page_table(3)
    return case(
        functools.partial(custom_kernel.paged_attention, pages_per_compute_block=8), reference, *inputs
    )


def ragged() -> operators.Case:
    @torch.no_grad()
    def reference(
        q: Tensor, kv_pages: Tensor, lengths: Tensor, table: Tensor, starts: Tensor, count: Tensor
    ) -> Tensor:
        result = torch.zeros_like(q)
        for i, (start, end) in enumerate(itertools.pairwise(starts[: count + 1])):
            kv = kv_pages[table[i]].flatten(0, 1)[: lengths[i]].transpose(0, 1)
            result[start:end] = attend(q[start:end].transpose(0, 1), kv[0::2], kv[1::2]).transpose(0, 1)
        return result

    sequences = integers(100, 512, 130, 0), page_table(4), integers(0, 100, 101, 120, 120), integers(3)
    inputs = queries(128, 8), cache(4 * PAGES, PAGE_SIZE, 4), *sequences
    return case(custom_kernel.ragged_paged_attention, reference, *inputs)


def gmm() -> operators.Case:
    def reference(rows: Tensor, matrices: Tensor, sizes: Tensor) -> Tensor:
        return torch.cat([x @ y for x, y in zip(rows.split(sizes.tolist()), matrices, strict=True)])

    return case(custom_kernel.gmm, reference, (1024, 256), (4, 256, 384), integers(100, 0, 700, 224))


def compare(name: str) -> Result:
    if torch_xla.runtime.device_type() == "TPU":
        need("jax")
    torch.manual_seed(0)
    result = operators.compare_cases({name: KERNELS[name]()})
    assert not metrics.counter_value("PlainKernelForm"), "the TPU's kernel was passed over"
    return result


KERNELS = {each.__name__: each for each in (flash, splash, paged, ragged, gmm)}
