// Eigenvalues of Hermitian matrices and singular values, by Jacobi's rotations. A round rotates each row of
// the upper half with its partner in the lower half, and then moves the rows on as in a round-robin
// tournament. After a sweep of such rounds every two have met, and all are back in their places.
#include <cmath>
#include <limits>

#include "hlo/loop.h"
#include "hlo/target.h"
#include "lower/lowering.h"
#include "lower/matrices.h"
#include "lower/ordering.h"
#include "lower/qr.h"

namespace lazuli::lower {
namespace {

// About ten are usual, and clusters of values take up to three times as many.
constexpr int64_t kMostSweeps = 100;

double epsilon_of(DType dtype) {
  // A target without float64 emulates it as a pair of float32.
  if (real_dtype(dtype) == DType::kFloat64) return target().has.float64 ? 0x1p-52 : 0x1p-44;
  return 0x1p-23;
}

Value half_of(Value x, int64_t axis, int64_t which) {
  const int64_t half = x.size(axis) / 2;
  return slice_axis(x, axis, which * half, (which + 1) * half);
}

// Those that diagonalize [[upper, coupling], [conj(coupling), lower]], where they are wanted.
struct Rotations {
  Rotations(Value upper, Value lower, Value coupling, Value is_wanted) {
    const Value size = abs(coupling), ratio = (lower - upper) / (2 * size);
    const Value root = abs(ratio) + sqrt(1 + ratio * ratio), tangent = 1 / select(ratio < 0, -root, root);
    const Value real_cosine = 1 / sqrt(1 + tangent * tangent);
    const DType dtype = coupling.dtype();
    const Value phase =
        is_complex(dtype) ? make_complex(real(coupling) / size, imag(coupling) / size) : real_sign(coupling);
    cosine = select(is_wanted, convert(real_cosine, dtype), 1);
    sine = select(is_wanted, convert(tangent * real_cosine, dtype) * phase, 0);
  }

  // From the left to the rows of a stack, for axis 1, or as their adjoints from the right.
  Value apply(Value x, int64_t axis) const {
    const Value c = unsqueeze(cosine, 3 - axis), s = unsqueeze(axis == 1 ? sine : conj(sine), 3 - axis);
    const Value first = half_of(x, axis, 0), second = half_of(x, axis, 1);
    return concatenate({c * first - s * second, conj(s) * first + c * second}, axis);
  }

