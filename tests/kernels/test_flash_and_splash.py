"""Splash attention, and the TPU's way through flash attention, against their formula on the CPU."""

import pytest
import torch
from forms import FORMS, assert_near, collectives, for_tpu, in_form, tpu_kernels, tpu_program, with_gradients
from on_devices import grid, on_devices, sharded, spec_for, spec_of
from support import to_device

import torch_xla
import torch_xla.debug.metrics as met
import torch_xla.distributed.spmd as xs
from torch_xla._internal.kernels import flash
from torch_xla.experimental.custom_kernel import FlashAttention, _shard_map, flash_attention
from torch_xla.experimental.splash_attention import SplashAttentionConfig, splash_attention


def formula(
    q, k, v, causal=False, q_segment_ids=None, kv_segment_ids=None, sm_scale=1.0, ab=0, window=None, cap=None
):
    k, v = (x.float().repeat_interleave(q.shape[-3] // x.shape[-3], dim=-3) for x in (k, v))
    scores = (q.float() @ k.mT + ab) * sm_scale
    scores = scores if cap is None else cap * (scores / cap).tanh()
    behind = torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])
    hidden = (
        (causal & (behind < 0))
        | (behind.abs() > (torch.inf if window is None else window))
        | scores.isneginf()
    )
    if q_segment_ids is not None:
        hidden = hidden | (q_segment_ids[..., None, :, None] != kv_segment_ids[..., None, None, :])
    return (scores.masked_fill(hidden, -1e30).softmax(-1) * ~hidden) @ v


def operands(batch=(2,), heads=(2, 2), lengths=(128, 128), features=(32, 32), dtype=torch.float32):
    q = torch.randn(*batch, heads[0], lengths[0], features[0]) / features[0] ** 0.5
    k, v = (torch.randn(*batch, heads[1], lengths[1], size) for size in features)
    return [x.to(dtype) for x in (q, k, v)]


def segments(batch, length):
    return torch.randint(3, (*batch, length)).sort().values


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes, extras, options",
    [
        ({"lengths": (256, 384)}, "", {}),
        ({"lengths": (300, 300), "dtype": torch.bfloat16}, "", {"causal": True, "sm_scale": 0.5}),
        ({"lengths": (200, 77), "features": (136, 24), "batch": (3,)}, "", {"causal": True}),
        ({"lengths": (130, 260), "batch": (2, 1)}, "segments", {}),
        ({"lengths": (256, 256), "batch": ()}, "segments bias", {"causal": True, "sm_scale": 0.3}),
        ({"lengths": (20, 140)}, "bias", {"sm_scale": 4.0}),
    ],
)
def test_jaxs_flash_kernel_gives_the_formulas_values_and_gradients(sizes, extras, options, monkeypatch):
    monkeypatch.setattr(
        FlashAttention, "DEFAULT_BLOCK_SIZES", dict.fromkeys(flash.BLOCKS, 128) | {"block_q": 256}
    )
    q, k, _ = tensors = operands(**sizes)
    if "segments" in extras:
        ids = [segments(q.shape[:-3], x.shape[-2]) for x in (q, k)]
        ids[0][..., 5] = 7  # It sees no key.
        options = options | {"q_segment_ids": ids[0], "kv_segment_ids": ids[1]}
    if "bias" in extras:
        options = options | {"ab": torch.randn(*q.shape[:-1], k.shape[-2]) / 4}
        options["ab"][..., 9, :] = options["ab"][..., 10:, :128] = -torch.inf
    with in_form("interpreted"):
        actual = with_gradients(flash_attention, *to_device(tensors), **to_device(options))
    assert_near(actual, with_gradients(formula, *(x.float() for x in tensors), **options))


@pytest.mark.slow
def test_the_kernel_alone_takes_fewer_heads_of_keys():
    tensors = operands(heads=(4, 2))
    actual = with_gradients(flash.on_tpu, *to_device(tensors), causal=True, scale=0.5)
    assert_near(actual, with_gradients(formula, *tensors, causal=True, sm_scale=0.5))


def test_a_tpu_gets_one_flash_kernel_forward_and_two_backward():
    tensors = to_device(operands(lengths=(1000, 1000), features=(64, 64)))
    ids = segments((2,), 1000).to("xla")

    def step():
        with torch.autocast("xla", torch.bfloat16):
            return with_gradients(flash_attention, *tensors, True, ids, ids)

    found = tpu_kernels(tpu_program(step))
    assert [kernel[:5] for kernel in found] == [
        ["2x2x1024x64xbf16"] * 3 + ["2x1024x128xi32", "2x8x1024xi32"]
    ] * 3


