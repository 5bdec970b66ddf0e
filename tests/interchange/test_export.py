"""An exported model gives the model's outputs, here and in JAX's client, and survives being saved."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import run_python, to_cpu
from torch import nn

import torch_xla.core.xla_model as xm
from torch_xla import stablehlo
from torch_xla.experimental import xla_marker
from torch_xla.experimental.mark_pattern_utils import StableHLOCompositeBuilder
from torch_xla.experimental.stablehlo_custom_call import stablehlo_custom_call
from torch_xla.stablehlo import (
    StableHLOExportOptions,
    StableHLOGraphModule,
    exported_program_to_stablehlo,
    save_torch_model_as_stablehlo,
)

IN_JAX = """
    import json, pathlib, sys
    import jax, jax.extend, numpy as np
    jax.config.update("jax_enable_x64", True)
    folder = pathlib.Path({folder!r})
    arguments = []
    for place in json.loads((folder / "functions/forward.meta").read_text())["input_locations"]:
        file = {{"parameter": f"data/{{place['name']}}", "constant": f"constants/{{place['position']}}"}}
        arguments.append(jax.device_put(np.load(folder / file.get(place["type_"], "input.npy"))))
    client = jax.extend.backend.get_backend()
    program = client.compile_and_load((folder / "functions/forward.mlir").read_text(), client.devices()[:1])
    np.save(folder / "output.npy", program.execute(arguments)[0])
    assert "torch" not in sys.modules
