"""The `xla` backend of `torch.distributed`."""

from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from on_ranks import on_ranks
from support import executions

import torch_xla.debug.metrics as met
import torch_xla.distributed.xla_backend  # noqa: F401
from torch_xla._internal.replicas import primitives

# PyTorch 2.11 has only their older names.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def joined():
    if not dist.is_initialized():
        dist.init_process_group("xla", init_method="xla://")


def values(*numbers):
    return torch.tensor(numbers, dtype=torch.float32).to("xla")


def blanks(*lengths):
    return [torch.empty(length, device="xla") for length in lengths]


def listed(tensors):
    return [tensor.tolist() for tensor in tensors]


@on_ranks(3)
def test_the_group_has_the_launchs_ranks(rank, size):
    joined()
    assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (rank, size, "xla")
    dist.barrier()


@on_ranks(3)
def test_terms_are_multiplied_before_a_sum(rank, size):
    joined()
    dist.all_reduce(terms := values(rank + 1), dist._make_nccl_premul_sum(0.5))
    assert terms.tolist() == [3]


@on_ranks(3)
def test_a_functional_collectives_result_goes_into_another_collective(rank, size):
    joined()
    dist.all_reduce(sums := functional.all_reduce(values(rank), "sum", dist.group.WORLD))
    assert sums.tolist() == [9]


@on_ranks(3)
def test_a_message_may_arrive_in_another_shape(rank, size):
    joined()
    if rank == 0:
        dist.send(values(1, 2), 1)
    elif rank == 1:
        dist.recv(column := torch.empty(2, 1, device="xla"), 0)
        assert column.tolist() == [[1], [2]]


@on_ranks(3)
def test_reductions(rank, size):
    joined()
    op = dist.ReduceOp
    expected = {op.SUM: 9, op.AVG: 3, op.PRODUCT: 24, op.MIN: 2, op.MAX: 4, op.BAND: 0, op.BOR: 7, op.BXOR: 5}
    results = {each: values(rank + 2).long() for each in expected}
    for each, tensor in results.items():
        dist.all_reduce(tensor, each, async_op=True).wait()
    mean, at_root = values(rank**2), values(rank)
    dist.all_reduce(mean, op.AVG)
    dist.reduce(at_root, 2)
    assert {each: tensor.item() for each, tensor in results.items()} == expected
    assert (mean.item(), at_root.item(), executions()) == (torch.tensor(5 / 3).item(), [0, 1, 3][rank], 1)


@on_ranks(3)
def test_gathering_and_broadcasting(rank, size):
    joined()
    even, uneven, at_root, [whole], shared = (
        blanks(1, 1, 1),
        blanks(0, 1, 2),
        blanks(1, 1, 1),
        blanks(3),
        values(rank),
    )
    dist.all_gather(even, values(rank))
    dist.all_gather(uneven, values(*[rank] * rank))
    dist.gather(values(rank), at_root if rank == 1 else None, 1)
    all_gather_single(whole, values(rank))
    dist.broadcast(shared, 2)
    assert (listed(even), listed(uneven), whole.tolist(), shared.item()) == (
        [[0], [1], [2]],
        [[], [1], [2, 2]],
        [0, 1, 2],
        2,
    )
    assert listed(at_root) == ([[0], [1], [2]] if rank == 1 else [[0]] * 3)
    if hasattr(dist, "gather_single"):
        columns = torch.zeros(2, 3, dtype=whole.dtype, device="xla")
        dist.gather_single(values(rank, 9), columns.t() if rank == 1 else None, 1)
        assert columns.tolist() == ([[0, 1, 2], [9, 9, 9]] if rank == 1 else [[0] * 3] * 2)


@on_ranks(3)
def test_scattering(rank, size):
    joined()
    outputs = blanks(1, 1, 1, rank)
    dist.scatter(outputs[0], [values(7), values(8), values(9)] if rank == 0 else None, 0)
    dist.reduce_scatter(outputs[1], [values(peer + rank) for peer in range(size)])
    reduce_scatter_single(outputs[2], values(rank, 1, 2), dist.ReduceOp.MAX)
    dist.reduce_scatter(outputs[3], [values(*[1] * peer) for peer in range(size)])
    assert listed(outputs) == [[7 + rank], [3 * rank + 3], [[2, 1, 2][rank]], [3] * rank]


@on_ranks(3)
def test_all_to_all(rank, size):
    joined()
    (even, uneven), parts = blanks(3, 3 * rank), blanks(1, 1, 1)
    dist.all_to_all_single(even, values(0, 1, 2) + 10 * rank)
    dist.all_to_all_single(uneven, values(1, 2, 2) + 10 * rank, [rank] * 3, [0, 1, 2])
    dist.all_to_all(parts, [values(10 * rank + peer) for peer in range(size)])
    assert even.tolist() == torch.cat(parts).tolist() == [rank, 10 + rank, 20 + rank]
    assert uneven.tolist() == [10 * peer + rank for peer in range(size) for _ in range(rank)]


