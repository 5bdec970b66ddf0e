import copy
import dataclasses
import functools
import math
import time

import pytest
import torch
from on_ranks import on_ranks
from support import compiles, executions, samples, to_cpu
from torch.testing import assert_close

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from torch_xla.core import functions

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
    *(torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2),
]


def data(rank, *shape):
    """Small whole numbers, which every rank can work out for every other."""
    return torch.randint(0, 3, shape, generator=torch.Generator().manual_seed(rank)).float()


def everyones(size, *shape):
    return torch.stack([data(rank, *shape) for rank in range(size)])


@on_ranks(2, 4)
def test_each_rank_knows_its_place(rank, size):
    assert (xr.local_ordinal(), xr.process_index(), xm.get_ordinal(), xm.get_local_ordinal()) == (rank,) * 4
    assert (xr.process_count(), xr.local_process_count(), xr.global_device_count(), xm.xrt_world_size()) == (
        size,
    ) * 4
    assert (xr.host_index(), xm.is_master_ordinal(), xm.get_xla_supported_devices()) == (
        0,
        rank == 0,
        ["xla:0"],
    )


@on_ranks(2, 3)
def test_every_reduction_in_one_program_without_the_host(rank, size):
    own, stacked = data(rank, 5, 3).int().to("xla"), everyones(size, 5, 3).int()
    reductions = {"sum": torch.add, "mul": torch.mul, "min": torch.minimum, "max": torch.maximum}
    reductions |= {"and": torch.bitwise_and, "or": torch.bitwise_or}
    results = {name: xm.all_reduce(name, own + 1) * 2 for name in reductions}
    torch_xla.sync()
    assert (executions(), samples("TransferFromDeviceTime")) == (1, 0)
    assert_close(
        to_cpu(results), {name: functools.reduce(op, stacked + 1) * 2 for name, op in reductions.items()}
    )


@on_ranks(2, slow_sizes=[3])
def test_every_dtype_and_0d_empty_and_strided_tensors(rank, size):
    views = [lambda x: x[0, 0], lambda x: x[:0], lambda x: x.t()[::2]]
    actual, expected = [], []
    for dtype in DTYPES:
        own = data(rank, 2 * size, 4).to(dtype).to("xla")
        others = [data(peer, 2 * size, 4) for peer in range(size)]
        for view in views:
            actual += [xm.all_reduce("sum", view(own)), xm.all_gather(view(own))]
            expected += [
                view(sum(others)).to(dtype),
                torch.cat([torch.atleast_1d(view(x)) for x in others]).to(dtype),
            ]
            actual.append(
                xm.collective_permute(view(own), [[peer, (peer + 1) % size] for peer in range(size)])
            )
            expected.append(view(others[rank - 1]).to(dtype))
        for view in views[1:]:
            dim = 0 if view is views[1] else 1
            actual += [
                xm.reduce_scatter("sum", view(own), 1, dim, size),
                xm.all_to_all(view(own), dim, 0, size),
            ]
            expected.append(view(sum(others)).tensor_split(size, dim)[rank].to(dtype))
            expected.append(torch.cat([view(x).tensor_split(size, dim)[rank] for x in others]).to(dtype))
        copies = [view(own.clone()) for view in views]
        xm.collective_broadcast(copies, 1)
        actual += copies
        expected += [view(others[1]).to(dtype) for view in views]
    assert_close(to_cpu(actual), expected, rtol=0, atol=0)


@on_ranks(3)
def test_16_bit_sums_round_once_and_extremes_keep_nan(rank, size):
    total = xm.all_reduce("sum", torch.tensor([256.0, 1, 1][rank], dtype=torch.bfloat16).to("xla"))
    x = torch.tensor([math.nan if rank == peer else 0 for peer in range(size)]).to("xla")
    assert total.item() == 258
    assert xm.all_reduce("max", x).isnan().all() and xm.all_reduce("min", x).isnan().all()


