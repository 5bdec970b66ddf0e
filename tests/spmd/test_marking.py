import copy
import io

import pytest
import torch
from on_devices import assert_close, grid, on_devices, sharded, spec_for, spec_of
from plugin_under_test import DEVICE
from support import executions, samples
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.spmd as xs
from torch_xla import _XLAC
from torch_xla.distributed import fsdp
from torch_xla.distributed.parallel_loader import MpDeviceLoader


def numbered(*shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel()).reshape(shape)


@pytest.mark.parametrize(
    "shape, partition_spec, shard_shape, kind",
    [
        ((4, 8), ("x", "y"), (2, 2), "TILED"),
        ((4, 8), ("y", None), (1, 8), "PARTIAL"),
        ((16, 3), (("y", "x"), None), (2, 3), "TILED"),
        ((3, 5), ("x", "y"), (2, 2), "TILED"),
        ((1,), ("y",), (1,), "PARTIAL"),
        ((0, 4), ("x", "y"), (0, 1), "TILED"),
        ((4, 8), (None, None), (4, 8), "REPLICATED"),
        ((), (), (), "REPLICATED"),
    ],
)
@pytest.mark.parametrize("is_input", [True, False])
@on_devices()
def test_each_device_holds_its_shard(shape, partition_spec, shard_shape, kind, is_input):
    whole = numbered(*shape)
    tensor = whole.to("xla") if is_input else (whole - 1).to("xla") + 1
    handle = xs.mark_sharding(tensor, grid(), partition_spec)
    shards = handle.local_shards
    assert (handle.sharding_type.name, handle.sharding_spec) == (kind, spec_for(*partition_spec))
    assert [shard.shard_device for shard in shards] == [f"{DEVICE}:{index}" for index in range(8)]
    for shard in shards:
        part = whole if shard.indices is ... else whole[tuple(shard.indices)]
        assert shard.data.shape == shard_shape
        assert torch.equal(shard.unpadded_data, part)
        assert shard.data.sum() == part.sum(), "the padding is not zeros"
    assert sum(shard.unpadded_data.sum() for shard in shards if shard.replica_id == 0) == whole.sum()
    assert_close(tensor, whole)


@on_devices()
def test_shards_follow_the_order_of_the_meshs_devices():
    mesh = xs.Mesh([3, 1, 4, 0, 5, 2, 7, 6], (8,))
    handle = xs.mark_sharding(torch.arange(8).to("xla"), mesh, (0,))
    assert [shard.data.item() for shard in handle.local_shards] == [3, 1, 5, 0, 2, 4, 7, 6]
    assert (handle + sharded(torch.arange(8), "y")).tolist() == list(range(0, 16, 2))


@on_devices()
def test_marking_an_upload_sends_each_element_once_and_runs_nothing():
    sharded(numbered(8, 8), "x", "y")
    torch_xla.sync(wait=True)
    assert (met.metric_data("OutboundData")[1], executions()) == (8 * 8 * 4, 0)


@on_devices()
def test_a_sharding_lasts_through_steps_and_writes():
    expected, tensor = numbered(6, 8), sharded(numbered(6, 8), "y", "x")
    writes = [
        lambda x: x.mul_(2),
        lambda x: x[1:3].zero_(),
        lambda x: x.t().add_(1),
        lambda x: x.view(-1)[5].fill_(7),
        lambda x: x.copy_(numbered(6, 8) * 3),
    ]
    for write in writes:
        write(expected), write(tensor)
        torch_xla.sync()
        assert spec_of(tensor) == spec_for("y", "x")
        assert _XLAC.local_shards(tensor)[0].shape == (2, 4)
        assert_close(tensor, expected)


@on_devices()
def test_views_and_copies_have_the_sharding():
    tensor = sharded(numbered(4, 8), "x", "y")
    for other in tensor.detach(), tensor.clone(), copy.deepcopy(tensor), torch.zeros_like(tensor):
        assert spec_of(other) == spec_for("x", "y")
    assert spec_of(tensor.t()) == spec_for("y", "x")


