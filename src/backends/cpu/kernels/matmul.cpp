// Matmuls, alone, in batches and in groups. The dense loops run near the machine's peak once their right side
// is a narrow panel in the cache, so all that is done here is to cut the work up and pack the panels.
#include <algorithm>
#include <array>
#include <limits>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "backends/cpu/dense/transpose.h"
#include "backends/cpu/kernels/routines.h"

namespace lazuli::cpu {
namespace {

// A panel of y is kDepth x kPanel. It stays in the cache while the rows of a tile pass by.
constexpr int64_t kPanel = 64, kDepth = 512, kTileRows = 512, kTileColumns = 512;
// With so few rows, packing y would cost more than the matmul.
constexpr int64_t kFewRows = 4;
constexpr int64_t kSmallestTask = int64_t{1} << 21;  // In multiplications.

// The pieces of rows that are packed are too short for the processor to fetch the next ones by itself.
constexpr int64_t kRowsAhead = 8;

struct Matrix {
  const float* data;
  int64_t stride;  // Between rows, or between columns if it is transposed.
  bool is_transposed;

  const float* at(int64_t row, int64_t column) const {
    return data + (is_transposed ? column * stride + row : row * stride + column);
  }
};

// Copies a block into row-major order. Column j goes into panel j / kPanel if `panel_size` is not 0.
void pack(Matrix from, int64_t rows, int64_t columns, float* __restrict to, int64_t to_stride,
          int64_t panel_size) {
  const auto place = [&](int64_t row, int64_t column) {
    return to + row * to_stride + (panel_size == 0 ? column : column / kPanel * panel_size + column % kPanel);
  };
  int64_t done_rows = rows, done_columns = columns / kPanel * kPanel;
  if (from.is_transposed) {
    done_rows = rows / 8 * 8;
    done_columns = columns / 8 * 8;
    for (int64_t j = 0; j < done_columns; j += 8) {
      for (int64_t i = 0; i < done_rows; i += 8) {
        for (int64_t k = i % 16 / 2; k < i % 16 / 2 + 4; ++k)
          __builtin_prefetch(from.at(i, j + kRowsAhead + k), 0, 2);
        transpose_block(from.at(i, j), from.stride, place(i, j), to_stride);
      }
    }
  }
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < done_columns && !from.is_transposed; j += kPanel) {
      const auto* const source = reinterpret_cast<const Eight*>(from.at(i, j));
      auto* const target = reinterpret_cast<Eight*>(place(i, j));
#pragma GCC unroll 8
      for (int part = 0; part < kPanel / 8; ++part) {
        if (part % 2 == 0) __builtin_prefetch(from.at(i + kRowsAhead, j + 8 * part), 0, 2);
        target[part] = source[part];
      }
    }
    for (int64_t j = i < done_rows ? done_columns : 0; j < columns; ++j) *place(i, j) = *from.at(i, j);
  }
}

// Adds kLines rows of y, or the products with kLines of its columns. Memory is faster with several streams.
template <int kLines>
[[gnu::always_inline]] inline void add_lines(const float* x, Matrix y, int64_t length,
                                             float* __restrict result) {
  if (y.is_transposed) {
    constexpr int kLanes = 16;
    std::array<std::array<float, kLanes>, kLines> sums{};
    int64_t k = 0;
    for (; k + kLanes <= length; k += kLanes) {
#pragma GCC unroll 8
      for (int line = 0; line < kLines; ++line) {
        __builtin_prefetch(y.at(k, line + kLines), 0, 2);
#pragma omp simd
        for (int lane = 0; lane < kLanes; ++lane)
          sums[line][lane] += x[k + lane] * y.data[line * y.stride + k + lane];
      }
    }
    for (int line = 0; line < kLines; ++line) {
      float sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int lane = 0; lane < kLanes; ++lane) sum += sums[line][lane];
      for (int64_t rest = k; rest < length; ++rest) sum += x[rest] * *y.at(rest, line);
      result[line] += sum;
    }
    return;
  }
#pragma omp simd
  for (int64_t j = 0; j < length; ++j) {
    float sum = 0;
#pragma GCC unroll 8
    for (int line = 0; line < kLines; ++line) sum += x[line] * y.data[line * y.stride + j];
    result[j] += sum;
  }
}

// result += x y, where x is one row.
void add_row_product(const float* x, Matrix y, int64_t depth, int64_t columns, float* __restrict result) {
  constexpr int kLines = 8;
  const auto [lines, length] = y.is_transposed ? std::pair(columns, depth) : std::pair(depth, columns);
  for (int64_t done = 0, count = 0; done < lines; done += count) {
    count = lines - done >= kLines ? kLines : 1;
    const Matrix next{y.data + done * y.stride, y.stride, y.is_transposed};
    const float* const factors = y.is_transposed ? x : x + done;
    float* const sums = y.is_transposed ? result + done : result;
    count == 1 ? add_lines<1>(factors, next, length, sums) : add_lines<kLines>(factors, next, length, sums);
  }
}

