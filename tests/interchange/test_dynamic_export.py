"""One export with dynamic dimensions gives the model's outputs at every size, here and in JAX, or says why not."""

import dataclasses
import io
import itertools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax.extend.mlir import serialize_portable_artifact
from jaxlib.mlir.dialects import stablehlo
from support import run_python, to_cpu
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from torch_xla.experimental.mark_pattern_utils import StableHLOCompositeBuilder
from torch_xla.stablehlo import (
    StableHLOExportOptions,
    StableHLOGraphModule,
    exported_program_to_stablehlo,
)

BATCH, LENGTH, AUTO = Dim("batch"), Dim("length", max=2048), Dim.AUTO


def slow(*values, id=None):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def program_of(function, inputs, *dynamic):
    return torch.export.export(Calling(function), tuple(inputs), dynamic_shapes=[dynamic])


def export(function, inputs, *dynamic):
    return exported_program_to_stablehlo(program_of(function, inputs, *dynamic))


def run_in_jax(folder, inputs, like):
    """From the saved files alone. Each dynamic axis gets its own symbol, so any check of sizes is the module's."""
    meta = json.loads((folder / "functions/forward.meta").read_text())
    files = {"parameter": "data/{name}", "constant": "constants/{position}"}
    arguments = [
        inputs[place["position"]].numpy()
        if place["type_"] == "input_arg"
        else np.load(folder / files[place["type_"]].format(**place))
        for place in meta["input_locations"]
    ]
    scope, numbers = jax.export.SymbolicScope(), itertools.count()

    def symbolic(shape, dtype, dynamic_dims=()):
        dims = (f"n{next(numbers)}" if axis in dynamic_dims else str(size) for axis, size in enumerate(shape))
        return jax.ShapeDtypeStruct(jax.export.symbolic_shape(",".join(dims), scope=scope), dtype)

    text = (folder / "functions/forward.mlir").read_text()
    module = serialize_portable_artifact(text, stablehlo.get_current_version())
    with jax.enable_x64(True):
        stand_in = jax.jit(lambda *_: [each.numpy() for each in like], keep_unused=True)
        exported = jax.export.export(stand_in)(*(symbolic(**each) for each in meta["input_signature"]))
        results = dataclasses.replace(exported, mlir_module_serialized=module).call(*arguments)
        return [torch.from_numpy(np.array(each)) for each in results]


@pytest.fixture
def check(tmp_path):
    """Exports at the first sizes, saves and loads, and compares with the CPU at them all."""

    def check(function, make_inputs, dynamic, sizes):
        export(function, make_inputs(*sizes[0]), *dynamic).save(tmp_path)
        loaded = StableHLOGraphModule.load(tmp_path)
        for inputs in itertools.starmap(make_inputs, sizes):
            with torch.no_grad():
                expected = tree_leaves(function(*inputs))
            torch.testing.assert_close(tree_leaves(to_cpu(loaded(*inputs))), expected, equal_nan=True)
            torch.testing.assert_close(run_in_jax(tmp_path, inputs, expected), expected, equal_nan=True)
        return loaded

    torch.manual_seed(0)
    return check


def sequences(batch, length):
    return [torch.randn(batch, length, 4)]


def images(batch, height, width):
    return [torch.randn(batch, 3, height, width)]


def masked_tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, length // 2 + 1 :] = 0
    return [torch.randint(50, (batch, length)), mask]


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model.eval()

    def forward(self, x, mask=None):
        return self.model(x)[0] if mask is None else self.model(x, attention_mask=mask)[0]


def language_model(kind, **more):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=50, max_position_embeddings=2048, use_cache=False, **sizes, **more
    )
    return FirstOutput(transformers.AutoModel.from_config(config))