@pytest.mark.parametrize(
    "view", ["x.t()", "x.view(2, 16)", "x[1:]", "x[:, ::2]", "x[0].expand(4, 8)", "x.unsqueeze(1)[:, 0]"]
)
@on_devices()
def test_marking_a_view_keeps_its_values_and_its_tie_to_the_base(view):
    expected, base = numbered(4, 8) + 1, numbered(4, 8).to("xla") + 1
    viewed = eval(view, {"x": base})
    xs.mark_sharding(viewed, grid(), ("x", "y"))
    assert spec_of(viewed) == spec_for("x", "y")
    base.mul_(2)
    assert_close(viewed, eval(view, {"x": expected * 2}))
    assert_close(base, expected * 2)


@on_devices()
def test_stored_shards_move_only_when_that_is_asked_for():
    tensor = sharded(numbered(4, 8), "x", "y")
    xs.mark_sharding(tensor, grid(), (0, 1))
    with pytest.raises(RuntimeError, match="already sharded"):
        xs.mark_sharding(tensor, grid(), ("y", "x"))
    assert xs.annotate_custom_sharding(tensor, grid(), ("y", "x")).local_shards[0].data.shape == (1, 4)
    assert xs.clear_sharding(tensor) is tensor
    assert spec_of(tensor) == ""
    assert xs.mark_sharding(tensor, grid(), (None, "y")).local_shards[0].data.shape == (4, 2)
    assert_close(tensor, numbered(4, 8))


@on_devices()
def test_replicated_data_and_intermediates_can_be_marked_again():
    tensors = sharded(numbered(4, 8), None, None), sharded(numbered(4, 8), "x", None).clone().relu_()
    for marked in [xs.mark_sharding(tensor, grid(), ("y", "x")) for tensor in tensors]:
        assert marked.local_shards[0].data.shape == (1, 4)


@on_devices()
def test_the_partitioner_chooses_for_a_result():
    a, b = torch.randn(8, 16), torch.randn(16, 8)
    operands = sharded(a, "x", "y"), sharded(b, "y", None)
    assert torch_xla.plan(torch.mm, *operands, target=None).collectives == {"all-reduce": (1, 4 * 8 * 4)}
    product = torch.mm(*operands)
    assert spec_of(product) == ""
    assert_close(product, a @ b)
    assert spec_of(product) == spec_for("x", None)


@on_devices()
def test_an_operator_that_falls_back_sees_the_whole_tensor():
    whole = (numbered(5, 6) % 3).long()
    assert_close(sharded(whole, "x", "y").nonzero(), whole.nonzero())
    assert_close(sharded(whole.float(), "x", "y").histogram(3).hist, whole.float().histogram(3).hist)
    assert met.executed_fallback_ops() == ["aten::histogram"]


@on_devices()
def test_shards_are_loaded_back_in_any_order():
    handle = xs.mark_sharding(numbered(3, 5).to("xla"), grid(), ("x", None))
    shards = handle.local_shards
    for shard in shards:
        shard.unpadded_data = -shard.unpadded_data
    handle.load_local_shards_(shards[::-1])
    assert_close(handle.global_tensor, -numbered(3, 5))
    with pytest.raises(RuntimeError, match="a shard for each"):
        handle.load_local_shards_(shards[1:])
    shards[1].data += 1
    with pytest.raises(RuntimeError, match="differs from another copy"):
        handle.load_local_shards_(shards)
    shards[0].data = torch.ones(2)
    with pytest.raises(RuntimeError, match=r"shape \[2, 5\]"):
        handle.load_local_shards_(shards)
    assert_close(handle, -numbered(3, 5))


@on_devices()
def test_a_tensor_is_made_from_its_shards():
    shards, sharding = list(numbered(8, 2)), xs.get_1d_mesh().get_op_sharding((0,))
    assert_close(_XLAC._global_tensor_from_cpu_shards(shards, sharding), numbered(16))
    assert_close(_XLAC._global_tensor_from_cpu_shards(shards, sharding, [9]), numbered(9))
    with pytest.raises(RuntimeError, match="expected shards"):
        _XLAC._global_tensor_from_cpu_shards(shards, sharding, [17])