@on_ranks(2, 4)
def test_a_list_is_reduced_in_place_and_scaled(rank, size):
    base = data(rank, 4, 4).to("xla")
    tensors = [base[:, 1], torch.nn.Parameter(data(rank, 3).to("xla")), torch.tensor(6).to("xla")]
    assert xm.all_reduce("sum", tensors, 1 / size) is tensors
    expected = data(rank, 4, 4)
    expected[:, 1] = everyones(size, 4, 4).mean(0)[:, 1]
    assert_close(
        to_cpu([base, tensors[1], tensors[2]]), [expected, everyones(size, 3).mean(0), torch.tensor(6)]
    )


@on_ranks(2, 3)
def test_a_large_reduction_leaves_its_operand_alone_even_if_that_is_given_twice(rank, size):
    own = data(rank, 5_000_001).to("xla")
    copies = [own.clone(), own.clone()]
    xm.all_reduce("sum", copies)
    assert all(torch.equal(each.cpu(), everyones(size, 5_000_001).sum(0)) for each in copies)
    assert torch.equal(own.cpu(), data(rank, 5_000_001))


@on_ranks(4)
def test_groups_work_apart_and_in_their_own_order(rank, size):
    own = torch.tensor([rank]).to("xla")
    assert xm.all_gather(own, groups=[[0, 1], [2, 3]]).tolist() == ([0, 1] if rank < 2 else [2, 3])
    assert xm.all_gather(own, groups=[[3, 0, 1], [2]]).tolist() == ([2] if rank == 2 else [3, 0, 1])
    assert xm.all_reduce("sum", own, groups=[[0, 2], [1, 3]]).item() == [2, 4][rank % 2]
    assert xm.collective_permute(own + 1, [[0, 3], [1, 1]]).item() == [0, 2, 0, 1][rank]


@on_ranks(2, 4)
def test_reduce_scatter_of_4_mib_a_rank(rank, size):
    shard = xm.reduce_scatter("sum", data(rank, size << 20).to("xla"), 0.5, 0, size)
    assert torch.equal(shard.cpu(), everyones(size, size << 20).sum(0).chunk(size)[rank] / 2)


@on_ranks(2)
def test_bucketized_forms_and_outputs(rank, size):
    shapes = [(2, 200), (4, 1), (2, 100), (2, 100)]
    own, cap = [data(rank, *shape).to("xla") for shape in shapes], 1700 / 2**20
    outputs = [torch.empty(size * rows, columns, device="xla") for rows, columns in shapes]
    xm.all_gather_bucketized(own, output=outputs, bucket_cap_mb=cap)
    shards = xm.reduce_scatter_bucketized("sum", own, 1, 0, size, bucket_cap_mb=cap)
    xm.all_reduce_bucketized_gradients(own, 1, None, False, cap)
    assert torch_xla.debug.metrics.counter_value("xla::all_gather") == 2
    stacks = [everyones(size, *shape) for shape in shapes]
    assert_close(to_cpu(outputs), [stack.flatten(0, 1) for stack in stacks])
    assert_close(to_cpu(shards), [stack.sum(0).chunk(size)[rank] for stack in stacks])
    assert_close(to_cpu(own), [stack.sum(0) for stack in stacks])


@on_ranks(2, 3)
def test_every_rank_may_send_before_it_receives(rank, size):
    for step in range(2):
        xm.send(data(rank, 100_000).to("xla") + step, channel_id=rank)
        received = xm.recv(torch.empty(100_000, device="xla"), channel_id=(rank - 1) % size)
        assert torch.equal(received.cpu(), data((rank - 1) % size, 100_000) + step)


