"""Factorizations and solves, on the CPU's LAPACK kernels and as the plain StableHLO that other targets get."""

import functools

import pytest
import torch
from support import assert_same_as_cpu, executions, to_cpu, to_device
from targets.programs import PLATFORMS, only_recording, program, unknown
from torch import linalg
from torch.utils._pytree import tree_leaves

import torch_xla
import torch_xla.debug.metrics as met
from operators.linear_algebra import (
    OF_ANY_MATRICES,
    USES,
    assert_as_accurate_as_cpu,
    eye_like,
    general,
    with_gradient,
)
from operators.opinfo import assert_matches_cpu, calls_of, entries_for
from operators.test_opinfo import gradients_of, has_gradients

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def plain(monkeypatch):
    monkeypatch.setenv("LAZULI_KERNELS", "0")


@pytest.mark.parametrize(
    "function", [torch.linalg.cholesky_ex, torch.linalg.inv_ex], ids=lambda f: f.__name__
)
def test_two_results_are_written_to_empty_outs(function, device):
    matrix, outs = (
        torch.eye(3) * 4,
        (torch.empty(0, device=device), torch.empty(0, dtype=torch.int32, device=device)),
    )
    function(matrix.to(device), out=outs)
    torch.testing.assert_close([out.cpu() for out in outs], list(function(matrix)))


@pytest.fixture(params=["kernels", slow("plain")])
def either_form(request):
    if request.param == "plain":
        request.getfixturevalue("plain")


def quick_for(names):
    return [name if name in names.split() else slow(name) for name in USES]


def check(name, a):
    assert_as_accurate_as_cpu(functools.partial(with_gradient, USES[name]), a, a.to("xla"))
    assert met.executed_fallback_ops() == []


@pytest.mark.usefixtures("plain")
@pytest.mark.parametrize("name", quick_for("cholesky inv qr"))
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2, 7, 7), torch.float32),
        slow((1, 1), torch.float32),
        slow((3, 3), torch.float32),
        slow((2, 3, 6, 6), torch.complex64),
        slow((2, 131, 131), torch.float32),
        slow((131, 131), torch.complex128),
        slow((300, 300), torch.float64),
    ],
    ids=str,
)
def test_plain_forms_of_square_matrices(name, shape, dtype):
    check(name, general(*shape, dtype=dtype))


@pytest.mark.usefixtures("plain")
@pytest.mark.parametrize("name", OF_ANY_MATRICES)
@pytest.mark.parametrize(
    "shape", [slow((2, 9, 4)), slow((3, 140)), slow((150, 131)), slow((131, 150))], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_plain_forms_of_tall_and_wide_matrices(name, shape, dtype):
    check(name, general(*shape, dtype=dtype))


@pytest.mark.usefixtures("plain")
def test_plain_forms_of_several_panels():
    a = general(131, 131)

    def factors(a):
        return [linalg.cholesky(a @ a.mT), *linalg.lu_factor(a), *linalg.qr(a)]

    assert_as_accurate_as_cpu(factors, a, a.to("xla"))


@pytest.mark.parametrize("name", quick_for("solve_triangular cholesky lu qr ormqr eigh svd det"))
@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.complex128)], ids=str)
def test_kernels(name, dtype):
    check(name, general(5, 40, 40, dtype=dtype))


def is_linear_algebra(entry):
    words = ("linalg.", "chol", "lu", "qr", "geqrf", "ormqr", "svd", "pinverse", "logdet", "triangular")
    return entry.full_name.startswith(words)


@pytest.mark.slow
@pytest.mark.usefixtures("plain")
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize(
    "entry", list(filter(is_linear_algebra, entries_for(torch.complex64))), ids=lambda entry: entry.full_name
)
def test_opinfo_in_the_plain_form(entry, dtype):
    assert_matches_cpu(entry, lambda call: call(entry), calls_of(entry, dtype))
    if has_gradients(entry) and dtype == torch.float32:
        assert_matches_cpu(entry, gradients_of(entry), calls_of(entry, dtype, requires_grad=True))


def hard_matrices():
    x = general(12, 12)
    vectors = linalg.qr(x).Q
    return torch.stack(
        [
            torch.zeros(12, 12),
            torch.eye(12),
            torch.ones(12, 12),
            x[:, :3] @ x[:, :3].T,
            vectors * torch.tensor([1.0, -1, 2]).repeat(4) @ vectors.T,
            vectors * torch.logspace(0, -12, 12) @ vectors.T,
            (x + x.T) * 1e30,
            (x + x.T) * 1e-25,
        ]
    )


