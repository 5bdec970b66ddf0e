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

# Each of these vectors may have any sign or phase, and those that complete a basis are freer still. The numbers are
# those of the results that hold vectors. test_linear_algebra.py multiplies them together again.
ANY_PHASE = {"linalg.eigh": (1,), "linalg.svd": (0, 2), "svd": (0, 2)}

# The query is divided by 16. With the samples' scores near 100, the CPU's own kernel sometimes fails the comparison
# when it sums in another order. test_attention.py compares the mean error at such scores.
LARGE_SCORES = _names("torch.ops.aten._scaled_dot_product_flash_attention_for_cpu")

# Right in float32, but with an operator that runs on the CPU. An entry that no longer does so fails.
_FALLBACKS_BY_REASON = {
    "LAPACK's general eigenproblem and indefinite factorization, for which no lowering has been written": """
        linalg.eig linalg.eigvals linalg.ldl_factor linalg.ldl_factor_ex linalg.ldl_solve linalg.matrix_sqrth
    """,
    "a shape depends on the data": """
        nn.functional.ctc_loss
    """,
    "a special function that StableHLO lacks, and that no lowering has been written for": """
        igamma igammac special.airy_ai special.bessel_j0 special.bessel_j1 special.bessel_y0 special.bessel_y1
        special.modified_bessel_k0 special.modified_bessel_k1 special.scaled_modified_bessel_k0
        special.scaled_modified_bessel_k1 special.spherical_bessel_j0
    """,
    "rare in models, and no lowering has been written": """
        _segment_reduce.lengths _segment_reduce.offsets hash_tensor histogram histogramdd
        nn.functional.fractional_max_pool2d nn.functional.fractional_max_pool3d
        linalg.polar nn.functional.interpolate.inter-area
    """,
}
FALLBACKS = _names(" ".join(_FALLBACKS_BY_REASON.values()))

# The reason, the checks that fail for it, and the entries. One that passes is a failure.
_FAILURES = [
    (
        "XLA has no complex32",
        "float32 float64 bfloat16 float16 int64 int32 uint8 bool complex64 gradients degenerate extremes "
        "sharded sharded_gradients replay replayed_gradients",
        "chalf",
    ),
    ("XLA has no complex32", "float16", "complex polar view_as_complex"),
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
if torch.__version__ >= "2.15":
    _FAILURES.append(("two outputs that overlap are written in turn, and not refused", "errors", "aminmax"))


def reason(check, name):
    return next(
        (why for why, checks, names in _FAILURES if check in _names(checks) and name in _names(names)), None
    )