@on_ranks(2)
def test_collectives_keep_program_order_whatever_each_rank_does_between(rank, size):
    """Rank 0 has slow work before some, reads early, and drops results that rank 1 keeps."""
    matrix, kept = torch.eye(300).to("xla"), []
    for step in range(6):
        x = torch.full([step + 1], 1.0).to("xla")
        if rank == 0 and step % 2 == 0:
            x = x * (matrix @ matrix @ matrix)[0, 0]
        result = xm.all_reduce("sum", x)
        if rank == 1:
            kept.append(result)
        elif step == 3:
            assert "2., 2." in str(result)
    del result
    xm.rendezvous("all recorded")
    assert [x.tolist() for x in kept] == [[2] * (step + 1) for step in range(6 * rank)]


@on_ranks(2)
def test_a_loop_with_a_collective_stops_compiling(rank, size):
    x, counts = torch.ones(3).to("xla"), []
    for _ in range(4):
        xm.all_reduce("sum", [x])
        torch_xla.sync()
        counts.append(compiles())
    assert (x.tolist(), counts[1:]) == ([16] * 3, [counts[1]] * 3)


@on_ranks(2)
def test_a_disagreement_shows_both_sides_and_the_job_can_go_on(rank, size):
    x = torch.ones(2).to("xla")
    cases = [
        (lambda: xm.all_reduce("sum", torch.ones(2 + rank).to("xla")), r"float32 \[2\]", r"float32 \[3\]"),
        (lambda: xm.all_reduce("sum", x.long() if rank else x), "float32", "int64"),
        (lambda: xm.all_reduce("max" if rank else "sum", x), r"\(sum\)", r"\(max\)"),
        (lambda: xm.all_gather(x) if rank else xm.all_reduce("sum", x), "has all_reduce", "has all_gather"),
        (lambda: xm.all_gather([x] * 99 + [x[rank:]])[0], r"\[2\] among", r"\[1\] among"),
    ]
    for collective, first, second in cases:
        with pytest.raises(RuntimeError, match="the ranks disagree") as caught:
            collective().cpu()
        assert caught.match(first) and caught.match(second)
    assert xm.all_reduce("sum", x).tolist() == [2, 2]


@on_ranks(2)
def test_bad_arguments_are_refused_at_the_call(rank, size):
    x = torch.ones(3).to("xla")
    for call, exception, words in [
        (lambda: xm.all_reduce("mean", x), ValueError, "'mean'"),
        (lambda: xm.all_reduce("and", x), TypeError, "float32 has no bitwise"),
        (lambda: xm.all_reduce("sum", x, groups=[[0, 1, 2]]), ValueError, "ranks 0 to 1"),
        (lambda: xm.all_reduce("sum", [x, torch.ones(1)]), RuntimeError, "on cpu after xla:0"),
        (lambda: xm.all_gather(x, dim=1), IndexError, "no dimension 1"),
        (lambda: xm.reduce_scatter("sum", x, 1, 0, 2), ValueError, "does not divide"),
        (lambda: xm.all_to_all(x, 0, 0, 3), ValueError, "group of 2"),
        (lambda: xm.collective_permute(x, [[0, 1], [1, 1]]), ValueError, "a target once"),
        (lambda: xm.collective_broadcast([x], 2), ValueError, "but got 2"),
    ]:
        with pytest.raises(exception, match=words):
            call()


@on_ranks(2)
def test_gradients_are_those_of_the_sum_of_all_ranks_losses(rank, size):
    cases = [
        (lambda x: functions.all_reduce("sum", x, 0.5), lambda xs, _: xs.sum(0) / 2),
        (lambda x: functions.all_reduce("mul", x), lambda xs, _: xs.prod(0)),
        (lambda x: functions.all_reduce("max", x), lambda xs, _: xs.amax(0)),
        (lambda x: functions.all_gather(x, 1), lambda xs, _: torch.cat(list(xs), 1)),
        (lambda x: xm.reduce_scatter("sum", x, 1, 1, size), lambda xs, r: xs.sum(0).chunk(size, 1)[r]),
        (lambda x: xm.all_to_all(x, 1, 0, size), lambda xs, r: xs.chunk(size, 2)[r].flatten(0, 1)),
        (lambda x: xm.collective_permute(x, [[0, 1]]), lambda xs, r: xs[0] * r),
        (
            lambda x: functions.distributed_mm(x[:, :2], x, 2),
            lambda xs, r: torch.cat(list(xs[..., :2]), 1) @ xs[r],
        ),
    ]
    actual, expected = [], []
    for collective, by_hand in cases:
        x, xs = data(rank, 4, 4).to("xla").requires_grad_(), everyones(size, 4, 4).requires_grad_()
        y = collective(x)
        (y.square().sum() * (rank + 1)).backward()
        sum(by_hand(xs, peer).square().sum() * (peer + 1) for peer in range(size)).backward()
        actual.append((y, x.grad))
        expected.append((by_hand(xs, rank), xs.grad[rank]))
    assert_close(to_cpu(actual), expected)