def test_an_mlp_takes_any_batch_and_says_so(check, tmp_path):
    model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2))
    loaded = check(model, lambda rows: [torch.randn(rows, 4)], [{0: BATCH}], [[3], [1], [64]])
    assert loaded(torch.ones(0, 4)).cpu().shape == (0, 2)
    text = loaded.get_stablehlo_text()
    assert "tensor<?x4xf32>) -> (tensor<?x2xf32>)" in text and "custom_call" not in text
    assert loaded.get_stablehlo_bytecode().startswith(b"ML\xefR")
    meta = loaded._bundle.stablehlo_funcs[0].meta
    assert [each.dynamic_dims for each in meta.input_signature] == [[], [], [], [], [0]]
    assert (meta.input_signature[-1].shape, meta.output_signature[0].dynamic_dims) == ([3, 4], [0])
    assert json.loads((tmp_path / "manifest.json").read_text())["format_version"] == 2


@pytest.mark.parametrize("kind", ["gpt2", slow("bert"), slow("llama")])
def test_a_language_model_takes_any_batch_and_length(check, kind):
    model = language_model(kind, **{"num_key_value_heads": 2} if kind == "llama" else {})
    check(model, masked_tokens, [{0: BATCH, 1: LENGTH}] * 2, [(3, 7), (1, 1)])


@pytest.mark.slow
def test_attention_is_right_on_both_sides_of_the_lengths_where_the_device_changes_its_form(check):
    def attend(x):
        return F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None], is_causal=True)

    check(attend, sequences, [{0: BATCH, 1: LENGTH}], [(2, 5), (2, 300), (1, 1100), (1, 2048)])


@pytest.mark.slow
def test_a_resnet_takes_any_batch_height_and_width(check):
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]))
    loaded = check(FirstOutput(model), images, [dict.fromkeys((0, 2, 3), AUTO)], [(2, 32, 40), (1, 33, 17)])
    assert "dynamic_reduce_window" not in loaded.get_stablehlo_text()


def sizes_as_numbers(x):
    batch, length, _ = x.shape
    return x.mean(1), x / batch, x * length**-0.5, torch.arange(length) + x.numel()


def writes_through_views(x):
    y = x.clone()
    y[:, 0] = 1
    y[..., ::2].mul_(2)
    y.transpose(0, 1)[-1] += 3
    return y


def branches(x):
    by_values = torch.cond(x.sum() > 0, lambda x: x.mean(1), lambda x: x.sum(1), (x,))
    return by_values, torch.cond(x.shape[1] == 16, lambda x: x + 1, lambda x: x * 2, (x,))


def loop(x):
    return torch.while_loop(
        lambda i, y: i < 3, lambda i, y: (i + 1, y - y.mean(0) / 2), (torch.tensor(0), x)
    )[1]


