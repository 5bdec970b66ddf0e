// What the lowerings of linear algebra are written in. Matrices are in the last two axes, and the axes before
// them are the batch. A stack has exactly one of those.
#pragma once

#include "hlo/rewrites.h"
#include "lower/common.h"

namespace lazuli::lower {

// Refuses the dtypes that LAPACK lacks, and a tensor with fewer than two dimensions.
Value only_matrices(Value x);

Dims batch_of(Value x);
int64_t shorter_side(Value x);

// The type of x, but for the size of its matrices.
Type matrices_like(Value x, int64_t rows, int64_t columns);

// Between a batch and a stack, whose entries have `rank` dimensions. The partitioner may split only the
// batch.
Value as_stack(Value x, int64_t rank = 2);
Value from_stack(Value stack, const Dims& batch);

// Broadcasts the batch, and leaves the last `rank` dimensions.
Value with_batch(Value x, const Dims& batch, int64_t rank = 2);

// Each element's row, or column, as int32 that broadcasts against x.
Value row_numbers(Value x);
Value column_numbers(Value x);

Value identity(const Type& type);
Value transposed(Value x);
Value adjoint(Value x);
Value diagonal_of(Value x);
Value upper_triangle(Value x);
Value unit_lower_triangle(Value x);

// Cuts off the last rows and columns, or adds zeros there.
Value with_size(Value x, int64_t rows, int64_t columns);

// Of a stack, from a position that is known only as the program runs.
Value rows_at(Value x, Value first, int64_t count);
Value columns_at(Value x, Value first, int64_t count);

// Row i of each matrix of a stack becomes its row order[i]. `order` is [count, rows].
Value take_rows(Value x, Value order);

// With all the bits of its operands, whatever precision the user has chosen for matmuls.
Value matrix_product(Value x, Value y);

// The batches broadcast. A zero on the diagonal gives infinities or NaN.
Value solve_triangular(Value a, Value b, const TriangularSystem& system);

// LAPACK's `info`: 1 + the position of the first that is true along the last axis, or else 0.
Value first_failure(Value has_failed);

// A factorization goes through its columns in panels of equal width, and so pads the last. Within a panel it
// takes one column at a time, and it brings the other panels up to date with matmuls.
struct Panels {
  explicit Panels(int64_t columns);

  int64_t padded() const { return count * width; }

  int64_t count;
  int64_t width;
};

}  // namespace lazuli::lower
