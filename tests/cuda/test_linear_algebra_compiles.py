"""XLA's CUDA compiler takes the loops over several panels, which OpInfo's small matrices do not reach."""

import pytest
import torch
from operators.linear_algebra import USES, with_gradient

import torch_xla


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cholesky", "solve", "ormqr", "eigh", "svd", "matrix_exp"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
def test_large_matrices_compile(name, dtype):
    a = torch.zeros(2, 1000, 1000, dtype=dtype).to("xla")
    step = USES[name] if dtype.is_complex else lambda a: with_gradient(USES[name], a)
    assert torch_xla.plan(step, a).kernels > 0