struct Tile {
  Matrix x, y;
  const float* bias;
  float* result;
  int64_t result_stride;
  int64_t rows, columns, depth;

  bool has_few_rows() const { return rows <= kFewRows && !x.is_transposed; }

  void start_from_bias() const {
    for (int64_t i = 0; i < rows; ++i) {
      float* const row = result + i * result_stride;
      bias != nullptr ? std::copy_n(bias, columns, row) : std::fill_n(row, columns, 0.0F);
    }
  }

  // Parts of y stay in the cache for all the rows.
  void compute_by_rows() const {
    start_from_bias();
    const int64_t step_down = y.is_transposed ? 4096 : 64, step_across = y.is_transposed ? 8 : columns;
    for (int64_t k = 0; k < depth; k += step_down) {
      for (int64_t j = 0; j < columns; j += step_across) {
        for (int64_t i = 0; i < rows; ++i) {
          add_row_product(x.at(i, k), {y.at(k, j), y.stride, y.is_transposed}, std::min(step_down, depth - k),
                          std::min(step_across, columns - j), result + i * result_stride + j);
        }
      }
    }
  }

  void compute_by_panels() const {
    // A stride that is no power of two keeps the rows in different sets of the cache.
    constexpr int64_t kStride = kDepth + 16, kPanelsAtOnce = 2;
    struct alignas(64) Scratch {
      std::array<float, kTileRows * kStride> x;
      std::array<float, kPanelsAtOnce * kDepth * kPanel> y;
    };
    thread_local const auto scratch = std::make_unique<Scratch>();
    const int64_t step = divide_up(divide_up(depth, divide_up(depth, kDepth)), 8) * 8;
    const int64_t group = y.is_transposed ? kPanel : kPanelsAtOnce * kPanel;
    for (int64_t k = 0; k < depth; k += step) {
      const int64_t length = std::min(step, depth - k);
      Matrix left{x.at(0, k), x.stride, x.is_transposed};
      if (left.is_transposed) {
        pack(left, rows, length, scratch->x.data(), kStride, 0);
        left = {scratch->x.data(), kStride, false};
      }
      for (int64_t j = 0; j < columns; j += kPanel) {
        if (j % group == 0)
          pack({y.at(k, j), y.stride, y.is_transposed}, length, std::min(group, columns - j),
               scratch->y.data(), kPanel, kDepth * kPanel);
        dense::Rows<const float> addend{result + j, result_stride};
        if (k == 0) addend = {bias != nullptr ? bias + j : nullptr, 0};
        dense_loops().multiply({left.data,
                                left.stride,
                                1,
                                {&scratch->y[j % group * kDepth], kPanel},
                                {result + j, result_stride},
                                rows,
                                std::min(kPanel, columns - j),
                                length,
                                addend});
      }
    }
  }
};

// Into how many parts a matrix of the result is cut.
struct Grid {
  int64_t down, across;
};

// The one that ends first, given that each tile packs its own share of x and of y.
Grid best_grid(int64_t rows, int64_t panels, int64_t threads, bool packs_x) {
  // In multiplications, for each element.
  constexpr int64_t kPacking = 28, kReading = 8;
  const int64_t fewest_down = divide_up(rows, kTileRows),
                fewest_across = divide_up(panels, kTileColumns / kPanel);
  Grid best{};
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int64_t down = fewest_down; down <= std::min(rows, fewest_down + threads); ++down) {
    const int64_t across =
        std::min(panels, divide_up(divide_up(down * fewest_across, threads) * threads, down));
    const int64_t height = divide_up(rows, down), width = divide_up(panels, across) * kPanel;
    const int64_t time = divide_up(down * across, threads) *
                         (height * width + width * kPacking + height * (packs_x ? kPacking : kReading));
    if (time < least) best = {down, across};
    least = std::min(least, time);
  }
  return best;
}