@on_devices()
def test_op_sharding_takes_torch_xlas_lists():
    groups = [[0, 2, 4, 6], [1, 3, 5, 7]]
    made = [
        _XLAC.OpSharding(groups, [], [], xs.ShardingType.TILED),
        _XLAC.OpSharding([], [[1, 0]], groups, xs.ShardingType.PARTIAL),
        _XLAC.OpSharding([], [], [], xs.ShardingType.REPLICATED),
    ]
    tensors = [torch.ones(4, 4).to("xla") for _ in made]
    for tensor, sharding in zip(tensors, made, strict=True):
        _XLAC._xla_mark_sharding(tensor, sharding)
    assert _XLAC._get_xla_sharding_specs(tensors) == [
        "{devices=[2,4]0,2,4,6,1,3,5,7}",
        "{devices=[1,2,4]1,3,5,7,0,2,4,6 last_tile_dim_replicate}",
        "{replicated}",
    ]


@on_devices()
def test_the_handle_computes_and_differentiates_like_its_tensor():
    weight = numbered(4, 8).to("xla").requires_grad_()
    with torch.no_grad():
        handle = xs.mark_sharding(weight, grid(), ("x", "y"))
    hidden = xs.mark_sharding(handle * 2, grid(), ("y", None))
    output = torch.utils.checkpoint.checkpoint(torch.square, hidden, use_reentrant=True)
    assert type(output.max(0).values) is xs.XLAShardedTensor and type(output.cpu()) is torch.Tensor
    output.sum().backward()
    assert handle.global_tensor is weight and handle.is_leaf and handle.grad is weight.grad
    torch.optim.SGD([handle], lr=0.5).step()
    assert_close(weight, numbered(4, 8) * -3)


