"""Every known way in which an OpInfo entry differs from the CPU, with the reason."""

import torch


def _names(text):
    return set(text.split())


# Not run. test_faults.py checks that the first are refused.
NOT_DENSE = _names("sparse.sampled_addmm sparse.mm.reduce to_sparse")
CUDA_ONLY = _names("""
    jiterator_unary jiterator_binary jiterator_4inputs_with_extra_args jiterator_binary_return_by_ref
    jiterator_2inputs_2outputs
""")

# Only the dtypes, shapes and contiguity are compared. So it is for any sample that draws random numbers.
UNINITIALISED = _names("empty empty_like empty_permuted empty_strided new_empty new_empty_strided")

# These may point to any of several equal elements, so in the dtypes where that happens, the elements are
# compared instead of their positions. The number is the position of the argument `dim`.
ANY_OF_EQUALS = {"argsort": 1, "kthvalue": 2, "mode": 1, "sort": 1, "topk": 2}

# Right in float32, but with an operator that runs on the CPU. An entry that no longer does so fails.
_FALLBACKS_BY_REASON = {
    "LAPACK": """
        cholesky cholesky_inverse cholesky_solve geqrf logdet lu lu_solve lu_unpack matrix_exp norm.nuc ormqr
        pca_lowrank pinverse qr svd svd_lowrank triangular_solve linalg.cholesky linalg.cholesky_ex
        linalg.cond linalg.det linalg.eig linalg.eigh linalg.eigvals linalg.eigvalsh
        linalg.householder_product linalg.inv linalg.inv_ex linalg.ldl_factor linalg.ldl_factor_ex
        linalg.ldl_solve linalg.lstsq linalg.lstsq.grad_oriented linalg.lu linalg.lu_factor
        linalg.lu_factor_ex linalg.lu_solve linalg.matrix_norm linalg.matrix_power linalg.matrix_rank
        linalg.matrix_rank.hermitian linalg.matrix_sqrth linalg.norm linalg.pinv
        linalg.pinv.hermitian linalg.pinv.singular linalg.qr linalg.slogdet linalg.solve linalg.solve_ex
        linalg.solve_triangular linalg.svd linalg.svdvals linalg.tensorinv linalg.tensorsolve
    """,
    "a shape depends on the data": """
        argwhere combinations masked_select nn.functional.ctc_loss nonzero repeat_interleave unique
        unique_consecutive
    """,
    "a special function that StableHLO lacks, and that no lowering has been written for": """
        igamma igammac polygamma.polygamma_n_0 polygamma.polygamma_n_1 polygamma.polygamma_n_2
        polygamma.polygamma_n_3 polygamma.polygamma_n_4 special.polygamma.special_polygamma_n_0
        special.airy_ai special.bessel_j0 special.bessel_j1 special.bessel_y0 special.bessel_y1
        special.chebyshev_polynomial_t special.chebyshev_polynomial_u special.chebyshev_polynomial_v
        special.chebyshev_polynomial_w special.hermite_polynomial_h special.hermite_polynomial_he
        special.laguerre_polynomial_l special.legendre_polynomial_p special.modified_bessel_k0
        special.modified_bessel_k1 special.ndtri special.scaled_modified_bessel_k0
        special.scaled_modified_bessel_k1 special.shifted_chebyshev_polynomial_t
        special.shifted_chebyshev_polynomial_u special.shifted_chebyshev_polynomial_v
        special.shifted_chebyshev_polynomial_w special.spherical_bessel_j0 special.zeta
    """,
    "rare in models, and no lowering has been written": """
        _segment_reduce.lengths _segment_reduce.offsets hash_tensor histogram histogramdd
        nn.functional.fractional_max_pool2d nn.functional.fractional_max_pool3d
    """,
}
FALLBACKS = _names(" ".join(_FALLBACKS_BY_REASON.values()))
if torch.__version__ >= "2.14":  # It composes this one without a mask.
    FALLBACKS.remove("combinations")

# The reason, the checks that fail for it, and the entries. One that passes is a failure.
_FAILURES = [
    (
        "XLA has no complex32",
        "float32 float64 bfloat16 float16 int64 int32 uint8 bool complex64 gradients degenerate extremes "
        "sharded sharded_gradients replay replayed_gradients",
        "chalf",
    ),
    ("XLA has no complex32", "float16", "complex view_as_complex"),
    ("casting NaN or an infinity to an integer is undefined", "extremes", "byte char short int long"),
    (
        "only the CPU's own kernel raises RuntimeError; other devices raise IndexError",
        "errors",
        "narrow_copy",
    ),
    (
        "the CPU's kernel resizes self instead of refusing to broadcast it",
        "in_place replayed_in_place",
        "addbmm",
    ),
    ("the CPU's kernel ignores the strides of out", "out", "narrow_copy nn.functional.avg_pool3d"),
    ("the CPU accepts no sample with out= either", "out", "_batch_norm_with_update equal histogramdd"),
]


def reason(check, name):
    return next(
        (why for why, checks, names in _FAILURES if check in _names(checks) and name in _names(names)), None
    )