ON_SEQUENCES = {
    "slices": lambda x: (x[:, -1], x[:, x.shape[1] // 2], x[0, :, 1::2], *x.chunk(2, -1)),
    "joins": lambda x: (torch.cat([x, x[:, :1], x], 1), x.repeat(2, 3, 1), x.permute(2, 0, 1).reshape(4, -1)),
    "padding": lambda x: (F.pad(x, (0, 0, 1, -x.shape[1] % 4)), F.pad(x.mT, (1, 1), mode="replicate")),
    "scans": lambda x: (x.cumsum(1), x.flip(1), x.roll(3, 1)),
    "orders": lambda x: (*x.sort(1), x.argmax(), x.median(1)[0], x.softmax(0)),
    "indices": lambda x: (x.gather(1, x.argmax(1, True)), x[torch.arange(x.shape[0]), x[..., 0].argmax(1)]),
    "matrices": lambda x: (
        torch.eye(x.shape[1]),
        (x @ x.mT).tril(),
        torch.linalg.inv(x.mT @ x + 9 * torch.eye(4)),
    ),
    "writes": writes_through_views,
    "branches": branches,
    "loop": loop,
}


@pytest.mark.parametrize(
    "function", [sizes_as_numbers, *(slow(each, id=name) for name, each in ON_SEQUENCES.items())]
)
def test_operators_on_sequences(check, function):
    check(function, sequences, [{0: AUTO, 1: AUTO}], [(3, 7), (1, 1), (2, 16)])


ON_IMAGES = {
    "transposed": nn.ConvTranspose2d(3, 2, 3, 2, 1, 1),
    "ceil_mode": nn.MaxPool2d(3, 2, ceil_mode=True),
    "clamped_padding": nn.MaxPool2d(3, 3, 1),
    "average": nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    "adaptive_average": nn.AdaptiveAvgPool2d((3, 1)),
    "adaptive_maximum": nn.AdaptiveMaxPool2d(2, return_indices=True),
    "group_norm": nn.GroupNorm(1, 3),
    "bilinear": nn.Upsample(scale_factor=2, mode="bilinear"),
    "resized_to_fit": lambda x: F.interpolate(F.max_pool2d(x, 2), size=x.shape[2:]) + x,
    "top_half": lambda x: x.topk(x.shape[-1] // 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("function", ON_IMAGES.values(), ids=ON_IMAGES)
def test_operators_on_images(check, function):
    check(function, images, [dict.fromkeys((0, 2, 3), AUTO)], [(2, 12, 15), (1, 9, 8), (3, 16, 16)])


def test_pairs_of_operators_are_not_simplified_as_real_numbers():
    def overflowing(x):
        return x.exp().log(), (x / 0) * (x < 0).float()

    x = torch.tensor([100.0, 1.0, 200.0])
    torch.testing.assert_close(
        to_cpu(export(overflowing, [x[:2]], {0: BATCH})(x)), overflowing(x), equal_nan=True
    )


def test_each_random_operator_has_numbers_of_its_own(tmp_path):
    exported = export(lambda x: (torch.rand_like(x), torch.rand_like(x)), [torch.ones(3)], {0: BATCH})
    first, second = to_cpu(exported(torch.ones(1000)))
    assert len({*first.tolist(), *second.tolist()}) > 1990
    exported.save(tmp_path)
    torch.testing.assert_close(run_in_jax(tmp_path, [torch.ones(1000)], [first, second]), [first, second])


def test_a_size_can_be_an_output():
    exported = export(lambda x: (x.shape[0] * 2, None, x + 1), [torch.ones(3)], {0: BATCH})
    assert exported(torch.ones(5))[:2] == (10, None)


def test_a_range_of_two_sizes_serves_both(check):
    dynamic = [{0: Dim("rows", min=1, max=2)}]
    check(lambda x: x.mean(0) / x.shape[0], lambda rows: [torch.randn(rows, 3)], dynamic, [[2], [1]])


def test_sizes_must_keep_to_their_ranges_and_to_one_another(check, tmp_path):
    def add_pairs(pairs, longer, same):
        return pairs.view(-1, 2).sum(1) + longer[1:] * same[:-1]

    n = Dim("n", min=3, max=40)
    dynamic = [{0: 2 * n}, {0: n + 1}, {0: n + 1}]
    loaded = check(add_pairs, lambda n: [*map(torch.randn, (2 * n, n + 1, n + 1))], dynamic, [[4], [3], [40]])
    for sizes, message in {
        (82, 42, 42): r"dimension 0 of input 0 has the size 82, .* 2 \* n, with n from 3 to 40",
        (4, 3, 3): "out of range",
        (9, 5, 5): r"input 0 was exported as 2 \* n, and so must be 8",
        (8, 5, 6): r"input 2 was exported as n \+ 1, and so must be 5 where n = 4, but has the size 6",
    }.items():
        with pytest.raises(ValueError, match=message):
            loaded(*map(torch.ones, sizes))
    with pytest.raises(ValueError, match=r"exported as float32 \[2 \* n\], but is float32 \[8, 1\]"):
        loaded(torch.ones(8, 1), torch.ones(5), torch.ones(5))
    with pytest.raises(ValueError, match="refining shapes") as in_jax:
        run_in_jax(tmp_path, [*map(torch.ones, (82, 42, 42))], [torch.ones(41)])
    assert "n must be from 3 to 40" in str(in_jax.value.__cause__)


def test_a_chosen_minimum_of_two_refuses_one():
    with pytest.raises(ValueError, match="rows at least 2"):
        export(torch.neg, [torch.ones(3)], {0: Dim("rows", min=2)})(torch.ones(1))


def test_a_size_may_be_the_sum_of_two_others(check):
    def inputs(past, new):
        return [torch.randn(past), torch.randn(new), torch.randn(past + new)]

    loaded = check(lambda x, y, z: torch.cat([x, y]) * z, inputs, [{0: AUTO}] * 3, [(3, 4), (9, 1)])
    with pytest.raises(ValueError, match="must be 4"):
        loaded(*map(torch.ones, (2, 2, 5)))


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_sizes_that_would_take_another_branch_are_refused(is_reloaded):
    program = program_of(
        lambda x: x + 1 if x.shape[0] % 2 and x.shape[0] != 777 else x, [torch.ones(3)], {0: AUTO}
    )
    if is_reloaded:
        torch.export.save(program, file := io.BytesIO())
        program = torch.export.load(io.BytesIO(file.getvalue()))
    exported = exported_program_to_stablehlo(program)
    assert exported(torch.ones(5)).tolist() == [2] * 5
    for size in 4, 777:
        with pytest.raises(ValueError, match=rf"the exported program needs sizes with .*\] = {size}"):
            exported(torch.ones(size))


@pytest.mark.parametrize(("function", "name"), [(torch.squeeze, "squeeze"), (lambda x: x[:2], "slice")])
def test_a_size_of_one_is_refused_where_it_would_change_a_shape(function, name):
    exported = export(function, [torch.ones(3)], {0: AUTO})
    torch.testing.assert_close(exported(torch.arange(5.0)).cpu(), function(torch.arange(5.0)))
    with pytest.raises(ValueError, match=rf"aten\.{name}\S* needs sizes"):
        exported(torch.ones(1))


def marked(x):
    builder = StableHLOCompositeBuilder("my.negation")
    return builder.mark_outputs(-builder.mark_inputs(x))


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: torch.fft.rfft(x).real, "fft_rfft"),
        (lambda x: torch.searchsorted(x, x), "searchsorted"),
        (lambda x: x[: torch.sym_int(x.shape[0] * 0.9)], "slice"),
        (marked, "mark_composite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_operator_with_no_form_for_all_sizes_is_named_and_fixes_them(function, name):
    x = torch.arange(8.0)
    with pytest.warns(UserWarning, match=rf"dynamic dimensions: \w+\.{name}.*override_tracing_arguments"):
        exported = export(function, [x], {0: AUTO})
    torch.testing.assert_close(exported(x).cpu(), function(x))
    with pytest.raises(ValueError, match=r"exported as float32 \[8\]"):
        exported(x[1:])


def test_a_size_that_depends_on_the_data_is_refused():
    with pytest.raises(RuntimeError, match="nonzero"):
        export(torch.nonzero, [torch.ones(8)], {0: AUTO})


def test_a_custom_call_is_given_its_results_shapes():
    with torch.library._scoped_library("any_size", "DEF") as library:
        library.define("doubled(Tensor x) -> Tensor")
        library.impl("doubled", lambda x: x.new_empty(2 * x.shape[0]), "Meta")
        program = program_of(torch.ops.any_size.doubled, [torch.ones(3)], {0: BATCH})
        exported = exported_program_to_stablehlo(
            program, StableHLOExportOptions(custom_ops_allowed_in_graph={"any_size"})
        )
    [line] = (line for line in exported.get_stablehlo_text().splitlines() if "custom_call" in line)
    assert "indices_of_shape_operands = dense<[1]>" in line
    assert line.endswith("(tensor<?xf32>, tensor<1xi64>) -> (tensor<?xf32>)")


def test_an_export_of_format_2_still_opens_and_needs_no_jax():
    """It is `x.mean(0) * x.shape[0] * weight`, with the weight [2, 3] and at most 8 rows."""
    run_python(f"""
        import sys, torch
        sys.modules["jax"] = sys.modules["jaxlib"] = None
        from torch_xla.stablehlo import StableHLOGraphModule
        loaded = StableHLOGraphModule.load({str(Path(__file__).with_name("format_2"))!r})
        assert loaded(torch.ones(5, 2)).tolist() == [10, 15]
    """)