@on_devices()
def test_the_handle_is_copied_with_its_sharding_and_saved_as_a_plain_tensor():
    handle, file = xs.mark_sharding(numbered(4, 8).to("xla"), grid(), ("x", "y")), io.BytesIO()
    other = copy.deepcopy(handle).add_(1)
    assert (other.partition_spec, other.sharding_spec) == (("x", "y"), handle.sharding_spec)
    torch.save(handle, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    assert type(loaded) is torch.Tensor and torch.equal(loaded, numbered(4, 8))
    assert repr(handle).startswith("XLAShardedTensor(")


def marked_through_data(tensor):
    parameter = nn.Parameter(tensor)
    xs.mark_sharding(parameter.data, grid(), ("y", "x"))
    return parameter


PARAMETERS = {
    "marked": lambda x: xs.mark_sharding(nn.Parameter(x), grid(), ("y", "x")).global_tensor,
    "through data": marked_through_data,
    "from the handle": lambda x: nn.Parameter(xs.mark_sharding(x, grid(), ("y", "x"))),
    "copied": lambda x: copy.deepcopy(marked_through_data(x)),
}


@pytest.mark.parametrize("way", PARAMETERS)
@on_devices()
def test_gradients_and_optimizer_state_follow_their_parameter(way):
    parameter, other = PARAMETERS[way](numbered(5, 4).to("xla")), torch.ones(3, 4).to("xla").requires_grad_()
    optimizer = torch.optim.Adam([parameter])
    for _ in range(2):
        (torch.cat([parameter, other]) * sharded(numbered(8, 4), "x", None)).sum().backward()
    optimizer.step()
    torch_xla.sync()
    state = optimizer.state[parameter]
    for tensor in parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"]:
        assert spec_of(tensor) == spec_for("y", "x")
    assert_close(parameter.grad, 2 * numbered(5, 4))


@on_devices()
def test_a_loaded_optimizer_state_follows_its_parameter():
    plain = nn.Parameter(numbered(4, 8))
    saved = torch.optim.Adam([plain])
    plain.sum().backward()
    saved.step()
    parameter = sharded(plain, "y", "x")
    optimizer = torch.optim.Adam([parameter])
    optimizer.load_state_dict(saved.state_dict())
    assert spec_of(optimizer.state[parameter]["exp_avg"]) == spec_for("y", "x")


@on_devices()
def test_marking_with_gradients_shards_the_copy_and_the_gradient():
    tensor = numbered(4, 8).to("xla").requires_grad_()
    marked = xs.mark_sharding_with_gradients(tensor, grid(), ("y", "x"))
    [grad] = torch.autograd.grad(marked.square().sum(), tensor)
    assert [spec_of(marked), spec_of(grad)] == [spec_for("y", "x")] * 2
    assert not _XLAC.is_marked(tensor)
    assert_close(grad, 2 * numbered(4, 8))


@pytest.mark.slow
@on_devices()
def test_marking_with_gradients_compiles_into_one_graph():
    mesh, tensor = grid(), numbered(4, 8).to("xla").requires_grad_()
    mark = torch.compile(
        lambda x: xs.mark_sharding_with_gradients(x * x, mesh, ("y", "x")),
        backend="aot_eager",
        fullgraph=True,
    )
    result = mark(tensor)
    result.sum().backward()
    assert spec_of(result) == spec_for("y", "x")
    assert_close(tensor.grad, 2 * numbered(4, 8))


@on_devices()
def test_shard_as_ties_two_nests():
    free = torch.ones(4, 8).to("xla").requires_grad_()
    first, second = xs.shard_as([sharded(numbered(4, 8), "y", "x"), None], [free * 2, None])
    (first[0] * second[0]).sum().backward()
    torch_xla.sync()
    assert (spec_of(second[0]), second[1]) == (spec_for("y", "x"), None)
    assert_close(free.grad, 2 * numbered(4, 8))
    with pytest.raises(ValueError, match="differ in structure"):
        xs.shard_as([free], [free, free])
    with pytest.raises(ValueError, match="shapes"):
        xs.shard_as(free, free.t())


@on_devices()
def test_a_manual_region_computes_on_each_shard():
    xs.set_global_mesh(grid())
    whole = numbered(3, 8)
    shard = xs.enable_manual_sharding(whole.to("xla"), ("x", "y"))
    assert (shard.shape, shard.sharding_type) == ((2, 2), xs.ShardingType.MANUAL)
    result = xs.disable_manual_sharding(shard.cumsum(1) + 1, ("x", "y"), whole.shape)
    assert result.sharding_spec == spec_for("x", "y")
    assert_close(result, whole.view(3, 4, 2).cumsum(2).view(3, 8) + 1)
    with pytest.raises(ValueError, match=r"has shards of the shape \[4, 2\]"):
        xs.disable_manual_sharding(shard, ("x", "y"), (8, 8))


@on_devices()
def test_gradients_cross_a_manual_region():
    xs.set_global_mesh(grid())
    expected = torch.randn(6, 3, requires_grad=True), torch.randn(3, 2, requires_grad=True)
    rows, weight = (each.detach().to("xla").requires_grad_() for each in expected)
    local = xs.enable_manual_sharding(rows, ("y", None)) @ xs.enable_manual_sharding(weight, (None, None))
    xs.disable_manual_sharding(local, ("y", None), (6, 2)).square().sum().backward()
    (expected[0] @ expected[1]).square().sum().backward()
    assert_close(rows.grad, expected[0].grad)
    assert_close(weight.grad, expected[1].grad)


@on_devices()
def test_a_manual_region_needs_a_mesh():
    with pytest.raises(ValueError, match="set_global_mesh"):
        xs.enable_manual_sharding(torch.ones(8, device="xla"), (0,))


@pytest.mark.parametrize("bias", [True, False])
def test_an_einsum_linear_is_a_linear_with_the_same_parameters(bias):
    model, x = (
        nn.Sequential(nn.Linear(3, 4, bias), nn.ReLU(inplace=True)),
        torch.randn(2, 5, 3, requires_grad=True),
    )
    inputs = [x, *model.parameters()]
    expected = model(x), torch.autograd.grad(model(x).square().sum(), inputs)
    assert type(xs.apply_xla_patch_to_nn_linear(model)[0]) is xs.EinsumLinear
    torch.testing.assert_close((model(x), torch.autograd.grad(model(x).square().sum(), inputs)), expected)


def doubled(layer, x):
    return 2 * xs.xla_patched_nn_linear_forward(layer, x)


def test_linear_layers_can_be_given_another_forward(device):
    class Inheriting(nn.Linear):
        pass

    class Overriding(nn.Linear):
        def forward(self, x):
            return super().forward(x)

    kinds = nn.Linear, Inheriting, Overriding, nn.Linear
    model, x = nn.Sequential(*(kind(3, 3, bias=False) for kind in kinds)), torch.randn(2, 3)
    expected = model(x)
    fsdp.checkpoint_module(model[-1])
    twin = copy.deepcopy(fsdp.utils.apply_xla_patch_to_nn_linear(model, patched_function=doubled)).to(device)
    assert_close(twin(x.to(device)), 8 * expected)
    assert twin.state_dict().keys() == model.state_dict().keys()


def test_the_backward_barrier_ties_a_layers_gradients_to_that_of_its_input(device):
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2), nn.ReLU(inplace=True)).to(device)
    xs.apply_backward_optimization_barrier(model[1])
    model(torch.ones(5, 3, device=device)).sum().backward()
    barriers = [line for line in xm.get_stablehlo([model[0].weight.grad]).splitlines() if "barrier" in line]
    assert any("tensor<5x4xf32>" in line and "tensor<2x4xf32>" in line for line in barriers)


