"""Linear algebra that is composed of the lowered factorizations."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

aten = torch.ops.aten

_LAPACK_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


def _check_matrices(name: str, a: Tensor, must_be_square: bool) -> None:
    if a.dim() < 2 or (must_be_square and a.shape[-1] != a.shape[-2]):
        kind = "square matrices" if must_be_square else "matrices"
        raise RuntimeError(f"{name}: A must be batches of {kind}, but its shape is {list(a.shape)}")
    if a.dtype not in _LAPACK_DTYPES:
        raise RuntimeError(f"{name}: Expected a float32, float64 or complex tensor as input. Got {a.dtype}")


def _factors_of_determinant(name: str, a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The sign of the permutation, LU and the pivots.

    PyTorch's gradients take those of a contiguous real matrix to be its transpose's. A lowering sees no strides.
    """
    _check_matrices(name, a, must_be_square=True)
    factors, pivots, _ = torch.linalg.lu_factor_ex(a.mT if a.is_contiguous() and not a.is_complex() else a)
    unchanged = torch.arange(1, a.shape[-1] + 1, dtype=pivots.dtype, device=a.device)
    return 1 - 2 * ((pivots != unchanged).sum(-1) & 1), factors, pivots


def _det(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    sign, factors, pivots = _factors_of_determinant("linalg.det", a)
    return factors.diagonal(0, -2, -1).prod(-1) * sign, factors, pivots


def _slogdet(a: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    sign, factors, pivots = _factors_of_determinant("linalg.slogdet", a)
    diagonal = factors.diagonal(0, -2, -1)
    return diagonal.sgn().prod(-1) * sign, diagonal.abs().log().sum(-1), factors, pivots


def _cholesky(a: Tensor, upper: bool = False) -> Tensor:
    factor: Tensor = torch.linalg.cholesky_ex(a, upper=upper, check_errors=True).L
    return factor


def _by_qr(a: Tensor, b: Tensor) -> Tensor:
    is_tall = a.shape[-2] >= a.shape[-1]
    q, r = torch.linalg.qr(a if is_tall else a.mH)
    # Unlike a triangular solve, this one raises if the rank is not full.
    found = torch.linalg.solve_ex(*((r, q.mH @ b) if is_tall else (r.mH, b)), check_errors=True).result
    solution: Tensor = found if is_tall else q @ found
    return solution


def _lstsq(
    a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> tuple[Tensor, ...]:
    """Which results are empty depends on the driver. All but `gels` go by the singular values here."""
    _check_matrices("linalg.lstsq", a, must_be_square=False)
    driver = (driver or "gelsy").lower()
    if driver not in ("gels", "gelsy", "gelsd", "gelss"):
        raise RuntimeError(f"linalg.lstsq: driver should be one of (gels, gelsy, gelsd, gelss), not {driver}")
    has_vectors = b.dim() == 1 or b.shape == a.shape[:-1]
    sides = b.unsqueeze(-1) if has_vectors else b
    rows, columns = a.shape[-2:]
    if sides.dim() != a.dim() or sides.shape[-2] != rows or b.dtype != a.dtype:
        raise RuntimeError(
            f"linalg.lstsq: A of {a.dtype} {list(a.shape)} does not suit B of {b.dtype} {list(b.shape)}"
        )
    a = a.expand(*torch.broadcast_shapes(a.shape[:-2], sides.shape[:-2]), rows, columns)
    residuals, values = a.real.new_empty(0), a.real.new_empty(0)
    if driver == "gels":
        solution, rank = _by_qr(a, sides), a.new_empty(0, dtype=torch.int64)
    else:
        left, values, right = torch.linalg.svd(a, full_matrices=False)
        epsilon = torch.finfo(a.dtype).eps
        threshold = epsilon * max(rows, columns) if rcond is None else epsilon / 2 if rcond < 0 else rcond
        counts = values > threshold * values[..., :1]
        solution = right.mH @ (torch.where(counts, 1 / values, 0).unsqueeze(-1) * (left.mH @ sides))
        rank = counts.sum(-1)
    if rows > columns and driver != "gelsy" and bool(driver == "gels" or (rank == columns).all()):
        residuals = (a @ solution - sides).abs().square().sum(-2)
    values = values.new_empty(0) if driver == "gelsy" else values
    return solution.squeeze(-1) if has_vectors else solution, residuals, rank, values


TABLE: dict[OpOverload, Callable[..., Any]] = {
    aten._linalg_det.default: _det,
    aten._linalg_slogdet.default: _slogdet,
    aten.linalg_lstsq.default: _lstsq,
}
if hasattr(aten, "cholesky"):  # It is deprecated.
    TABLE[aten.cholesky.default] = _cholesky