@on_ranks(2)
def test_sync_batch_norm_equals_batch_norm_of_the_whole_batch(rank, size):
    whole, weights = torch.randn(5, 3, 2, 2).add(10).requires_grad_(), torch.randn(5, 3, 2, 2)
    own = [slice(0, 2), slice(2, 5)][rank]
    plain, synced = torch.nn.BatchNorm2d(3), functions.SyncBatchNorm(3).to("xla")
    x = whole[own].detach().to("xla").requires_grad_()
    expected, y = plain(whole), synced(x)
    (expected * weights).sum().backward()
    (y * weights[own].to("xla")).sum().backward()
    assert_close(
        to_cpu([y, x.grad, xm.all_reduce("sum", synced.weight.grad)]),
        [expected[own], whole.grad[own], plain.weight.grad],
    )
    assert_close(to_cpu(synced.state_dict()), plain.state_dict())
    assert_close(synced.eval()(x).cpu(), plain.eval()(whole[own]))


@dataclasses.dataclass
class Note:
    text: str
    tensor: torch.Tensor


@on_ranks(2, 4)
def test_the_ranks_meet_on_the_host(rank, size):
    assert xm.rendezvous("tag", b"\0x" * rank) == [b"\0x" * peer for peer in range(size)]
    assert xm.rendezvous("") == [b""] * size
    if rank > 0:
        assert xm.rendezvous("some", b"a", range(1, size)) == [b"a"] * (size - 1)
    notes = xm.mesh_reduce("objects", Note("é" * rank, torch.tensor(rank).to("xla") + 1), list)
    assert [(note.text, note.tensor.is_cpu, note.tensor.item()) for note in notes] == [
        ("é" * r, True, r + 1) for r in range(size)
    ]
    assert xm.do_on_ordinals(lambda x: x.device.type, [torch.ones(1, device="xla")], [1]) == (
        "cpu" if rank == 1 else None
    )


@on_ranks(2)
def test_broadcast_master_param_copies_parameters_and_buffers(rank, size):
    master = torch.nn.BatchNorm1d(3)
    model = copy.deepcopy(master)
    for tensor in model.state_dict().values():
        tensor += rank
    model = xmp.MpModelWrapper(model).to(torch_xla.device())
    xm.broadcast_master_param(model)
    assert_close(to_cpu(model.state_dict()), master.state_dict())


@on_ranks(4)
def test_a_serial_executor_runs_one_rank_at_a_time(rank, size, folder):
    def alone():
        (folder / "inside").mkdir()
        time.sleep(0.05)
        (folder / "inside").rmdir()
        return rank

    xm.rendezvous("together")
    assert xmp.MpSerialExecutor().run(alone) == rank


@on_ranks(2)
def test_ranks_draw_alike_from_one_seed_and_independently_from_their_own(rank, size):
    same = xm.all_gather(torch.rand(1, 10_000, device="xla")).cpu()
    torch_xla.manual_seed(rank)
    own = xm.all_gather(torch.rand(1, 10_000, device="xla")).cpu()
    assert torch.equal(same[0], same[1])
    assert own.corrcoef()[0, 1].abs() < 0.04  # Four standard errors.
