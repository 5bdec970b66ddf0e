"""Lays a mesh's axes along the links between a slice's chips."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def arrange(devices: Mapping[int, Mapping[str, Any]], shape: Sequence[int]) -> NDArray[Any]:
    """One slice's devices in this shape, from their attributes by number.

    Where it can be, each axis is made of whole axes of the chips' grid, so that its collectives have rings of their
    own. The last axes, which usually carry most, choose first. Otherwise neighbours follow one another.
    """
    places = {
        number: (*reversed(attributes.get("coords", ())), attributes.get("core_on_chip", 0))
        for number, attributes in devices.items()
    }
    in_order = np.array(sorted(places, key=lambda number: (places[number], number)))
    lengths = [len(set(along)) for along in zip(*places.values(), strict=True)]
    is_grid = math.prod(lengths) == len(set(places.values())) == len(places)
    order = _axes_for(list(shape), dict(enumerate(lengths))) if is_grid else None
    return (in_order if order is None else in_order.reshape(lengths).transpose(order)).reshape(shape)


def ring(places: Sequence[Sequence[int]]) -> list[int] | None:
    """The positions in `places` in an order in which each chip is linked to the next, and the last to the first.

    There is none unless the chips fill a grid that is two wide along some axis, and has more than those two.
    """
    lengths = [len(set(along)) for along in zip(*places, strict=True)]
    if not math.prod(lengths) == len(set(map(tuple, places))) == len(places) > 2 or 2 not in lengths:
        return None
    grid = np.array(sorted(range(len(places)), key=lambda i: tuple(reversed(places[i])))).reshape(
        lengths[::-1]
    )
    there, back = np.moveaxis(grid, lengths[::-1].index(2), 0)
    return [*_winding(there), *reversed(_winding(back))]


def _winding(grid: NDArray[Any]) -> list[int]:
    """A path through all of it, which turns round at each edge."""
    if grid.ndim == 0:
        return [int(grid)]
    return [each for i, part in enumerate(grid) for each in _winding(part)[:: -1 if i % 2 else 1]]


def _axes_for(shape: list[int], free: dict[int, int]) -> list[int] | None:
    """The grid's axes, in the order in which the shape's take them."""
    if not shape:
        return list(free)  # Their length is 1.
    for count in range(len(free), -1, -1):  # More axes have more links.
        for chosen in itertools.combinations([axis for axis in reversed(free) if free[axis] > 1], count):
            if math.prod(free[axis] for axis in chosen) == shape[-1]:
                rest = _axes_for(shape[:-1], {axis: n for axis, n in free.items() if axis not in chosen})
                if rest is not None:
                    return rest + sorted(chosen)
    return None
