"""Uses of linear algebra whose results are unique, and inputs on which they are well conditioned."""

import torch
from torch import linalg


def general(*shape, dtype=torch.float32):
    """Its singular values lie evenly between 1 and 2, and its rows are in no good order."""
    wide = torch.complex128 if dtype.is_complex else torch.float64
    left, values, right = linalg.svd(torch.randn(shape, dtype=wide), full_matrices=False)
    return (left * torch.linspace(1, 2, values.shape[-1], dtype=torch.float64) @ right).to(dtype)


def eye_like(a):
    return torch.eye(*a.shape[-2:], dtype=a.dtype, device=a.device)


def triangular(a):
    """What lies in the other triangle must not be read."""
    return a / 4 + eye_like(a)


def cholesky_factor(a):
    """LAPACK's inverse takes the diagonal to be real, as that of any such factor is."""
    return triangular(a - eye_like(a) * (a - a.conj()) / 2)


def square_root(a, triangle):
    values, vectors = linalg.eigh(a @ a.mH, triangle)
    return values, vectors * values.sqrt().unsqueeze(-2) @ vectors.mH


def polar_factor(a):
    left, values, right = linalg.svd(a, full_matrices=False)
    return values, left @ right


def lu_solves(a):
    factors = linalg.lu_factor(a)
    return [linalg.lu_solve(*factors, a * a, left=left, adjoint=adjoint) for left, adjoint in BOTH_WAYS]


def reflections(a):
    factors, tau = torch.geqrf(a.detach())
    return [torch.ormqr(factors, tau, a if left else a.mT, left, adjoint) for left, adjoint in BOTH_WAYS]


BOTH_WAYS = [(True, True), (True, False), (False, True), (False, False)]

OF_SQUARE_MATRICES = {
    "solve_triangular": lambda a: [
        linalg.solve_triangular(triangular(a), a, upper=upper, left=left, unitriangular=upper == left)
        for upper, left in BOTH_WAYS
    ],
    "cholesky": lambda a: [linalg.cholesky(a @ a.mH, upper=upper) for upper in (False, True)],
    "cholesky_solve": lambda a: torch.cholesky_solve(a, triangular(a)),
    "cholesky_inverse": lambda a: torch.cholesky_inverse(cholesky_factor(a), upper=True),
    "solve": lambda a: [linalg.solve(a, a.sum(-1) + 1), linalg.solve(a, a * a, left=False)],
    "lu_solve": lu_solves,
    "inv": linalg.inv,
    "det": lambda a: [linalg.det(a / 1.47), linalg.det(a.mT / 1.47), *linalg.slogdet(a)],
    "eigh": lambda a: [square_root(a, "L"), square_root(a, "U")],
    "matrix_exp": lambda a: linalg.matrix_exp(4 * (a - a.mH)),
}
OF_ANY_MATRICES = {
    "lu": linalg.lu,
    "qr": linalg.qr,
    "geqrf": lambda a: torch.geqrf(a.detach()),
    "ormqr": reflections,
    "svd": polar_factor,
    "lstsq": lambda a: [linalg.lstsq(a, a[..., :2] + 1, driver=name).solution for name in ("gels", "gelsy")],
}
USES = OF_SQUARE_MATRICES | OF_ANY_MATRICES


def with_gradient(use, a):
    a = a.detach().requires_grad_()
    results = torch.utils._pytree.tree_leaves(use(a))
    generator = torch.Generator().manual_seed(0)
    outputs = [y for y in results if y.requires_grad]
    weights = [torch.randn(y.shape, generator=generator).to(y.device, y.dtype) for y in outputs]
    return [y.detach() for y in results] + list(torch.autograd.grad(outputs, a, weights) if outputs else [])


def assert_as_accurate_as_cpu(run, a, on_device):
    """Against double precision, and by each result's size. LAPACK's own error says what the problem allows."""
    found = [y.cpu() for y in run(on_device)]
    exact = run(a.to(torch.complex128 if a.is_complex() else torch.float64))
    for i, (ours, theirs, right) in enumerate(zip(found, run(a), exact, strict=True)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        rounding = torch.finfo(a.dtype).eps * max(a.shape[-2:]) * right.abs().max()
        error, allowed = (ours - right).abs().max(), 4 * (theirs - right).abs().max() + 16 * rounding
        assert error <= allowed, f"result {i} is off by {error}, where {allowed} is allowed"
