"""Runs a kernel on each device's own shards, since the partitioner cannot split one.

Dimensions have letters, as in `einsum`. Each letter that the kernel treats piece by piece is split as the first
operand that is known to be split along it, and all else is whole.
"""

import collections
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._internal.replicas.device_groups import DeviceGroups, is_manual
from torch_xla._internal.spmd import tiling

Lettered = tuple[Tensor | None, str]


def is_partitioned(*tensors: Tensor | None) -> bool:
    """Whether the partitioner would see an operator on these."""
    return _XLAC.is_spmd() and not any(map(is_manual, tensors))


def has_known_split(tensor: Tensor) -> bool:
    """A tensor that is yet to be computed has one only if it is marked."""
    return _XLAC.has_cell(tensor) and _XLAC.sharding_of(tensor) is not None


class Split:
    """Where no manual region is needed, tensors pass through unchanged.

    Args:
        pieces: For each letter that may be split, most wanted first, the number of pieces that cannot be divided.
        operands: With their letters.
        is_opaque: The partitioner must not see the kernel even if nothing is known to be split.
    """

    def __init__(self, pieces: Mapping[str, int], operands: Sequence[Lettered], is_opaque: bool) -> None:
        self._pieces = pieces
        # For each letter that is split, the tile that each device holds.
        self._tiles: dict[str, list[int]] = {}
        self._is_manual = False
        if not is_partitioned(*(tensor for tensor, _ in operands)):
            return
        known = [
            (_XLAC.sharding_of(x), letters) for x, letters in operands if x is not None and _XLAC.has_cell(x)
        ]
        for letter in pieces:
            for sharding, letters in known:
                if sharding is not None and tiling.is_split(sharding) and letter in letters:
                    self._add(letter, sharding, letters.index(letter))
        self._is_manual = is_opaque or bool(self._tiles)

    def _add(self, letter: str, sharding: _XLAC.Sharding, dim: int) -> None:
        count = sharding.tiles[dim]
        if letter in self._tiles or count == 1 or self._pieces[letter] % count or not self._pieces[letter]:
            return
        tiles = [region.slices[dim].start for region in tiling.regions(sharding, sharding.tiles)]
        # Two letters cannot share an axis of the mesh.
        holders = collections.Counter(zip(tiles, *self._tiles.values(), strict=True))
        if (
            len(holders) == count * math.prod(map(self._count, self._tiles))
            and len(set(holders.values())) == 1
        ):
            self._tiles[letter] = tiles

    def _count(self, letter: str) -> int:
        return max(self._tiles.get(letter, [0])) + 1

    def _place(self, device: int, letters: Sequence[str]) -> tuple[int, ...]:
        return tuple(self._tiles[letter][device] for letter in letters if letter in self._tiles)

    def _sharding(self, letters: str) -> _XLAC.Sharding:
        devices = sorted(
            range(_XLAC.physical_device_count()), key=lambda device: self._place(device, letters)
        )
        return _XLAC.Sharding(list(map(self._count, letters)), devices)

    def splits(self, letter: str) -> bool:
        return letter in self._tiles

    def shard(self, whole: Tensor, letters: str) -> Tensor:
        return _XLAC.to_manual(whole, self._sharding(letters)) if self._is_manual else whole

    def shards(self, operands: Sequence[Lettered]) -> list[Tensor | None]:
        return [None if whole is None else self.shard(whole, letters) for whole, letters in operands]

    def pieces_of_shard(self, letter: str) -> int:
        return self._pieces[letter] // self._count(letter)

    def first_piece(self, letter: str, device: torch.device) -> Tensor:
        """The number of the first piece in a device's own shard."""
        tiles = torch.arange(self._count(letter), dtype=torch.int32, device=device)
        return self.shard(tiles, letter) * self.pieces_of_shard(letter)

    def join(self, shard: Tensor, letters: str) -> Tensor:
        """Sums over the split letters that the result lacks."""
        if not self._is_manual:
            return shard
        if any(letter not in letters for letter in self._tiles):
            shard = self._groups_that_share(letters).all_reduce([shard], "sum")[0]
        sharding = self._sharding(letters)
        shape = [size * count for size, count in zip(shard.shape, sharding.tiles, strict=True)]
        return _XLAC.from_manual(shard, sharding, shape)

    def _groups_that_share(self, letters: str) -> DeviceGroups:
        """Each has one of the devices that do the same work."""
        copies: collections.Counter[tuple[int, ...]] = collections.Counter()
        groups = collections.defaultdict(list)
        for device in range(_XLAC.physical_device_count()):
            copies[work := self._place(device, list(self._tiles))] += 1
            groups[self._place(device, letters), copies[work]].append(device)
        return DeviceGroups.of(list(groups.values()))