def test_block_sizes_are_a_part_of_the_program_and_are_checked(monkeypatch):
    tensors = to_device(operands(lengths=(256, 256)))
    programs = []
    for size in 256, 128, 256:
        monkeypatch.setitem(FlashAttention.DEFAULT_BLOCK_SIZES, "block_q", size)
        programs.append(tpu_program(lambda: flash_attention(*tensors)))
    assert programs[0] == programs[2] != programs[1] and met.counter_value("JaxTrace") == 2
    monkeypatch.setitem(FlashAttention.DEFAULT_BLOCK_SIZES, "block_k", 100)
    with pytest.raises(ValueError, match="block_k must be a positive multiple of 8, but is 100"):
        flash_attention(*tensors)


@pytest.mark.parametrize(
    "dtype, options, reason",
    [(torch.float16, {}, "not torch.float16"), (torch.float32, {"ab": torch.ones(128)}, "bias")],
)
def test_a_tpu_takes_the_plain_form_where_the_kernel_does_not_fit(dtype, options, reason):
    tensors = operands(dtype=dtype)
    with for_tpu(), pytest.warns(UserWarning, match=reason):
        actual = flash_attention(*to_device(tensors), **to_device(options))
    assert_near(actual, formula(*tensors, **options))


def splash(q, k, v, ids=None, causal=True, cap=None, window=None, **config):
    config |= {"attentiontype_local_sliding": window is not None, "slide_window_size": window}
    return splash_attention(q, k, v, SplashAttentionConfig(**config).to_json(), ids, causal, cap)


SMALL_BLOCKS = {name: 128 for name in vars(SplashAttentionConfig()) if "_block_" in name}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "sizes, has_segments, options, config",
    [
        ({"heads": (4, 2), "lengths": (256, 256)}, False, {"causal": True}, SMALL_BLOCKS),
        ({"lengths": (150, 150), "features": (24, 40)}, False, {"causal": False, "cap": 0.5}, {}),
        ({"heads": (2, 1), "lengths": (300, 300)}, True, {"causal": True, "window": 40}, SMALL_BLOCKS),
        ({"dtype": torch.bfloat16}, True, {"causal": False, "window": 9}, {"sa_use_fused_bwd_kernel": False}),
        ({}, False, {"causal": True}, {"sa_k_layout": "SEQ_MINOR"}),
    ],
)
def test_splash_attention_gives_the_formulas_values_and_gradients(form, sizes, has_segments, options, config):
    tensors = operands(**sizes)
    ids = segments((2,), tensors[0].shape[2]) if has_segments else None
    with in_form(form):
        given = None if ids is None else (ids / 2).to("xla")
        actual = with_gradients(lambda *qkv: splash(*qkv, given, **options, **config), *to_device(tensors))
    expected = with_gradients(
        formula, *(x.float() for x in tensors), q_segment_ids=ids, kv_segment_ids=ids, **options
    )
    assert_near(actual, expected)


@pytest.mark.parametrize(
    "features, config, count",
    [
        (128, {}, 2),
        pytest.param(80, {"sa_use_fused_bwd_kernel": False, "window": 100}, 3, marks=pytest.mark.slow),
    ],
)
def test_a_tpu_gets_the_splash_kernel_and_runs_its_forward_pass_once(features, config, count):
    tensors = to_device(
        operands(heads=(4, 2), lengths=(500, 500), features=(features,) * 2, dtype=torch.bfloat16)
    )
    found = tpu_kernels(tpu_program(lambda: with_gradients(splash, *tensors, **config)))
    assert len(found) == count
    for kernel in found:
        assert [x for x in kernel if "bf16" in x][:3] == [
            f"2x{heads}x512x{features}xbf16" for heads in (4, 2, 2)
        ]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["plain", "interpreted"])
def test_both_compile_whole_with_their_gradients(form):
    config = SplashAttentionConfig().to_json()

    def both(q, k, v):
        return torch.ops.xla.flash_attention(q, k, v, True) + splash_attention(q, k, v, config)

    torch.compiler.reset()
    tensors = operands()
    with in_form(form):
        actual = with_gradients(torch.compile(both, backend="openxla", fullgraph=True), *to_device(tensors))
    assert_near(actual, with_gradients(lambda *qkv: 2 * formula(*qkv, causal=True), *tensors))
    assert not met.counter_value("DynamoUntracedOp")


def test_a_config_survives_its_json():
    config = SplashAttentionConfig(sa_block_q=512, qkv_partition_spec=(("a", "b"), "c", None, None))
    assert SplashAttentionConfig.from_json(config.to_json()) == config