  Value cosine, sine;
};

Value with_next_partners(Value x, int64_t axis) {
  const int64_t half = x.size(axis) / 2;
  if (half == 1) return x;
  const auto part = [&](int64_t start, int64_t limit) { return slice_axis(x, axis, start, limit); };
  return concatenate(
      {part(0, 1), part(half, half + 1), part(1, half - 1), part(half + 1, 2 * half), part(half - 1, half)},
      axis);
}

// A round's rotated matrices and rotations, and whether any pair was not yet as good as done.
struct Round {
  Value matrices;
  Rotations rotations;
  Value was_needed;
};

// Gives the adjoint of the product of all the rotations, or NaN if they have not come to an end. `matrices`
// has an even number of rows.
Value sweep_until_done(Value matrices, Round (*play)(Value matrices)) {
  enum State : uint8_t { kMatrices, kProduct, kIsUnfinished, kSweeps };
  const int64_t size = matrices.size(1);
  const auto round = [&](Value /*round*/, const Values& state) {
    const Round played = play(state[kMatrices]);
    return Values{played.matrices, with_next_partners(played.rotations.apply(state[kProduct], 1), 1),
                  state[kIsUnfinished] | played.was_needed};
  };
  const Type pairs{DType::kBool, {matrices.size(0), size / 2}};
  const Values last = while_loop(
      {matrices, identity(matrices_like(matrices, size, size)), full(1, pairs),
       constant(int64_t{0}, DType::kInt32)},
      [](const Values& state) {
        return reduce_any(state[kIsUnfinished], {0, 1}) & (state[kSweeps] < kMostSweeps);
      },
      [&](const Values& state) {
        Values next = for_loop(size - 1, {state[kMatrices], state[kProduct], full(0, pairs)}, round);
        next.push_back(state[kSweeps] + 1);
        return next;
      });
  // Thousands of roundings have added up. One step of Newton and Schulz makes it unitary again.
  const Value rows = last[kProduct], excess = matrix_product(rows, adjoint(rows)) - identity(rows.type());
  return select(unreduce(reduce_any(last[kIsUnfinished], {1}), rows.dims(), {1, 2}),
                std::numeric_limits<double>::quiet_NaN(), rows - matrix_product(excess, rows) * 0.5);
}

// Makes a Hermitian matrix diagonal.
Round two_sided(Value a) {
  const Value diagonal = real(diagonal_of(a)), upper = half_of(diagonal, 1, 0),
              lower = half_of(diagonal, 1, 1);
  const Value coupling = diagonal_of(half_of(half_of(a, 1, 0), 2, 1));
  // The largest element was 1, so the second term is far below the rounding of the result.
  const double epsilon = epsilon_of(a.dtype());
  const Value is_needed = abs(coupling) > epsilon * (sqrt(abs(upper)) * sqrt(abs(lower)) + 1.0 / a.size(1));
  const Rotations rotations(upper, lower, coupling, is_needed);
  const Value is_cleared = abs(row_numbers(a) - column_numbers(a)) == a.size(1) / 2;
  a = select(is_cleared, 0, rotations.apply(rotations.apply(a, 1), 2));
  return {with_next_partners(with_next_partners(a, 1), 2), rotations, is_needed};
}

// Makes the rows orthogonal.
Round one_sided(Value x) {
  const Value first = half_of(x, 1, 0), second = half_of(x, 1, 1);
  const Value upper = reduce_sum(squared_magnitude(first), {2}),
              lower = reduce_sum(squared_magnitude(second), {2});
  const Value coupling = reduce_sum(first * conj(second), {2});
  // Rows of mere rounding errors would shrink for ever, and never be orthogonal.
  const double epsilon = epsilon_of(x.dtype());
  const Value matters = minimum(upper, lower) > epsilon * epsilon / 16;
  const Value rounding = epsilon * sqrt(upper) * sqrt(lower);
  const Rotations rotations(upper, lower, coupling, matters & (abs(coupling) > rounding));
  return {with_next_partners(rotations.apply(x, 1), 1), rotations,
          matters & (abs(coupling) > (2 + std::sqrt(x.size(2))) * rounding)};
}

// A stack in which each matrix has been divided by a power of two, so that its largest element is near 1.
struct Scaled {
  explicit Scaled(Value a) {
    const Value largest = reduce_max(abs(a), {1, 2});
    const bool is_wide = largest.dtype() == DType::kFloat64;
    if (is_wide && !target().has.float64) {
      scale = largest;
    } else {
      const Value bits = bitcast(largest, is_wide ? DType::kInt64 : DType::kInt32);
      scale = bitcast(bits & (is_wide ? int64_t{0x7FF} << 52 : int64_t{0xFF} << 23), largest.dtype());
    }
    scale = unsqueeze(select(scale == 0, 1, scale), 1);
    const Value each = unsqueeze(scale, 2);
    matrices = is_complex(a.dtype()) ? make_complex(real(a) / each, imag(a) / each) : a / each;
  }

