"""Users' Pallas kernels: interpreted here, lowered for a TPU, and compiled for an H100."""

import contextlib
import functools
import json
import pickle

import absent_gpu
import jax
import pytest
import torch
from forms import assert_near, collectives, for_tpu, tpu_kernels, tpu_program
from jax import numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from on_devices import grid, on_devices, sharded
from support import compiles, run_python, to_device

import torch_xla
import torch_xla.core.xla_builder as xb
import torch_xla.debug.metrics as met
import torch_xla.distributed.spmd as xs
from torch_xla import _XLAC
from torch_xla._internal.jax_workarounds import requires_jax
from torch_xla.experimental import custom_kernel as kernels
from torch_xla.experimental.assume_pure import assume_pure

JAX = jax.__version_info__


def scale_and_add(x, y, factor=2.0):
    def body(x, y, result):
        result[...] = x[...] * factor + y[...]

    block = pl.BlockSpec((8, 128), lambda i: (i, 0))
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(body, shape, grid=(len(x) // 8,), in_specs=[block, block], out_specs=block)(x, y)


def like_first(x, *rest):
    return [(x.shape, x.dtype)]


def write_rows(rows, slots, cache):
    """As vLLM updates its cache: with scalars that are fetched first, copies by DMA, and a result in place."""

    def body(slots, rows, _, cache, semaphore):
        i = pl.program_id(0)
        pltpu.async_copy(rows.at[pl.ds(i, 1)], cache.at[pl.ds(slots[i], 1)], semaphore).wait()

    anywhere = pl.BlockSpec(memory_space=pl.ANY)
    spec = pltpu.PrefetchScalarGridSpec(1, (len(rows),), [anywhere] * 2, anywhere, [pltpu.SemaphoreType.DMA])
    shape = jax.ShapeDtypeStruct(cache.shape, cache.dtype)
    return pl.pallas_call(body, shape, grid_spec=spec, input_output_aliases={2: 0})(slots, rows, cache)


def cache_operands():
    rows, slots, cache = (
        torch.randn(2, 8, 128),
        torch.tensor([3, 0], dtype=torch.int32),
        torch.randn(5, 8, 128),
    )
    return to_device((rows, slots, cache)), cache.index_copy(0, slots.long(), rows)


def pair(rows=16):
    return torch.randn(rows, 128), torch.randn(rows, 128)


@pytest.mark.compiled
def test_a_kernel_is_traced_once_for_each_shape_and_is_a_part_of_the_programs_key():
    kernel = kernels.make_kernel_from_pallas(functools.partial(scale_and_add), like_first)
    counts = []
    for rows, factor in (16, 3.0), (16, 3.0), (16, 4.0), (24, 4.0), (16, 3.0):
        x, y = pair(rows)
        assert_near(kernel(*to_device((x, y)), factor=factor, static_argnames=["factor"]), x * factor + y)
        counts.append((met.counter_value("JaxTrace"), compiles()))
    assert counts == [(1, 1), (1, 1), (2, 2), (3, 3), (3, 3)]


def test_a_bare_pallas_call_may_have_several_results():
    def body(x, low, high):
        low[...], high[...] = jnp.minimum(x[...], 0), x[...] > 0

    call = pl.pallas_call(body, [jax.ShapeDtypeStruct((4, 3), dtype) for dtype in (jnp.float32, jnp.bool_)])
    kernel = kernels.make_kernel_from_pallas(call, lambda x: [(x.shape, x.dtype), ([4, 3], torch.bool)])
    low, high = kernel((x := torch.randn(4, 3)).to("xla"))
    assert low.cpu().equal(x.clamp(max=0)) and high.cpu().equal(x > 0)


def test_a_kernel_on_a_mesh_of_cores_is_interpreted_where_jax_can():
    def body(x, result, scratch):
        pltpu.sync_copy(x, scratch)
        scratch[...] *= 2
        pltpu.sync_copy(scratch, result)

    def double(x):
        make_mesh = pltpu.TensorCoreMesh if JAX >= (0, 12) else pltpu.create_tensorcore_mesh
        mesh = make_mesh(axis_name="core", num_cores=1)
        scratch = {"scratch_types" if JAX >= (0, 10) else "scratch_shapes": [pltpu.VMEM(x.shape, x.dtype)]}
        return pl.kernel(body, jax.ShapeDtypeStruct(x.shape, x.dtype), mesh=mesh, **scratch)(x)

    x = torch.randn(8, 128)
    on_device = x.to("xla")
    assert len(tpu_kernels(tpu_program(lambda: xb.call_jax(double, (on_device,))))) == 1
    with (
        contextlib.nullcontext()
        if JAX >= (0, 10)
        else pytest.raises(NotImplementedError, match="pip install")
    ):
        assert_near(xb.call_jax(double, (on_device,)), x * 2)


def test_a_tpu_gets_the_custom_call_and_other_devices_then_interpret_it_again():
    operands, expected = cache_operands()
    kernel = assume_pure(kernels.make_kernel_from_pallas(write_rows, lambda *x: like_first(x[2])))
    program = tpu_program(lambda: kernel(*operands))
    assert (
        tpu_kernels(program) == [["2xi32", "2x8x128xf32", "5x8x128xf32"]] and "operand_index = 2" in program
    )
    assert_near(kernel(*operands), expected)


def test_a_payload_is_the_tpus_and_is_called_with_the_kernels_own_operands():
    (rows, slots, cache), expected = cache_operands()
    payload, tensors = kernels.trace_pallas(write_rows, rows, slots, cache)
    assert json.loads(payload)["custom_call_config"]["body"] and len(tensors) == 3
    assert kernels.trace_pallas(write_rows, rows.cpu(), slots, cache, use_cache=True)[0] is payload
    assert met.counter_value("trace_pallas_cache_hit") == 1

    def call(payload):
        return _XLAC._xla_tpu_custom_call([slots, rows, cache], payload, [cache.shape], [cache.dtype])

    assert_near(call(payload), [expected])
    assert "operand_index = 2" in tpu_program(lambda: call(payload))
    text = pickle.loads(pickle.dumps(payload))
    assert tpu_kernels(program := tpu_program(lambda: call(text))) == [
        ["2xi32", "2x8x128xf32", "5x8x128xf32"]
    ]
    assert _XLAC.hlo_proto(program)
    with pytest.raises(NotImplementedError, match="only a TPU compiles a payload"):
        call(text)
    with pytest.raises(ValueError, match=r"operands are \(int32\[2\], .* but got \(float32\[2, 8, 128\], "):
        _XLAC._xla_tpu_custom_call(tensors, payload, [cache.shape], [cache.dtype])


def test_a_payload_depends_on_the_static_arguments_and_not_on_who_asks():
    x, y = pair()
    first, _ = kernels.trace_pallas(scale_and_add, x, y, 5.0, static_argnums=range(2, 3))
    jax.clear_caches()
    again, _ = kernels.trace_pallas(lambda *args: scale_and_add(*args), x, y, 5.0, static_argnums=2)
    other, _ = kernels.trace_pallas(scale_and_add, x, y, factor=6.0, static_argnames=["factor"])
    assert first == again != other


@pytest.mark.slow
def test_jaxs_flash_kernel_can_be_called_as_torchprime_does():
    from jax.experimental.pallas.ops.tpu.flash_attention import _flash_attention_impl

    q, ids = torch.randn(1, 2, 128, 16) / 2, torch.arange(128).int()[None] // 50
    on_device = q.to("xla")
    shapes, *expanded = kernels.FlashAttention.prepare_segment_ids(*to_device((ids, ids)))
    options = False, False, 1.0, 1, 128, 128, 128, False
    payload, _ = kernels.trace_pallas(
        _flash_attention_impl, *[on_device] * 3, None, shapes, *options, static_argnums=range(5, 13)
    )
    actual = _XLAC._xla_tpu_custom_call([*[on_device] * 3, *expanded], payload, [q.shape], [q.dtype])
    assert_near(actual, [torch.nn.functional.scaled_dot_product_attention(q, q, q, ids == ids.T, scale=1)])


@pytest.mark.slow
def test_jaxs_ragged_kernel_has_torch_xlas_path():
    from test_paged_attention import MIXED, ragged

    from torch_xla.experimental.pallas_kernels.ragged_paged_attention_v2 import ragged_paged_attention

    operands, expected = ragged(MIXED, padding=(0, 0))
    operands[3].clamp_(min=0)
    blocks = {"num_kv_pages_per_block": 2, "num_queries_per_block": 16}
    assert_near(xb.call_jax(ragged_paged_attention, to_device(operands), blocks), expected())


@pytest.mark.slow
def test_an_operator_of_ones_own_compiles_whole():
    kernels.XLA_LIB.define("write_rows(Tensor rows, Tensor slots, Tensor cache) -> Tensor")
    kernels.XLA_LIB.impl("write_rows", requires_jax(lambda *args: xb.call_jax(write_rows, args)), "XLA")
    kernels.XLA_LIB.impl("write_rows", lambda rows, slots, cache: cache.clone(), "CompositeExplicitAutograd")

    @torch.compile(backend="openxla", fullgraph=True)
    def update(rows, slots, cache):
        cache.copy_(torch.ops.xla.write_rows(rows, slots, cache))

    operands, expected = cache_operands()
    update(*operands)
    assert_near(operands[2], expected)


@on_devices()
def test_a_kernel_in_a_shard_map_gets_each_devices_shards():
    x, y = pair(64)
    spec = (("x", "y"), None)
    kernel = xs.shard_map(
        kernels.make_kernel_from_pallas(scale_and_add, like_first), grid(), [spec] * 2, spec
    )
    operands = sharded(x, *spec), sharded(y, *spec)
    assert collectives(lambda: kernel(*operands)) == set()
    assert_near(kernel(*operands), x * 2 + y)
    assert tpu_kernels(tpu_program(lambda: kernel(*operands))) == [["8x128xf32"] * 2]


def h100_plan(step):
    with absent_gpu.cuda_compiler_installed():
        return torch_xla.plan(step)


def for_gpu(x, y):
    """JAX 0.12 has left Triton for Mosaic GPU."""
    if JAX < (0, 12):
        return scale_and_add(x, y)
    from jax.experimental.pallas import mosaic_gpu

    def body(x, y, result):
        result[...] = x[...] * 2 + y[...]

    return mosaic_gpu.kernel(body, out_type=jax.ShapeDtypeStruct(x.shape, x.dtype))(x, y)


def test_a_gpu_kernel_compiles_in_a_plan_for_an_h100():
    operands = to_device(pair(64))
    kernel = kernels.make_kernel_from_pallas(for_gpu, like_first)
    plan = h100_plan(lambda: kernel(*operands))
    # Interpreted, it would be a loop of several.
    assert (plan.kernels, plan.temporary_bytes, plan.bytes_moved) == (1, 0, 3 * 64 * 128 * 4)


@pytest.mark.slow
def test_a_gpu_interprets_a_tpus_kernel_and_says_so():
    operands, _ = cache_operands()
    with pytest.warns(UserWarning, match="body is not one that this JAX compiles for cuda"):
        assert h100_plan(lambda: xb.call_jax(write_rows, operands)).kernels > 1


def test_mistakes_are_named_before_anything_is_recorded():
    x, y = to_device(pair())
    position = _XLAC.tape_position()
    with pytest.raises(ValueError, match=r"returns \(float32\[16, 128\]\), but .* gives \(int32\[16\]\)"):
        kernels.make_kernel_from_pallas(scale_and_add, lambda x, y: [((16,), torch.int32)])(x, y)
    with pytest.raises(TypeError, match=r"must return a list of \(shape, dtype\)"):
        kernels.make_kernel_from_pallas(scale_and_add, lambda x, y: (x.shape, x.dtype))(x, y)
    with pytest.raises(ValueError, match="make_kernel_from_pallas: every tensor must be on the xla device"):
        kernels.make_kernel_from_pallas(scale_and_add, like_first)(x, torch.ones(16, 128))
    with pytest.raises(ValueError, match="must call one Pallas kernel"):
        kernels.trace_pallas(jnp.add, x, y)
    with pytest.raises(RuntimeError, match="one or more operands"):
        _XLAC._xla_tpu_custom_call([], "", [x.shape], [x.dtype])
    with pytest.raises(NotImplementedError, match="calls back into Python"):
        xb.call_jax(lambda x: (jax.debug.print("{}", x), x)[1], (x,))

    def in_threes(x):
        block = pl.BlockSpec((3, 128), lambda i: (i, 0))
        return pl.pallas_call(lambda x, result: None, x, grid=(6,), in_specs=[block], out_specs=block)(x)

    with for_tpu(), pytest.raises(ValueError, match="divisible by 8 and 128"):
        xb.call_jax(in_threes, (x,))
    assert _XLAC.tape_position() == position


@pytest.mark.slow
def test_without_jax_the_plain_forms_run_and_the_rest_says_what_to_install():
    run_python("""
        import os, sys, pytest, torch, torch_xla
        sys.modules["jax"] = None
        from torch_xla._internal.device import platforms
        from torch_xla.experimental import custom_kernel as kernels, splash_attention

        x, sizes = torch.ones(1, 1, 4, 4).to("xla"), torch.tensor([4]).to("xla")
        config = splash_attention.SplashAttentionConfig().to_json()
        assert splash_attention.splash_attention(x, x, x, config).tolist() == x.tolist()
        assert kernels.gmm(x[0, 0], x[0], sizes).sum().item() == 64
        for call in kernels.make_kernel_from_pallas(abs, lambda x: []), lambda x: kernels.trace_pallas(abs, x):
            with pytest.raises(ImportError, match="needs JAX: pip install jax"):
                call(x)
        with platforms.imagined(platforms.Platform("tpu")):
            assert kernels.flash_attention(x, x, x).tolist() == x.tolist()
            with pytest.raises(ImportError, match="gmm needs JAX on a TPU: pip install jax, or set LAZULI_KERNELS=0"):
                kernels.gmm(x[0, 0], x[0], sizes)
            os.environ["LAZULI_KERNELS"] = "0"
            assert kernels.gmm(x[0, 0], x[0], sizes).sum().item() == 64
    """)


@pytest.mark.slow
def test_an_emulated_tpu_takes_the_plain_forms_and_the_interpreter():
    code = """
        import jax, torch, torch_xla
        from jax.experimental import pallas as pl
        from torch_xla.experimental import custom_kernel as kernels

        def body(x, result):
            result[...] = x[...] * 2

        kernels.jax_import_guard()
        double = kernels.make_kernel_from_pallas(lambda x: pl.pallas_call(body, x)(x), lambda x: [(x.shape, x.dtype)])
        x = torch.ones(1, 1, 128, 128).to("xla")
        assert double(kernels.flash_attention(x, x, x)).cpu().allclose(torch.tensor(2.0))
    """
    run_python(code, PJRT_DEVICE="TPU", LAZULI_EMULATE_TPU="1")
