// What a program may call. kernel.h gives the operands and results of each.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "backends/cpu/array.h"
#include "backends/cpu/kernels/instructions.h"
#include "backends/cpu/kernels/pool.h"

namespace lazuli::cpu {

struct Call {
  std::vector<Array> operands;
  std::vector<Array> results;
  std::span<const int64_t> numbers;
  Pool pool;

  const float* in(size_t i) const { return reinterpret_cast<const float*>(operands[i].data); }
  float* out(size_t i) const { return reinterpret_cast<float*>(results[i].data); }
};

void matmul(const Call& call);
void grouped_rows(const Call& call);
void grouped_sums(const Call& call);
void narrow_matmul(const Call& call);  // What `matmul` does with bfloat16.
void few_rows_matmul(const Call& call);
void convolution(const Call& call);
void input_gradient(const Call& call);
void filter_gradient(const Call& call);
void attention(const Call& call);
void attention_gradient(const Call& call);
void few_queries_attention(const Call& call);
void layer_norm(const Call& call);
void layer_norm_gradient(const Call& call);
void argmax(const Call& call);
void sums_of_squares(const Call& call);
void column_sums(const Call& call);
void column_moments(const Call& call);
void adam(const Call& call);
void replace_slices(const Call& call);
void random_bits(const Call& call);
void trsm(const Call& call);
void potrf(const Call& call);
void getrf(const Call& call);
void geqrf(const Call& call);
void orgqr(const Call& call);
void ormqr(const Call& call);
void syevd(const Call& call);
void gesdd(const Call& call);

}  // namespace lazuli::cpu
