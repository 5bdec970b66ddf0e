// Layer normalisation, and sums down the columns of a matrix. Each reads its operands from memory once.
#include <c10/util/BFloat16.h>

#include <cmath>
#include <utility>

#include "backends/cpu/kernels/routines.h"

namespace lazuli::cpu {
namespace {

// Rows are summed in float32 in runs of this length, and the runs in float64.
constexpr int64_t kRun = 64;

struct Rows {
  int64_t first, end, width;
};

// `add(rows, sums)` adds a run's terms to `count` sums. The order of the additions depends on the shape
// alone.
template <typename Add>
std::vector<double> sum_over_rows(const Call& call, int64_t count, Add add) {
  constexpr int64_t kSmallestPart = int64_t{1} << 15, kMostParts = 32;
  const int64_t rows = call.operands[0].type.dims[0], width = call.operands[0].type.dims[1];
  const int64_t parts =
      std::clamp<int64_t>(std::min(rows / kRun, rows * width / kSmallestPart), 1, kMostParts);
  std::vector<double> totals(parts * count);
  call.pool.run(parts, [&](int64_t part) {
    const Share share(rows, parts, part);
    std::vector<float> sums(count);
    for (int64_t first = share.first, end = first + share.size; first < end; first += kRun) {
      vectorized([&] { add(Rows{first, std::min(first + kRun, end), width}, sums.data()); });
      for (int64_t j = 0; j < count; ++j) totals[part * count + j] += std::exchange(sums[j], 0.0F);
    }
  });
  for (int64_t part = 1; part < parts; ++part) {
    for (int64_t j = 0; j < count; ++j) totals[j] += totals[part * count + j];
  }
  totals.resize(count);
  return totals;
}

void store(std::span<const double> totals, const Call& call, size_t first_result) {
  for (size_t i = first_result; i < call.results.size(); ++i) {
    const int64_t width = call.results[i].type.numel();
    std::copy_n(totals.begin() + static_cast<int64_t>(i - first_result) * width, width, call.out(i));
  }
}

// Calls `use` with the matrix's elements, in their own type.
template <typename Use>
void with_elements(const Array& matrix, Use use) {
  matrix.is_narrow() ? use(reinterpret_cast<const c10::BFloat16*>(matrix.data))
                     : use(reinterpret_cast<const float*>(matrix.data));
}

template <typename X>
void add_rows(Rows rows, const X* x, float* __restrict sums) {
  for (int64_t i = rows.first; i < rows.end; ++i) {
    for (int64_t j = 0; j < rows.width; ++j) sums[j] += static_cast<float>(x[i * rows.width + j]);
  }
}

// Adds x - x_center, and then its product with y - y_center. A null center is zero.
template <typename X, typename Y>
void add_products(Rows rows, const X* x, const float* x_center, const Y* y, const float* y_center,
                  float* __restrict sums, float* __restrict products) {
  for (int64_t i = rows.first; i < rows.end; ++i) {
    for (int64_t j = 0; j < rows.width; ++j) {
      const float term = static_cast<float>(x[i * rows.width + j]) - (x_center != nullptr ? x_center[j] : 0);
      sums[j] += term;
      products[j] += term * (static_cast<float>(y[i * rows.width + j]) - y_center[j]);
    }
  }
}

std::vector<double> plain_sums(const Call& call) {
  return sum_over_rows(call, call.operands[0].type.dims[1], [&](Rows rows, float* sums) {
    with_elements(call.operands[0], [&](const auto* x) { add_rows(rows, x, sums); });
  });
}

void normalize(const Call& call, Rows rows) {
  const float *const weight = call.in(1), *const bias = call.in(2), epsilon = *call.in(3);
  const auto count = static_cast<float>(rows.width);
  for (int64_t i = rows.first; i < rows.end; ++i) {
    const float* const x = call.in(0) + i * rows.width;
    float* __restrict const y = call.out(0) + i * rows.width;
    float sum = 0, squares = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t j = 0; j < rows.width; ++j) sum += x[j] - x[0];
    const float mean = x[0] + sum / count;
#pragma omp simd reduction(+ : squares)
    for (int64_t j = 0; j < rows.width; ++j) squares += (x[j] - mean) * (x[j] - mean);
    const float factor = 1 / std::sqrt(squares / count + epsilon);
    for (int64_t j = 0; j < rows.width; ++j) y[j] = (x[j] - mean) * factor * weight[j] + bias[j];
    call.out(1)[i] = mean;
    call.out(2)[i] = factor;
  }
}

void normalize_backward(const Call& call, Rows rows, float* __restrict of_weight, float* __restrict of_bias) {
  const float* const weight = call.in(4);
  const auto count = static_cast<float>(rows.width);
  for (int64_t i = rows.first; i < rows.end; ++i) {
    const float *const gradient = call.in(0) + i * rows.width, *const x = call.in(1) + i * rows.width;
    const float mean = call.in(2)[i], factor = call.in(3)[i];
    float* __restrict const of_x = call.out(0) + i * rows.width;
    float sum = 0, products = 0;
#pragma omp simd reduction(+ : sum, products)
    for (int64_t j = 0; j < rows.width; ++j) {
      const float standard = (x[j] - mean) * factor, scaled = gradient[j] * weight[j];
      sum += scaled;
      products += scaled * standard;
      of_weight[j] += gradient[j] * standard;
      of_bias[j] += gradient[j];
    }
    for (int64_t j = 0; j < rows.width; ++j)
      of_x[j] =
          (gradient[j] * weight[j] - sum / count - (x[j] - mean) * factor * (products / count)) * factor;
  }
}

void sums_of_matrix(const Call& call) {
  if (call.operands.size() == 1) return store(plain_sums(call), call, 0);
  const int64_t width = call.operands[0].type.dims[1];
  const auto add = [&](Rows rows, float* sums) {
    with_elements(call.operands[0], [&](const auto* x) {
      with_elements(call.operands[1], [&](const auto* y) {
        add_products(rows, x, nullptr, y, call.in(2), sums, sums + width);
      });
    });
  };
  store(sum_over_rows(call, 2 * width, add), call, 0);
}

// In two passes: the mean of the squares would lose a small variance beside a large mean.
void moments_of_matrix(const Call& call) {
  const auto count = static_cast<double>(call.operands[0].type.dims[0]);
  const int64_t width = call.operands[0].type.dims[1];
  float* const mean = call.out(0);
  std::ranges::transform(plain_sums(call), mean, [&](double sum) { return static_cast<float>(sum / count); });
  const auto totals = sum_over_rows(call, 2 * width, [&](Rows rows, float* sums) {
    with_elements(call.operands[0],
                  [&](const auto* x) { add_products(rows, x, mean, x, mean, sums, sums + width); });
  });
  for (int64_t j = 0; j < width; ++j) call.out(1)[j] = static_cast<float>(totals[width + j] / count);
}

// With enough matrices a thread takes whole ones, which then stay in its cache.
void for_each_matrix(const Call& call, void (*routine)(const Call&)) {
  const hlo::Dims& dims = call.operands[0].type.dims;
  if (dims.size() == 2) return routine(call);
  const bool are_many = dims[0] >= call.pool.threads();
  (are_many ? call.pool : call.pool.alone()).run(dims[0], [&](int64_t index) {
    Call own{call.operands, call.results, call.numbers, are_many ? call.pool.alone() : call.pool};
    for (auto* const arrays : {&own.operands, &own.results}) {
      for (Array& array : *arrays) {
        array.type.dims.erase(array.type.dims.begin());
        array.data += index * array.type.bytes();
      }
    }
    routine(own);
  });
}

}  // namespace

void layer_norm(const Call& call) {
  const hlo::Dims& dims = call.operands[0].type.dims;
  call.pool.run_ranges(dims[0], 2 * dims[1], [&](int64_t first, int64_t end) {
    vectorized([&] { normalize(call, {first, end, dims[1]}); });
  });
}

void layer_norm_gradient(const Call& call) {
  const int64_t width = call.operands[0].type.dims[1];
  store(sum_over_rows(call, 2 * width,
                      [&](Rows rows, float* sums) { normalize_backward(call, rows, sums, sums + width); }),
        call, 1);
}

void column_sums(const Call& call) { for_each_matrix(call, sums_of_matrix); }
void column_moments(const Call& call) { for_each_matrix(call, moments_of_matrix); }

}  // namespace lazuli::cpu