// Cuts each of some whole products into tiles, and computes them all.
void compute(const std::vector<Tile>& products, const Pool& pool) {
  // Reading y is what a matmul of few rows costs.
  const auto work_of = [](const Tile& whole) {
    return std::max(whole.rows, 4 * kFewRows) * whole.columns * std::max<int64_t>(whole.depth, 1);
  };
  const int64_t work =
      std::transform_reduce(products.begin(), products.end(), int64_t{0}, std::plus(), work_of);
  const int64_t all_threads = std::clamp<int64_t>(work / kSmallestTask, 1, pool.threads());
  std::vector<Tile> tiles;
  for (const Tile& whole : products) {
    if (whole.rows == 0) continue;
    const int64_t threads = divide_up(all_threads * work_of(whole), work),
                  panels = divide_up(whole.columns, kPanel);
    const Grid grid = whole.has_few_rows() ? Grid{1, std::min(panels, threads)}
                                           : best_grid(whole.rows, panels, threads, whole.x.is_transposed);
    for (int64_t index = 0; index < grid.down * grid.across; ++index) {
      const Share tall(whole.rows, grid.down, index % grid.down),
          wide(panels, grid.across, index / grid.down);
      const int64_t first = wide.first * kPanel;
      Tile& tile = tiles.emplace_back(whole);
      tile.x.data = whole.x.at(tall.first, 0);
      tile.y.data = whole.y.at(0, first);
      if (whole.bias != nullptr) tile.bias += first;
      tile.result += tall.first * whole.result_stride + first;
      tile.rows = tall.size;
      tile.columns = std::min(wide.size * kPanel, whole.columns - first);
    }
  }
  pool.run_briefly(std::ssize(tiles), [&](int64_t index) {
    const Tile& tile = tiles[index];
    if (tile.depth == 0) return tile.start_from_bias();
    vectorized([&] { tile.has_few_rows() ? tile.compute_by_rows() : tile.compute_by_panels(); });
  });
}

Matrix matrix_of(const Call& call, size_t operand, int64_t batch = 0) {
  const auto dims = std::span(call.operands[operand].type.dims).last(2);
  return {call.in(operand) + batch * dims[0] * dims[1], dims[1], call.numbers[operand] != 0};
}

// Where each group begins, and then where the last ends.
std::vector<int64_t> bounds_of(const Array& given, int64_t length) {
  std::vector<int64_t> bounds;
  for (const int32_t bound : std::span(reinterpret_cast<const int32_t*>(given.data), given.type.numel()))
    bounds.push_back(std::clamp<int64_t>(bound, bounds.empty() ? 0 : bounds.back(), length));
  return bounds;
}

}  // namespace

void matmul(const Call& call) {
  if (call.results[0].is_narrow()) return narrow_matmul(call);
  const hlo::Type& type = call.results[0].type;
  const int64_t rows = type.dims.end()[-2], columns = type.dims.back(),
                batches = type.numel() / (rows * columns);
  const int64_t depth = call.operands[0].type.numel() / (batches * rows);
  std::vector<Tile> products;
  products.reserve(batches);
  for (int64_t batch = 0; batch < batches; ++batch) {
    products.push_back({matrix_of(call, 0, batch), matrix_of(call, 1, batch),
                        call.operands.size() > 2 ? call.in(2) : nullptr, call.out(0) + batch * rows * columns,
                        columns, rows, columns, depth});
  }
  compute(products, call.pool);
}

void grouped_rows(const Call& call) {
  const int64_t rows = call.results[0].type.dims[0], columns = call.results[0].type.dims[1],
                depth = call.operands[0].type.numel() / rows;
  const std::vector<int64_t> bounds = bounds_of(call.operands[2], rows);
  std::fill(call.out(0), call.out(0) + bounds.front() * columns, 0.0F);
  std::fill(call.out(0) + bounds.back() * columns, call.out(0) + rows * columns, 0.0F);
  std::vector<Tile> products;
  for (int64_t group = 0; group + 1 < std::ssize(bounds); ++group) {
    Matrix x = matrix_of(call, 0);
    x.data = x.at(bounds[group], 0);
    products.push_back({x, matrix_of(call, 1, group), nullptr, call.out(0) + bounds[group] * columns, columns,
                        bounds[group + 1] - bounds[group], columns, depth});
  }
  compute(products, call.pool);
}

void grouped_sums(const Call& call) {
  const int64_t rows = call.results[0].type.dims[1], columns = call.results[0].type.dims[2];
  const std::vector<int64_t> bounds = bounds_of(call.operands[2], call.operands[0].type.numel() / rows);
  std::vector<Tile> products;
  for (int64_t group = 0; group + 1 < std::ssize(bounds); ++group) {
    Matrix x = matrix_of(call, 0), y = matrix_of(call, 1);
    x.data = x.at(0, bounds[group]);
    y.data = y.at(bounds[group], 0);
    products.push_back({x, y, nullptr, call.out(0) + group * rows * columns, columns, rows, columns,
                        bounds[group + 1] - bounds[group]});
  }
  compute(products, call.pool);
}

}  // namespace lazuli::cpu