@pytest.mark.usefixtures("plain")
def test_spectra_with_repeated_zero_huge_and_tiny_values():
    a = hard_matrices()
    size = a.abs().amax((1, 2), keepdim=True).clamp(min=1e-30)
    close = functools.partial(torch.testing.assert_close, rtol=0, atol=2e-5)
    (values, vectors), (left, singular, right) = to_cpu((linalg.eigh(a.to("xla")), linalg.svd(a.to("xla"))))
    close(values / size[:, 0], linalg.eigvalsh(a) / size[:, 0])
    close(singular / size[:, 0], linalg.svdvals(a) / size[:, 0])
    close(vectors * values[:, None] @ vectors.mT / size, a / size)
    close(left * singular[:, None] @ right / size, a / size)
    for basis in vectors, left, right:
        close(basis @ basis.mT, eye_like(a).expand_as(a))


@pytest.mark.slow
@pytest.mark.usefixtures("plain")
def test_reflectors_of_huge_tiny_and_cleared_columns():
    x = general(5, 4)
    scales = torch.tensor([1e30, 1e-25, 1, 1])[:, None, None]
    a = torch.stack([x, x, x.triu(), x * 0]) * scales

    def scaled_qr(a, scales):
        q, r = linalg.qr(a, "complete")
        return q, r / scales

    assert_same_as_cpu(scaled_qr, a, scales)


def failures():
    """A good matrix, and two that fail in their third and first columns."""
    return torch.stack([torch.eye(4) * 2, torch.diag(torch.tensor([1.0, 2, 0, 0])), torch.zeros(4, 4)])


@pytest.mark.usefixtures("either_form")
def test_info_says_where_each_matrix_failed_and_the_others_are_right():
    def attempts(a):
        found = [linalg.cholesky_ex(a), linalg.inv_ex(a), linalg.solve_ex(a, a), linalg.cholesky_ex(a - 1)]
        return (
            [(result[0], info) for result, info in found[:3]],
            found[3].info,
            linalg.lu_factor_ex(a),
            a.det(),
        )

    assert_same_as_cpu(attempts, failures())


@pytest.mark.usefixtures("either_form")
@pytest.mark.parametrize(
    "use",
    [
        linalg.cholesky,
        linalg.inv,
        torch.cholesky_inverse,
        lambda a: linalg.solve(a, a),
        lambda a: linalg.lu_factor(a).LU,
        lambda a: linalg.eigvalsh(a / a),
        lambda a: linalg.svdvals(a / a),
        slow(lambda a: linalg.inv(a, out=a.new_empty(0))),
        slow(lambda a: linalg.matrix_power(a, -2)),
        slow(lambda a: linalg.tensorinv(a[1], 1)),
        slow(lambda a: linalg.tensorsolve(a[1], a[0, 0])),
        slow(lambda a: linalg.lstsq(a, a, driver="gels").solution),
        slow(lambda a: linalg.lu_solve(a[0], a[0, 0].int(), a)),
        slow(torch.vmap(linalg.inv)),
        slow(torch.inference_mode()(linalg.cholesky)),
    ],
)
def test_a_failure_raises_the_cpus_exception_by_the_next_read(use):
    with pytest.raises(RuntimeError) as on_cpu:
        use(failures())
    with pytest.raises(RuntimeError) as on_device:
        use(failures().to("xla")).cpu()
    assert on_device.type is on_cpu.type
    assert_same_as_cpu(linalg.inv, failures()[0])


@pytest.mark.usefixtures("either_form")
def test_a_zero_on_the_diagonal_gives_no_finite_solution():
    found = linalg.solve_triangular(*to_device((failures(), torch.ones(4, 1))), upper=True).cpu()
    assert found.isfinite().all(1).flatten().tolist() == [True, False, False]


@pytest.mark.slow
def test_lu_without_pivoting_works_as_on_cuda():
    a = general(6, 6) + 3 * torch.eye(6)
    permutation, lower, upper = to_cpu(linalg.lu(a.flip(0).to("xla"), pivot=False))
    assert permutation.numel() == 0
    torch.testing.assert_close(lower.tril() @ upper.triu(), a.flip(0), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "use",
    [
        *(linalg.cholesky_ex, linalg.inv, linalg.lu_factor, linalg.lu, linalg.qr, torch.geqrf, linalg.eigh),
        *(linalg.svd, torch.cholesky_inverse, linalg.matrix_exp, lambda a: linalg.solve(a, a)),
        lambda a: linalg.solve_triangular(a, a, upper=True),
        lambda a: torch.cholesky_solve(a, a),
    ],
)
def test_results_have_the_cpus_strides(use):
    a = general(2, 3, 3)
    assert [y.stride() for y in tree_leaves(use(a.to("xla")))] == [y.stride() for y in tree_leaves(use(a))]