  Value matrices;
  Value scale;  // [count, 1]
};

int64_t even(int64_t size) { return size + size % 2; }

Values eigenpairs(Value a, bool is_lower) {
  const int64_t size = a.size(1);
  const Value rows = row_numbers(a), columns = column_numbers(a);
  const Scaled scaled(select(rows == columns, convert(real(a), a.dtype()),
                             select(is_lower ? rows > columns : rows < columns, a, adjoint(a))));
  const Value vectors =
      with_size(sweep_until_done(with_size(scaled.matrices, even(size), even(size)), two_sided), size, size);
  const Value values = reduce_sum(real(matrix_product(vectors, scaled.matrices) * conj(vectors)), {2});
  const Values ascending = sorted(values, 1, Extreme::kMin);
  return {ascending[0] * scaled.scale, adjoint(take_rows(vectors, ascending[1]))};
}

// Gives S, U and Vh.
Values singular_triplets(Value a, bool is_full) {
  const int64_t size = a.size(2);
  if (a.size(1) < size) {
    const Values found = singular_triplets(adjoint(a), is_full);
    return {found[0], adjoint(found[2]), adjoint(found[1])};
  }
  const Scaled scaled(a);
  // R has the same right vectors as A.
  const Value square = a.size(1) == size
                           ? scaled.matrices
                           : upper_triangle(with_size(factor_qr(scaled.matrices).factors, size, size));
  const Value right =
      with_size(sweep_until_done(with_size(adjoint(square), even(size), size), one_sided), size, size);
  const Value images = matrix_product(right, adjoint(scaled.matrices));
  const Values descending = sorted(sqrt(reduce_sum(squared_magnitude(images), {2})), 1, Extreme::kMax);
  // Dividing the images by their lengths would fail for the short ones. QR also completes the basis.
  const Reflected qr = factor_qr(adjoint(take_rows(images, descending[1])));
  const Value vectors = take_rows(right, descending[1]);
  return {descending[0] * scaled.scale, columns_of_q(qr, is_full ? a.size(1) : size),
          select(unsqueeze(real(diagonal_of(qr.factors)) < 0, 2), -vectors, vectors)};
}

// `decompose` gets a stack, with zeros for each matrix that is not finite where `is_read`, and gives the
// values first. The results of such a matrix are NaN.
Values spectrum(Value a, Value is_read, const std::function<Values(Value)>& decompose) {
  const Value stack = as_stack(a), is_bad = reduce_any(is_read & ~is_finite(stack), {1, 2});
  fault_if(is_bad, ErrorKind::kLinAlg,
           "The algorithm failed to converge because the input matrix contained non-finite values");
  Values results = decompose(select(along(is_bad, stack.dims(), 0), 0, stack));
  fault_if(is_nan(results[0]), ErrorKind::kLinAlg,
           "The algorithm failed to converge because the input matrix is ill-conditioned");
  for (Value& result : results) {
    result = select(along(is_bad, result.dims(), 0), std::numeric_limits<double>::quiet_NaN(), result);
    result = from_stack(result, batch_of(a));
  }
  return results;
}

Value no_values(Value a) { return full(0, {real_dtype(a.dtype()), join(batch_of(a), {shorter_side(a)})}); }
Value no_vectors(Value a) { return full(0, {a.dtype(), {0}}); }

Values linalg_eigh(Value a, const std::string& triangle, bool gives_vectors) {
  if (only_matrices(a).numel() == 0) return {no_values(a), gives_vectors ? a : no_vectors(a)};
  const bool is_lower = triangle == "L" || triangle == "l";
  const Value is_read = is_lower ? row_numbers(a) >= column_numbers(a) : row_numbers(a) <= column_numbers(a);
  const Values found = spectrum(a, is_read, [&](Value stack) {
    const Values own = rewrites().syevd(stack, is_lower, gives_vectors);
    return own.empty() ? eigenpairs(stack, is_lower) : own;
  });
  return {found[0], gives_vectors ? found[1] : no_vectors(a)};
}
LOWER_AS("_linalg_eigh", linalg_eigh);

Values linalg_svd(Value a, bool is_full, bool gives_vectors, const std::optional<std::string>& driver) {
  require(!driver, "the keyword argument `driver=` is only supported on CUDA inputs with cuSOLVER backend");
  const int64_t rows = only_matrices(a).size(-2), columns = a.size(-1), inner = shorter_side(a);
  const Values found = a.numel() == 0
                           ? Values{no_values(a), identity(matrices_like(a, rows, is_full ? rows : inner)),
                                    identity(matrices_like(a, is_full ? columns : inner, columns))}
                           : spectrum(a, constant(int64_t{1}, DType::kBool), [&](Value stack) {
                               const Values own = rewrites().gesdd(stack, is_full, gives_vectors);
                               return own.empty() ? singular_triplets(stack, is_full) : own;
                             });
  return gives_vectors ? Values{found[1], found[0], found[2]}
                       : Values{no_vectors(a), found[0], no_vectors(a)};
}
LOWER_AS("_linalg_svd", linalg_svd, Strides::kColumnMajor);

}  // namespace
}  // namespace lazuli::lower
