// CPU kernels for our own grouped matmuls, so that they can be replayed. See lower/grouped_matmul.cpp.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <algorithm>

namespace lazuli::cpu {
namespace {

using at::Tensor;

// Calls `work(group, first row, count)`.
void for_each_group(const Tensor& ends, const std::optional<Tensor>& start, int64_t rows, const auto& work) {
  int64_t first = std::clamp<int64_t>(start && start->defined() ? start->item<int64_t>() : 0, 0, rows);
  for (int64_t group = 0; group < ends.size(0); ++group) {
    const int64_t end = std::clamp(ends[group].item<int64_t>(), first, rows);
    if (end > first) work(group, first, end - first);
    first = end;
  }
}

Tensor product(const Tensor& x, const Tensor& y, c10::ScalarType dtype) {
  return x.scalar_type() == dtype ? x.mm(y) : x.to(c10::kFloat).mm(y.to(c10::kFloat));
}

Tensor grouped_rows(const Tensor& x, const Tensor& matrices, const Tensor& ends,
                    const std::optional<Tensor>& start, c10::ScalarType dtype) {
  Tensor result = x.new_zeros({x.size(0), matrices.size(2)}, dtype);
  for_each_group(ends, start, x.size(0), [&](int64_t group, int64_t first, int64_t count) {
    result.narrow(0, first, count).copy_(product(x.narrow(0, first, count), matrices[group], dtype));
  });
  return result;
}

Tensor grouped_sums(const Tensor& x, const Tensor& y, const Tensor& ends, const std::optional<Tensor>& start,
                    c10::ScalarType dtype) {
  Tensor result = x.new_zeros({ends.size(0), x.size(0), y.size(1)}, dtype);
  for_each_group(ends, start, y.size(0), [&](int64_t group, int64_t first, int64_t count) {
    result[group].copy_(product(x.narrow(1, first, count), y.narrow(0, first, count), dtype));
  });
  return result;
}

TORCH_LIBRARY_IMPL(lazuli, CPU, library) {
  library.impl("grouped_rows", TORCH_FN(grouped_rows));
  library.impl("grouped_sums", TORCH_FN(grouped_sums));
}

}  // namespace
}  // namespace lazuli::cpu
