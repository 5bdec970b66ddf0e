"""Replicas that are threads of one process, for `DataParallel`. Their collectives go through the host.

The threads take turns. A flush takes every device's tape, so threads that recorded at once would cut each other's
steps at random points, and every step would be a new program.
"""

import collections
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "mul": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
}


class _Abandoned(BaseException):
    """Unwinds a replica after another has failed."""


class Team:
    def __init__(self, size: int) -> None:
        self.size = size
        self._order = collections.deque(range(size))  # The unfinished ranks. It is the first one's turn.
        self._changed = threading.Condition()
        self._error: BaseException | None = None
        self._progress = 0
        self._mail: dict[tuple[int, int], collections.deque[Any]] = collections.defaultdict(collections.deque)

    def run(self, function: Callable[[int], object]) -> None:
        """Calls `function(rank)` for each rank, and raises the first exception."""
        threads = [
            threading.Thread(target=self._serve, args=(function, rank), name=f"replica-{rank}", daemon=True)
            for rank in range(self.size)
        ]
        for thread in threads:
            thread.start()
        try:
            for thread in threads:
                thread.join()
        except BaseException as interruption:
            self._error = interruption
        if self._error is not None:
            raise self._error

    def _serve(self, function: Callable[[int], object], rank: int) -> None:
        own.team, own.rank = self, rank
        try:
            self._await_turn()
            function(rank)
        except BaseException as error:
            self._error = self._error or error
        finally:
            with self._changed:
                self._progress += 1
                self._order.remove(rank)
                self._changed.notify_all()

    def _await_turn(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._order[0] == own.rank)
        if self._error is not None:
            raise _Abandoned

    def pass_turn(self, made_progress: bool = True) -> None:
        with self._changed:
            self._progress += made_progress
            self._order.rotate(-1)
            self._changed.notify_all()
        self._await_turn()

    def collective(
        self,
        kind: str,
        tensors: Sequence[Tensor],
        members: list[int],
        reduction: str,
        root: int,
        pairs: Sequence[Sequence[int]],
    ) -> list[Tensor]:
        """What `_XLAC.collective` does between processes."""
        if kind in ("send", "receive"):
            raise NotImplementedError(f"{kind} needs replicas that are processes; use torch_xla.launch")
        request = kind, members, reduction, root, pairs, [(each.dtype, list(each.shape)) for each in tensors]
        copies = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
        for member in members:
            self._mail[own.rank, member].append((request, copies))
        self._progress += 1
        received = [self._receive(member, request) for member in members]
        position = members.index(own.rank)
        source = next((members.index(source) for source, target in pairs if target == own.rank), None)

        def result_of(parts: list[Tensor]) -> Tensor:
            if kind in ("reduce_scatter", "all_to_all"):
                parts = [part[position] for part in parts]
            if kind in ("all_reduce", "reduce_scatter"):
                return functools.reduce(_COMBINE[reduction], parts)
            if kind in ("all_gather", "all_to_all"):
                return torch.stack(parts)
            chosen = root if kind == "broadcast" else source
            return torch.zeros_like(parts[0]) if chosen is None else parts[chosen]

        return [
            result_of(parts).to(tensor.device, copy=True)
            for tensor, *parts in zip(tensors, *received, strict=True)
        ]

    def _receive(self, sender: int, request: tuple[Any, ...]) -> list[Tensor]:
        mail = self._mail[sender, own.rank]
        while not mail:
            before = self._progress
            self.pass_turn(made_progress=False)
            if not mail and self._progress == before:
                raise RuntimeError(
                    f"{request[0]}: replica {own.rank} waits for {sender}, which will never join"
                )
        theirs, copies = mail.popleft()
        if theirs != request:
            raise RuntimeError(
                f"replica {own.rank} runs the collective {request}, but {sender} runs {theirs}"
            )
        return list(copies)


class _Membership(threading.local):
    team: Team | None = None
    rank = 0


own = _Membership()
