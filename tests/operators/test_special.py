"""Special functions, over more of their range than OpInfo's samples reach."""

import math

import pytest
import torch
from support import assert_same_as_cpu
from torch import special

DTYPES = [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ndtri_keeps_its_digits_in_the_tails(dtype):
    tails = torch.logspace(-37 if dtype == torch.float32 else -300, -0.31, 200, dtype=dtype)
    assert_same_as_cpu(special.ndtri, torch.cat([tails, 1 - tails, torch.tensor([0, 0.5, -1, 2, math.nan])]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_zeta_far_from_and_below_zero(dtype):
    x = torch.tensor([0.5, 1, 1.001, 2, 2.5, 3, 20, 200], dtype=dtype)
    q = torch.tensor([-1000.25, -30.75, -2, -0.25, 0, 1e-3, 1, 2.5, 1e6], dtype=dtype)
    assert_same_as_cpu(special.zeta, x[:, None], q)


@pytest.mark.parametrize(
    "name",
    [
        "chebyshev_polynomial_u",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in dir(special)
            if "_polynomial_" in name and name != "chebyshev_polynomial_u"
        ),
    ],
)
def test_polynomials_of_high_degree(name):
    x = torch.tensor([-1.25, -1, -0.7, 0, 0.3, 0.99, 1, 1.25], dtype=torch.float64)
    degrees = torch.tensor([-2, -0.5, 0, 1, 2.9, 8, 9, 30, 101], dtype=torch.float64)
    assert_same_as_cpu(getattr(special, name), x[:, None], degrees)


def test_a_degree_that_would_take_too_long_is_refused(device):
    with pytest.raises(ValueError, match="degree may be at most"):
        special.legendre_polynomial_p(torch.tensor([0.5], device=device), 10**12).cpu()