def first_batch(batch, input_sharding):
    return next(iter(MpDeviceLoader([batch], "xla", input_sharding=input_sharding)))


@on_devices()
def test_the_loader_shards_the_tensors_of_the_specs_rank():
    batch = {"tokens": [numbered(7, 4)], "labels": numbered(7), "name": "text"}
    loaded = first_batch(batch, xs.ShardingSpec(grid(), ("y", None)))
    assert [spec_of(loaded["tokens"][0]), spec_of(loaded["labels"])] == [spec_for("y", None), "{replicated}"]
    assert (executions(), samples("TransferFromDeviceTime")) == (0, 0)
    assert_close(loaded["tokens"][0], numbered(7, 4))


@on_devices()
def test_the_loader_takes_a_spec_for_each_key():
    batch = {"tokens": numbered(8, 4), "labels": numbered(8), "names": ["a"]}
    specs = {"tokens": xs.ShardingSpec(grid(), ("x", "y")), "labels": xs.ShardingSpec(grid(), ("x",))}
    loaded = first_batch(batch, specs)
    assert [spec_of(loaded[key]) for key in specs] == [spec_for("x", "y"), spec_for("x")]
    with pytest.raises(KeyError, match="labels"):
        first_batch(batch, {"tokens": specs["tokens"]})
    with pytest.raises(ValueError, match="the batch is a Tensor"):
        first_batch(numbered(8), specs)
    with pytest.raises(TypeError, match="expected a ShardingSpec"):
        first_batch(batch, ("x", None))


@on_devices()
def test_a_minibatch_must_divide():
    spec = xs.ShardingSpec(grid(), ("y",), minibatch=True)
    assert spec_of(first_batch(numbered(8), spec)) == spec_for("y")
    with pytest.raises(RuntimeError, match="divisible by 4"):
        first_batch(numbered(7), spec)


@on_devices()
def test_send_cpu_data_to_device_shards():
    [tensor] = xm.send_cpu_data_to_device(numbered(8, 4), "xla", xs.ShardingSpec(grid(), ("y", "x")))
    assert spec_of(tensor) == spec_for("y", "x")


@on_devices(1)
def test_one_device_holds_everything():
    handle = xs.mark_sharding(numbered(3, 2).to("xla"), xs.Mesh([0], (1, 1)), (0, 1))
    [shard] = (handle + 1).local_shards
    assert (handle.sharding_spec, shard.indices) == ("{replicated}", ...)
    assert_close(shard.data, numbered(3, 2) + 1)