@pytest.mark.parametrize(
    "sizes, options, message",
    [
        ({"heads": (3, 2)}, {}, "k's heads, 2, must divide that of q's, 3"),
        ({"batch": ()}, {}, r"q of the shape \[batch, heads, queries, features\]"),
        ({}, {"ids": torch.ones(2, 5)}, r"decoder_segment_ids of the shape \[batch=2, queries=128\]"),
        ({}, {"sa_block_kv": 0}, "sa_block_kv must be a positive multiple of 8"),
        ({}, {"sa_v_layout": "ROWS"}, "a layout is one of"),
        ({}, {"window": -1}, "slide_window_size must be a whole number"),
        ({}, {"cap": 0}, "attn_logits_soft_cap must be positive"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_recorded(sizes, options, message):
    tensors, options = to_device((operands(**sizes), options))
    position = torch_xla._XLAC.tape_position()
    with pytest.raises(ValueError, match=f"splash_attention: .*{message}"):
        splash(*tensors, **options)
    assert torch_xla._XLAC.tape_position() == position


SPEC = "x", "y", None, None


def sharded_attention(name, ids):
    if name == "flash":
        return lambda *qkv: flash_attention(*qkv, True, ids, ids, partition_spec=SPEC, mesh=grid())
    return lambda *qkv: splash(*qkv, ids, mesh=str(grid()), qkv_partition_spec=SPEC)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["flash", "splash"])
@on_devices()
def test_attention_stays_split_over_the_batch_and_the_heads(form, name):
    tensors, ids = operands(heads=(4, 4) if name == "flash" else (8, 4)), segments((2,), 128)
    on_device, attend = [sharded(x, *SPEC) for x in tensors], sharded_attention(name, ids.to("xla"))
    with in_form(form):
        assert collectives(lambda: with_gradients(attend, *on_device)) == set()
        actual = with_gradients(attend, *on_device)
        torch_xla.sync()
    assert {spec_of(each) for each in actual} == {spec_for(*SPEC)}
    assert_near(actual, with_gradients(formula, *tensors, True, ids, ids))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flash", "splash"])
@pytest.mark.parametrize("is_compiled", [False, True])
@on_devices()
def test_a_tpus_kernels_get_each_devices_own_shards(name, is_compiled):
    tensors = to_device(operands(heads=(4, 4), features=(128, 128)))
    config = SplashAttentionConfig(mesh=str(mesh := grid()), qkv_partition_spec=SPEC).to_json()

    def attend(q, k, v):
        if name == "flash":
            return flash_attention(q * 2, k, v, partition_spec=SPEC, mesh=mesh).tanh()
        return splash_attention(q * 2, k, v, config).tanh()

    attend = torch.compile(attend, backend="openxla", fullgraph=True) if is_compiled else attend
    program = tpu_program(lambda: with_gradients(attend, *tensors))
    found = tpu_kernels(program)
    assert len(found) == (3 if name == "flash" else 2) and "sdy.manual_computation" in program
    assert not [x for kernel in found for x in kernel if x.startswith(("2x4x", "4x128"))]


@pytest.mark.parametrize("form", FORMS)
@on_devices()
def test_attention_runs_on_the_shards_of_a_shard_map(form):
    tensors = operands(heads=(4, 4))
    xs.set_global_mesh(grid())
    mapped = _shard_map(flash_attention, grid(), [SPEC, SPEC, SPEC, None, ("x", None)], [SPEC])
    with in_form(form):
        actual = with_gradients(mapped, *to_device(tensors), True, None)
    assert_near(actual, with_gradients(formula, *tensors, True))


def long_attention(q, k, v, mask=None, **options):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options)


def test_a_tpu_gets_its_kernel_for_long_attention_only_when_asked(monkeypatch):
    tensors = to_device(operands(heads=(2, 1), lengths=(1100, 1100), dtype=torch.bfloat16))

    def kernels(**options):
        return len(tpu_kernels(tpu_program(lambda: with_gradients(long_attention, *tensors, **options))))

    assert kernels(is_causal=True) == 0
    monkeypatch.setenv("LAZULI_PALLAS_ATTENTION", "1")
    assert kernels(is_causal=True) == 3
    with pytest.warns(UserWarning, match="that has no dropout"):
        assert kernels(dropout_p=0.1) == 0


@pytest.mark.slow
def test_long_attention_on_jaxs_kernel_gives_pytorchs_values_and_gradients(monkeypatch):
    monkeypatch.setenv("LAZULI_PALLAS_ATTENTION", "1")
    tensors = [*operands(heads=(2, 1), lengths=(1030, 1100)), torch.rand(2, 1, 1, 1100) < 0.8]
    with in_form("interpreted"):
        actual = with_gradients(long_attention, *to_device(tensors))
    assert_near(actual, with_gradients(long_attention, *tensors))
