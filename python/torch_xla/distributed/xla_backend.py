"""Importing this registers the `xla` backend of `torch.distributed`, and the init method `xla://`.

dist.init_process_group("xla", init_method="xla://")
"""

# PyTorch's stubs list conveniences for callers, which a backend does not implement.
# mypy: disable-error-code="override,assignment"

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import register_rendezvous_handler

from torch_xla import _XLAC
from torch_xla._internal.base.milestones import Milestone
from torch_xla._internal.plugins import mesh_job
from torch_xla._internal.replicas import uneven, world
from torch_xla._internal.replicas.collectives import write
from torch_xla._internal.replicas.primitives import Group
from torch_xla._internal.replicas.work import FinishedWork

_REDUCTIONS = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.AVG: "sum",
    dist.ReduceOp.PREMUL_SUM: "sum",
    dist.ReduceOp.PRODUCT: "mul",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.MAX: "max",
    dist.ReduceOp.BAND: "and",
    dist.ReduceOp.BOR: "or",
    dist.ReduceOp.BXOR: "xor",
}

_Tensors = Sequence[Tensor]


def _fill(outputs: _Tensors, values: _Tensors) -> dist.Work:
    for output, value in zip(outputs, values, strict=True):
        if (output.numel(), output.dtype) != (value.numel(), value.dtype):
            raise ValueError(
                f"expected an output of {value.numel()} elements of {value.dtype}, "
                f"but got {output.numel()} of {output.dtype}"
            )
    write(outputs, [value.view(output.shape) for output, value in zip(outputs, values, strict=True)])
    return FinishedWork(outputs)


def _flat(tensors: _Tensors) -> list[Tensor]:
    """As with Gloo and NCCL, a message's two ends need only agree on its length."""
    return [tensor.detach().reshape(-1) for tensor in tensors]