def text_of(name, size, platform):
    with only_recording():
        return program(platform, tree_leaves(USES[name](unknown(2, size, size))))


@pytest.mark.parametrize("name", quick_for("cholesky inv qr eigh svd"))
def test_programs_are_plain_and_do_not_grow_with_the_matrix(name):
    for platform in PLATFORMS:
        small, large = (text_of(name, size, platform) for size in (512, 4096))
        assert small.count("\n") == large.count("\n")
        assert "custom_call" not in large
        assert platform != "tpu" or "f64>" not in large


@pytest.mark.parametrize("use", [linalg.cholesky, linalg.inv, linalg.qr, linalg.svd, linalg.matrix_exp])
def test_the_precision_of_matmuls_does_not_reach_them(use):
    torch_xla.backends.set_mat_mul_precision("default")
    try:
        with only_recording():
            text = program("tpu", tree_leaves(use(unknown(300, 300))))
    finally:
        torch_xla._XLAC.set_matmul_precision(None)
    assert "HIGHEST" in text and "precision DEFAULT" not in text


def test_pytorchs_setting_does_not_reach_their_gradients():
    torch.set_float32_matmul_precision("medium")
    try:
        with only_recording():
            text = program("tpu", with_gradient(linalg.cholesky, unknown(8, 8)))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert "HIGHEST" in text and "precision DEFAULT" not in text


def delta_rule_loss(weight, x):
    """Each chunk of a gated delta rule solves a unit triangular system."""
    keys = torch.nn.functional.normalize(x @ weight, dim=-1).unflatten(0, (2, 8))
    gates = keys.sum(-1, keepdim=True).sigmoid()
    mixed = linalg.solve_triangular((gates * keys) @ keys.mT, gates * keys, upper=False, unitriangular=True)
    return (mixed - 0.3).square().mean()


def covariance(weight, x):
    features = x @ weight
    return (-(features[:, None] - features).square().sum(-1) / 8).exp() + 0.1 * eye_like(x @ x.T)


def gaussian_process_loss(weight, x):
    prior = torch.distributions.MultivariateNormal(x[:, 1] * 0, covariance(weight, x), validate_args=False)
    return -prior.log_prob(x[:, 0]) / len(x)


def marginal_likelihood_loss(weight, x):
    """It takes more jitter wherever less was not enough, which here it is not."""
    kernel = covariance(weight, x) - 2 * eye_like(x @ x.T)
    failed = linalg.cholesky_ex(kernel).info != 0
    factor = linalg.cholesky(kernel + failed * 2.5 * eye_like(kernel))
    targets = x[:, :1]
    return ((targets * torch.cholesky_solve(targets, factor)).sum() + torch.logdet(factor @ factor.T)) / len(
        x
    )


def inverse_root(statistics):
    values, vectors = linalg.eigh(statistics)
    return vectors * values**-0.25 @ vectors.T


def train(loss_of, uses_shampoo, device):
    generator = torch.Generator().manual_seed(0)
    weight, x = (torch.randn(shape, generator=generator).to(device) for shape in ((6, 4), (16, 6)))
    left, right = (torch.eye(size, device=device) / 10 for size in weight.shape)
    torch_xla.sync()
    met.clear_all()
    for _ in range(3):
        grad = torch.func.grad(loss_of)(weight, x)
        if uses_shampoo:
            left, right = left + grad @ grad.T, right + grad.T @ grad
            grad = inverse_root(left) @ grad @ inverse_root(right)
        weight = weight - 0.1 * grad
        torch_xla.sync()
    return weight


@pytest.mark.compiled
@pytest.mark.usefixtures("either_form")
@pytest.mark.parametrize(
    ("loss_of", "uses_shampoo"),
    [(delta_rule_loss, True), (gaussian_process_loss, False), (marginal_likelihood_loss, False)],
)
def test_a_training_step_is_one_program(loss_of, uses_shampoo):
    expected = train(loss_of, uses_shampoo, "cpu")
    found = train(loss_of, uses_shampoo, "xla")
    assert (executions(), met.executed_fallback_ops()) == (3, [])
    torch.testing.assert_close(found.cpu(), expected)
