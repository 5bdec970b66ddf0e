#include "lower/axis_map.h"

#include <algorithm>

#include "hlo/channels_last.h"
#include "hlo/elementwise.h"
#include "hlo/shape.h"
#include "hlo/structured.h"
#include "hlo/table.h"

namespace lazuli::lower {
namespace {

// Up to this many terms are written out as a sum, which fuses into one loop.
constexpr size_t kUnrolledTerms = 8;

Dims split_at(Dims dims, int64_t axis, int64_t outer, int64_t inner) {
  dims.at(axis) = inner;
  dims.insert(dims.begin() + axis, outer);
  return dims;
}

}  // namespace

AxisMap AxisMap::transposed() const {
  AxisMap other(std::ssize(rows_), inputs_);
  for (int64_t output = 0; output < std::ssize(rows_); ++output) {
    for (const Term& term : rows_[output]) other.add(term.input, output, term.weight);
  }
  return other;
}

Value AxisMap::apply(Value x, int64_t axis) const {
  require(x.size(axis) == inputs_, "expected size {} at dimension {}, but got the shape {}", inputs_, axis,
          x.dims());
  if (hides_channels_last(x))
    return from_channels_last(apply(to_channels_last(x), axes_to_channels_last({axis}, x.rank())[0]));
  const int64_t outputs = std::ssize(rows_);
  const Dims dims = resized(x.dims(), axis, outputs);
  size_t width = 0;
  for (const auto& row : rows_) width = std::max(width, row.size());
  if (width == 0) return full(0, {x.dtype(), dims});
  if (repeats_each_input())
    return reshape(unreduce(x, split_at(dims, axis, inputs_, outputs / inputs_), {axis + 1}), dims);
  if (sums_equal_runs()) {
    const Value runs = reshape(x, split_at(dims, axis, outputs, inputs_ / outputs));
    return reduce_sum(runs, {axis + 1}) * rows_[0][0].weight;
  }
  if (width > kUnrolledTerms) return reduce_sum(terms(x, axis, 0, width), {axis + 1});
  Value sum = reshape(terms(x, axis, 0, 1), dims);
  for (size_t k = 1; k < width; ++k) sum = sum + reshape(terms(x, axis, k, k + 1), dims);
  return sum;
}

Value AxisMap::terms(Value x, int64_t axis, size_t first, size_t last) const {
  constexpr int64_t kAbsent = -1;
  Dims sources;
  std::vector<double> weights;
  for (const auto& row : rows_) {
    for (size_t k = first; k < last; ++k) {
      sources.push_back(k < row.size() ? row[k].input : kAbsent);
      weights.push_back(k < row.size() ? row[k].weight : 1);
    }
  }
  Value taken = take_along(x, axis, table(sources));
  if (std::ranges::count(weights, 1) != std::ssize(weights))
    taken = taken * along(table(weights, x.dtype()), taken.dims(), axis);
  if (std::ranges::count(sources, kAbsent) > 0)
    taken = select(along(table(sources) != kAbsent, taken.dims(), axis), taken, 0);
  return reshape(taken, split_at(x.dims(), axis, std::ssize(rows_), static_cast<int64_t>(last - first)));
}

bool AxisMap::repeats_each_input() const {
  if (std::ssize(rows_) % inputs_ != 0) return false;
  const int64_t times = std::ssize(rows_) / inputs_;
  for (int64_t i = 0; i < std::ssize(rows_); ++i) {
    if (rows_[i].size() != 1 || rows_[i][0].input != i / times || rows_[i][0].weight != 1) return false;
  }
  return true;
}

bool AxisMap::sums_equal_runs() const {
  int64_t next = 0;
  for (const auto& row : rows_) {
    if (row.size() != rows_[0].size()) return false;
    for (const Term& term : row) {
      if (term.input != next++ || term.weight != rows_[0][0].weight) return false;
    }
  }
  return next == inputs_;
}

}  // namespace lazuli::lower