class ProcessGroupXla(dist.ProcessGroup):
    """Collectives on xla tensors are part of the step's program. Those on CPU tensors run at once."""

    def __init__(
        self,
        prefix_store: Store,
        rank: int,
        size: int,
        timeout: timedelta,
        members: Sequence[int] = (),
    ) -> None:
        """`members` are the global ranks of a subgroup."""
        super().__init__(rank, size)  # type: ignore[call-arg]
        if not members:
            world.choose_timeout(timeout)
            world.connect(prefix_store, rank, size)
        self._group = Group(list(members or range(size)))
        self._name = self._description = ""
        Milestone.FIRST_XLA_GROUP.reach()

    # A group that is made in Python has no C++ backend to keep these.
    supports_coalescing = supports_splitting = False

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("xla"), torch.device("cpu")]

    def _get_backend(self, device: torch.device) -> Any:
        return self if device.type == "xla" else super()._get_backend(device)

    def _start_coalescing(self, device: torch.device) -> None:
        """What is recorded goes into one program anyway."""

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        return FinishedWork()

    def getBackendName(self) -> str:
        return "xla"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _reduced(self, collective: Any, tensors: _Tensors, options: Any) -> list[Tensor]:
        op = getattr(options, "reduceOp", options) or dist.ReduceOp.SUM
        name = next((name for known, name in _REDUCTIONS.items() if op == known), None)
        if name is None:
            raise ValueError(f"the xla backend does not support the reduction {op}")
        if op == dist.ReduceOp.PREMUL_SUM:
            _, factor = op.__getstate__()  # type: ignore[misc]
            tensors = [tensor.detach() * factor for tensor in tensors]
        results: list[Tensor] = collective(tensors, name)
        if op != dist.ReduceOp.AVG:
            return results
        is_exact = [not (result.is_floating_point() or result.is_complex()) for result in results]
        return [
            x.div(self.size(), rounding_mode="trunc" if exact else None)
            for x, exact in zip(results, is_exact, strict=True)
        ]

    def _in_parts(self, tensor: Tensor) -> Tensor:
        if tensor.numel() % self.size():
            raise ValueError(
                f"cannot divide a tensor of shape {list(tensor.shape)} among {self.size()} ranks"
            )
        return tensor.detach().reshape(self.size(), tensor.numel() // self.size())

    def _exchange(self, outgoing: uneven.Parts, incoming: uneven.Parts) -> dist.Work:
        return _fill(list(incoming.values()), uneven.exchange(self._group, outgoing, incoming))

    def _by_rank(self, tensors: _Tensors) -> dict[int, Tensor]:
        if len(tensors) != self.size():
            raise ValueError(f"expected a tensor for each of {self.size()} ranks, but got {len(tensors)}")
        return dict(enumerate(tensors))

    def allreduce(self, tensors: Any, opts: Any = None) -> dist.Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        return _fill(tensors, self._reduced(self._group.all_reduce, tensors, opts))

    allreduce_coalesced = allreduce

    def reduce(self, tensors: _Tensors, opts: Any) -> dist.Work:
        results = self._reduced(self._group.all_reduce, tensors, opts)
        return _fill(tensors, results) if opts.rootRank == self.rank() else FinishedWork(tensors)

    def broadcast(self, tensors: _Tensors, opts: Any = None) -> dist.Work:
        return _fill(tensors, self._group.broadcast(tensors, opts.rootRank if opts else 0))

    def allgather(self, output_lists: Sequence[_Tensors], tensors: _Tensors, opts: Any = None) -> dist.Work:
        for outputs, tensor in zip(output_lists, tensors, strict=True):
            if all(output.shape == outputs[0].shape for output in self._by_rank(outputs).values()):
                _fill(outputs, self._group.all_gather([tensor])[0].unbind())
            else:
                self._exchange(dict.fromkeys(range(self.size()), tensor), self._by_rank(outputs))
        return FinishedWork([output for outputs in output_lists for output in outputs])

    def allgather_coalesced(
        self, output_lists: Sequence[_Tensors], tensors: _Tensors, opts: Any = None
    ) -> dist.Work:
        return self.allgather(list(zip(*output_lists, strict=True)), tensors)

    def all_gather_single_coalesced(
        self, outputs: _Tensors, tensors: _Tensors, opts: Any = None
    ) -> dist.Work:
        return _fill(outputs, self._group.all_gather(tensors))

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        return self.all_gather_single_coalesced([output], [tensor])

    def reduce_scatter(
        self, outputs: _Tensors, input_lists: Sequence[_Tensors], opts: Any = None
    ) -> dist.Work:
        for output, parts in zip(outputs, input_lists, strict=True):
            if all(part.shape == parts[0].shape for part in self._by_rank(parts).values()):
                self.reduce_scatter_single(output, torch.stack(list(parts)), opts)
            else:
                _fill([output], [self._reduced(self._group.all_reduce, parts, opts)[self.rank()]])
        return FinishedWork(outputs)

    def reduce_scatter_coalesced(
        self, outputs: _Tensors, input_lists: Sequence[_Tensors], opts: Any = None
    ) -> dist.Work:
        return self.reduce_scatter(outputs, input_lists, opts)

    def reduce_scatter_single_coalesced(
        self, outputs: _Tensors, tensors: _Tensors, opts: Any = None
    ) -> dist.Work:
        return _fill(
            outputs, self._reduced(self._group.reduce_scatter, [self._in_parts(x) for x in tensors], opts)
        )

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def alltoall(self, outputs: _Tensors, tensors: _Tensors, opts: Any = None) -> dist.Work:
        return self._exchange(self._by_rank(tensors), self._by_rank(outputs))

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_sizes: list[int],
        input_sizes: list[int],
        opts: Any = None,
    ) -> dist.Work:
        if not output_sizes and not input_sizes:
            return _fill([output], self._group.all_to_all([self._in_parts(tensor)]))

        def split(whole: Tensor, sizes: list[int]) -> _Tensors:
            return whole.detach().split_with_sizes(sizes or [len(whole) // self.size()] * self.size())

        self.alltoall(split(output, output_sizes), split(tensor, input_sizes))
        return FinishedWork([output])

    # The names that PyTorch had for these before 2.13.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = (
        reduce_scatter_single,
        reduce_scatter_single_coalesced,
    )
    alltoall_base = all_to_all_single

    def gather(self, output_lists: Sequence[_Tensors], tensors: _Tensors, opts: Any) -> dist.Work:
        incoming = self._by_rank(output_lists[0]) if opts.rootRank == self.rank() else {}
        return self._exchange({opts.rootRank: tensors[0]}, incoming)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> dist.Work:
        incoming = self._by_rank(self._in_parts(output).unbind()) if opts.rootRank == self.rank() else {}
        parts = uneven.exchange(self._group, {opts.rootRank: tensor}, incoming)
        return _fill([output], [torch.cat(_flat(parts))]) if parts else FinishedWork()

    gather_into_tensor = gather_single

    def scatter(self, outputs: _Tensors, input_lists: Sequence[_Tensors], opts: Any) -> dist.Work:
        outgoing = self._by_rank(input_lists[0]) if opts.rootRank == self.rank() else {}
        return self._exchange(outgoing, {opts.rootRank: outputs[0]})

    def send(self, tensors: _Tensors, dstRank: int, tag: int = 0) -> dist.Work:
        self._group.send(_flat(tensors), self._group.members[dstRank], uneven.CHANNEL + 1 + tag)
        return FinishedWork(tensors)

    def recv(self, tensors: _Tensors, srcRank: int, tag: int = 0) -> dist.Work:
        return _fill(
            tensors,
            self._group.receive(_flat(tensors), self._group.members[srcRank], uneven.CHANNEL + 1 + tag),
        )

    def recv_anysource(self, tensors: _Tensors, tag: int = 0) -> dist.Work:
        raise NotImplementedError(
            "the xla backend cannot receive from any source: a program must name its peer"
        )

    def barrier(self, opts: Any = None) -> dist.Work:
        return FinishedWork(self._group.all_gather([]))

    def shutdown(self) -> None:
        _XLAC.finish_collectives()


def new_xla_process_group(
    ranks: Sequence[int] | None = None,
    timeout: timedelta | None = None,
    backend: str | None = None,
    pg_options: Any = None,
) -> Any:
    """The same as `torch.distributed.new_group`."""
    return dist.new_group(ranks, timeout, backend, pg_options)


def _create(options: Any, backend_options: object) -> ProcessGroupXla:
    return ProcessGroupXla(
        options.store, options.group_rank, options.group_size, options.timeout, options.global_ranks_in_group
    )


def _rendezvous(url: str, timeout: timedelta | None = None, **_: Any) -> Iterator[tuple[Store, int, int]]:
    global _initialisations
    if timeout is not None:
        world.choose_timeout(timeout)
    _initialisations += 1  # A later group must not find an earlier one's keys.
    own = mesh_job.place()
    yield PrefixStore(f"init/{_initialisations}", world.store()), own.rank, own.size


_initialisations = 0
dist.Backend.register_backend("xla", _create, extended_api=True, devices=["xla"])
register_rendezvous_handler("xla", _rendezvous)
register_rendezvous_handler("pjrt", _rendezvous)  # Its earlier name.
