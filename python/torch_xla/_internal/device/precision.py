"""The precision of float32 matmuls and convolutions, by torch_xla's names."""

from typing import Literal, get_args

from torch_xla import _XLAC

Precision = Literal["default", "high", "highest"]
_PRECISIONS: tuple[Precision, ...] = get_args(Precision)


def choose(precision: Precision) -> None:
    if precision not in _PRECISIONS:
        raise ValueError(f"the precision must be one of {', '.join(_PRECISIONS)}, but got {precision!r}")
    if precision != current():
        _XLAC.flush()
    _XLAC.set_matmul_precision(_PRECISIONS.index(precision))


def current() -> Precision:
    return _PRECISIONS[_XLAC.matmul_precision()]