"""


def export(model, *args, **kwargs):
    return exported_program_to_stablehlo(torch.export.export(model, args, kwargs))


def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    return ResNetForImageClassification(config), torch.randn(2, 3, 32, 32)


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, n_positions=16, use_cache=False)
    return GPT2LMHeadModel(config), torch.randint(50, (2, 7))


@pytest.mark.parametrize("build", [resnet, gpt2])
def test_a_saved_model_runs_in_jax_and_here(build, tmp_path):
    model, x = build()
    expected = model.eval()(x).logits.detach()
    save_torch_model_as_stablehlo(model, (x,), tmp_path)
    np.save(tmp_path / "input.npy", x.numpy())
    run_python(IN_JAX.format(folder=str(tmp_path)), JAX_PLATFORMS="cpu")
    torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / "output.npy")), expected)
    loaded = StableHLOGraphModule.load(tmp_path)
    torch.testing.assert_close(loaded(x)["logits"].cpu(), expected)
    assert "custom_call" not in loaded.get_stablehlo_text() and loaded.get_stablehlo_bytecode().startswith(
        b"ML\xefR"
    )


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({"a/b é": nn.Linear(3, 2, dtype=torch.bfloat16)})
        self.register_buffer("shift", torch.arange(2), persistent=False)
        self.table = torch.tensor([0.5, 2.0])

    def forward(self, x, pair, *, scale):
        y = self.layers["a/b é"](x.bfloat16()).float() * self.table + self.shift + torch.tensor([1.0, 2.0])
        return {"y": y * scale, "rest": [pair[0] + pair[1], None, x]}


def mixed_inputs():
    return (torch.randn(4, 3), (torch.randn(2), torch.randn(()))), {"scale": 3}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    torch.manual_seed(0)
    model, (args, kwargs) = Mixed(), mixed_inputs()
    export(model, *args, **kwargs).save(folder)
    return folder, model


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "my model")


def test_nesting_constants_and_narrow_floats_survive_saving(saved):
    args, kwargs = mixed_inputs()
    torch.testing.assert_close(
        to_cpu(StableHLOGraphModule.load(saved[0])(*args, **kwargs)), saved[1](*args, **kwargs)
    )


def test_an_export_of_format_1_still_opens():
    loaded = StableHLOGraphModule.load(Path(__file__).with_name("format_1"))
    assert loaded(torch.tensor([1.0, 2.0])).tolist() == [14, 26]


def test_fixed_shapes_are_saved_with_only_the_fields_of_format_1(saved):
    def fields(folder):
        meta = json.loads((folder / "functions/forward.meta").read_text())
        return meta.keys(), meta["input_signature"][0].keys()

    assert json.loads((saved[0] / "manifest.json").read_text())["format_version"] == 1
    assert fields(saved[0]) == fields(Path(__file__).with_name("format_1"))


def test_wrong_inputs_are_named(saved):
    loaded, ((x, pair), kwargs) = StableHLOGraphModule.load(saved[0]), mixed_inputs()
    with pytest.raises(
        ValueError, match=r"input 0 was exported as float32 \[4, 3\], but is float32 \[3, 3\]"
    ):
        loaded(x[1:], pair, **kwargs)
    with pytest.raises(ValueError, match="exported as 3"):
        loaded(x, pair, scale=4)
    with pytest.raises(TypeError, match="takes 2 values"):
        loaded(x, **kwargs)


@pytest.mark.parametrize(
    "name", ["functions/forward.mlir", "functions/forward.meta", "constants/0", "data/shift", "manifest.json"]
)
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-4])])
def test_a_damaged_file_is_refused_by_name(folder, name, damage):
    damage(folder / name)
    with pytest.raises((ValueError, FileNotFoundError), match=name):
        StableHLOGraphModule.load(folder)


def test_a_later_format_is_refused(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"format_version": 3}))
    with pytest.raises(ValueError, match="format version 3"):
        StableHLOGraphModule.load(folder)


def test_windows_line_endings_are_no_damage(folder):
    for name in ("manifest.json", "functions/forward.mlir", "functions/forward.meta"):
        (folder / name).write_bytes(
            b"\xef\xbb\xbf" + (folder / name).read_bytes().replace(b"\n", b"\r\n") + b"\r\n"
        )
    args, kwargs = mixed_inputs()
    assert StableHLOGraphModule.load(folder)(*args, **kwargs)["y"].cpu().shape == (4, 2)


def test_saving_replaces_an_export_and_nothing_else(folder, tmp_path):
    (folder / "notes.txt").write_text("mine")
    exported = export(nn.Linear(2, 2), torch.ones(2))
    exported.save(folder)
    assert sorted(path.name for path in (folder / "data").iterdir()) == ["bias", "weight"]
    assert (folder / "notes.txt").read_text() == "mine"
    (tmp_path / "data").mkdir()
    with pytest.raises(FileExistsError, match="no part of an export"):
        exported.save(tmp_path)


def test_other_arguments_choose_the_dynamic_sizes():
    model = nn.Sequential(nn.Linear(2, 4), nn.Unflatten(1, (2, 2)), nn.Flatten(0, 1))
    program = torch.export.export(model, (torch.ones(3, 2),), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    x = torch.randn(5, 2)
    exported = exported_program_to_stablehlo(program, StableHLOExportOptions(override_tracing_arguments=(x,)))
    torch.testing.assert_close(exported(x).cpu(), model(x))
    assert "?" not in exported.get_stablehlo_text()


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_a_special_function_has_bytecode():
    exported = export(Calling(torch.erf), torch.ones(3))
    assert "chlo.erf" in exported.get_stablehlo_text()
    assert exported.get_stablehlo_bytecode().startswith(b"ML\xefR")


def test_an_operator_without_a_lowering_is_named():
    with pytest.raises(RuntimeError, match=r"cannot be exported.*nonzero"):
        export(Calling(torch.nonzero), torch.ones(3))


def normalized(x):
    builder = StableHLOCompositeBuilder(
        "my.norm", {"eps": 1e-6, "axes": [1], "note": 'a "@main" \\ b', "fused": True}
    )
    x = builder.mark_inputs(x + 1)
    return builder.mark_outputs(x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt()) * 2


def test_a_composite_survives_export():
    x = torch.randn(3, 4)
    exported = export(Calling(lambda x: normalized(normalized(x))), x)
    assert exported.get_stablehlo_text().count('stablehlo.composite "') == 2
    assert exported.get_stablehlo_bytecode()
    torch.testing.assert_close(exported(x).cpu(), normalized(normalized(x)))


def test_a_composite_on_the_device_has_a_gradient():
    x = torch.randn(3, 4, requires_grad=True)
    on_device = x.detach().to("xla").requires_grad_()
    result = normalized(on_device)
    assert 'name = "my.norm"' in xm.get_stablehlo([result])
    result.sin().sum().backward()
    normalized(x).sin().sum().backward()
    torch.testing.assert_close(on_device.grad.cpu(), x.grad)


def test_a_custom_call_is_exported_and_an_unknown_one_raises_here():
    @torch.library.custom_op("test_export::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    twice.register_kernel("xla")(
        lambda x: stablehlo_custom_call([x], "twice", [x.shape], [x.dtype], True, 'a"b', 1)
    )
    text = export(Calling(twice), torch.ones(2)).get_stablehlo_text()
    assert "stablehlo.custom_call @twice(" in text and r'backend_config = "a\22b"' in text
    x = torch.ones(2).to("xla")
    with pytest.raises((RuntimeError, NotImplementedError), match="twice"):
        twice(x).cpu()
    assert (x + 1).tolist() == [2, 2]


class MarkedOneByOne(nn.Module):
    def forward(self, x, y):
        mark = torch.ops.xla.mark_tensor
        y, x = mark(y + 1, "my.pair", 1, "0", True), mark(x, "my.pair", pos=0, id="0", is_input=True)
        product = x * y
        first = mark(product + x, "my.pair", 0, "0", False, xla_marker.serialize_composite_attr({"eps": 2}))
        second = mark(product.sum(), "my.pair", 1, "0", False)
        return first * 2, second


def test_tensors_that_are_marked_one_by_one_make_one_composite():
    model, x, y = MarkedOneByOne(), torch.randn(3), torch.randn(1)
    exported = export(model, x, y)
    [line] = (line for line in exported.get_stablehlo_text().splitlines() if "stablehlo.composite" in line)
    assert '"my.pair"' in line and 'composite_attributes = {"eps" = 2 : i64}' in line
    assert line.endswith("(tensor<3xf32>, tensor<1xf32>) -> (tensor<3xf32>, tensor<f32>)")
    torch.testing.assert_close(to_cpu(exported(x, y)), model(x, y))


def test_those_marks_pass_gradients_in_each_step(device):
    for _ in range(2):
        x, y = torch.tensor([1.0, 2.0], device=device, requires_grad=True), torch.ones(1, device=device)
        first, second = MarkedOneByOne()(x, y)
        assert xm.get_stablehlo([first, second]).count("stablehlo.composite") == 1
        (first.sum() + second).backward()
        assert (first.tolist(), x.grad.tolist()) == ([6, 12], [8, 8])
        xm.mark_step()
    with pytest.raises(RuntimeError, match=r"no input of my\.pair"):
        torch.ops.xla.mark_tensor(x, "my.pair", 0, "0", False)


def test_the_operators_of_an_allowed_namespace_become_custom_calls():
    with torch.library._scoped_library("vendor", "DEF") as library:
        library.define("route(Tensor x, Tensor[] experts, int top, float noise=0.5) -> (Tensor, Tensor)")
        library.impl("route", lambda x, experts, top, noise=0.5: (x[:top].clone(), x.sum().int()), "Meta")

        class Routed(nn.Module):
            def forward(self, x):
                chosen, count = torch.ops.vendor.route(x.sin(), [x, x[0]], top=2)
                return chosen + count

        options = StableHLOExportOptions()
        options.custom_ops_allowed_in_graph.add("vendor")
        program = torch.export.export(Routed(), (torch.ones(4, 3),))
        exported = exported_program_to_stablehlo(program, options)
    [line] = (line for line in exported.get_stablehlo_text().splitlines() if "custom_call" in line)
    assert "stablehlo.custom_call @vendor.route.default(" in line
    assert r"{\22top\22: 2, \22noise\22: 0.5}" in line
    assert line.endswith(
        "(tensor<4x3xf32>, tensor<4x3xf32>, tensor<3xf32>) -> (tensor<2x3xf32>, tensor<i32>)"
    )
    assert b"vendor.route.default" in exported.get_stablehlo_bytecode()
    assert StableHLOExportOptions().custom_ops_allowed_in_graph == set()


def test_a_functions_description_goes_through_json():
    program = torch.export.export(torch.nn.Linear(2, 3), (torch.ones(2),))
    (function,) = stablehlo.exported_program_to_stablehlo(program)._bundle.stablehlo_funcs
    text = json.dumps({"kept": function}, cls=stablehlo.StableHLOJSONSerializer)
    assert json.loads(text, object_hook=stablehlo.stablehlo_obj_hook) == {"kept": function}