@on_ranks(3)
def test_with_native_collectives_uneven_parts_travel_without_sends(rank, size):
    with mock.patch.object(primitives, "is_native", return_value=True):
        for test in (test_gathering_and_broadcasting, test_scattering, test_all_to_all, test_objects):
            test.body(rank, size)
        with pytest.raises(RuntimeError, match="rank 2 has 2 elements for rank 0, which expects 1"):
            dist.gather(values(*[1] * max(1, rank)), blanks(1, 1, 1) if rank == 0 else None)
    assert not met.counter_value("xla::send")


@on_ranks(3)
def test_work_is_complete_whatever_the_timeout(rank, size):
    joined()
    total = values(rank)
    work = dist.all_reduce(total, async_op=True)
    assert work.wait(timedelta(seconds=1)) and work.wait(timeout=timedelta(0)) and work.is_completed()
    assert listed(work.get_future().wait()) == listed(work.result()) == [[3]]


@on_ranks(3)
def test_collectives_can_be_coalesced_with_or_without_naming_the_device(rank, size):
    joined()
    for device in (None, torch.device("xla")):
        first, second = values(rank), values(1, rank)
        with dist._coalescing_manager(device=device, async_ops=True) as manager:
            dist.all_reduce(first)
            dist.all_reduce(second)
        manager.wait()
        assert listed([first, second]) == [[3], [3, 3]]
    assert met.counter_value("xla::all_reduce") == 2


@on_ranks(3)
def test_send_and_receive_match_by_tag(rank, size):
    joined()
    after, before, (first, second, third) = (rank + 1) % size, (rank - 1) % size, blanks(1, 2, 1)
    dist.send(values(rank), after, tag=1)
    dist.isend(values(rank, 5), after, tag=2).wait()
    dist.recv(second, before, tag=2)
    dist.recv(first, before, tag=1)
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, values(rank), before), dist.P2POp(dist.irecv, third, after)]
    ):
        work.wait()
    assert listed([first, second, third]) == [[before], [before, 5], [after]]


@on_ranks(3)
def test_every_rank_may_list_its_receive_first_in_a_batch(rank, size):
    joined()
    [received], before = blanks(1), (rank - 1) % size
    batch = [
        dist.P2POp(dist.irecv, received, before),
        dist.P2POp(dist.isend, values(rank), (rank + 1) % size),
    ]
    assert [work.result()[0].item() for work in dist.batch_isend_irecv(batch)] == [before, rank]


@on_ranks(3)
def test_objects(rank, size):
    joined()
    shared, gathered, at_root, own = [{"from": rank}, "x" * rank], [None] * size, [None] * size, [None]
    dist.broadcast_object_list(shared, 2)
    dist.all_gather_object(gathered, {rank})
    dist.gather_object("é" * rank, at_root if rank == 0 else None, 0)
    dist.scatter_object_list(own, ["a", "bb", ("c",)], 1)
    assert (shared, gathered, own) == ([{"from": 2}, "xx"], [{0}, {1}, {2}], [["a", "bb", ("c",)][rank]])
    assert at_root == (["", "é", "éé"] if rank == 0 else [None] * size)


@on_ranks(3)
def test_a_subgroup_leaves_the_others_out(rank, size):
    joined()
    group, total, shared = dist.new_group([0, 2]), values(rank + 1), values(rank)
    if rank != 1:
        dist.all_reduce(total, group=group)
        dist.broadcast(shared, 2, group=group)
        dist.barrier(group)
    assert (total.item(), shared.item()) == [(4, 2), (2, 1), (4, 2)][rank]


@on_ranks(3)
def test_functional_collectives(rank, size):
    joined()
    x, group = values(0, 1, 2) + 10 * rank, dist.group.WORLD
    results = [
        functional.all_reduce(x, "avg", group),
        functional.all_gather_tensor(x[:1], 0, group),
        functional.reduce_scatter_tensor(x, "sum", 0, group),
        functional.all_to_all_single(x, None, None, group),
        functional.broadcast(x, 1, group),
        *functional.all_reduce_coalesced([x, x[:1]], "max", group),
    ]
    results = [result + 0 for result in results]
    assert executions() == 0
    assert listed(results) == [
        [10, 11, 12],
        [0, 10, 20],
        [30 + 3 * rank],
        [rank, 10 + rank, 20 + rank],
        [10, 11, 12],
        [20, 21, 22],
        [20],
    ]


@on_ranks(3)
def test_the_group_can_be_made_again_and_gloo_can_use_its_store(rank, size):
    for backend, device in [("xla", "xla"), ("gloo", "cpu")]:
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.init_process_group(backend, init_method="xla://")
        x = torch.ones(1, device=device)
        dist.all_reduce(x)
        assert x.item() == size
    dist.destroy_process_group()
