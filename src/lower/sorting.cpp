// Sorting, the statistics that follow from it, and searching in what is sorted. NaN is the largest number.
#include <bit>
#include <limits>

#include "hlo/sketching.h"
#include "lower/lowering.h"
#include "lower/ordering.h"
#include "lower/reduction.h"

namespace lazuli::lower {

using enum Extreme;

namespace {

// Of each row of a matrix, with their positions.
Values largest_of_rows(Value rows, int64_t count) {
  if (is_sketching()) {
    const Dims labels{0, AxisRule::kWhole};
    const auto redo = [count](Padded& padded) { return largest_of_rows(padded.operands[0], count); };
    return sketched({rows}, {.operands = {labels}, .results = {labels, labels}, .redo = redo});
  }
  const Dims found{rows.size(0), count};
  return results_of(Builder::current().add({.op = "chlo.top_k",
                                            .operands = {rows},
                                            .types = {{DType::kFloat32, found}, {DType::kInt32, found}},
                                            .attributes = fmt::format("k = {} : i64", count)}));
}

}  // namespace

Values sorted(Value x, int64_t axis, Extreme first) {
  if (only_real(x).rank() == 0) return {x, constant(int64_t{0}, DType::kInt64)};
  const Values both =
      sort({x, iota({index_dtype(x.size(axis)), x.dims()}, axis)}, axis, [first](Value early, Value late) {
        if (first == kMax) std::swap(early, late);
        return (early < late) | (is_nan(late) & ~is_nan(early));
      });
  return {both[0], convert(both[1], DType::kInt64)};
}

Values top(Value x, int64_t axis, int64_t count, Extreme first) {
  if (x.rank() == 0) return sorted(x, axis, first);
  if (widened(x.dtype()) != DType::kFloat32 || count == 0 || x.numel() == 0 || x.size(axis) > INT32_MAX) {
    const Values all = sorted(x, axis, first);
    return {slice_axis(all[0], axis, 0, count), slice_axis(all[1], axis, 0, count)};
  }
  // XLA selects float32 rows without sorting them. It orders by bits, in which a NaN's sign counts.
  const Value moved = move_axis(widen(x), axis, x.rank() - 1);
  const Value keys = select(is_nan(moved), std::numeric_limits<double>::quiet_NaN(), moved);
  const Values found = largest_of_rows(as_planes(first == kMax ? keys : -keys, 1), count);
  const auto restored = [&](Value result, DType dtype) {
    return move_axis(reshape(convert(result, dtype), resized(moved.dims(), x.rank() - 1, count)),
                     x.rank() - 1, axis);
  };
  return {restored(first == kMax ? found[0] : -found[0], x.dtype()), restored(found[1], DType::kInt64)};
}

Value insertion_points(Value sequence, Value values, Ties ties) {
  const int64_t last = sequence.rank() - 1, size = sequence.size(last);
  Value passed = full(0, {DType::kInt64, values.dims()});
  for (auto step = static_cast<int64_t>(std::bit_floor<uint64_t>(size)); step > 0; step /= 2) {
    const Value at = passed + (step - 1);
    const Value probe = last == 0 ? take_along(sequence, 0, at) : pick_along(sequence, last, at);
    const Value stops =
        (ties == Ties::kBefore ? probe >= values : probe > values) | (is_nan(probe) & ~is_nan(values));
    passed = select(stops | (at >= size), passed, passed + step);
  }
  return passed;
}

namespace {

Values stable_sort(Value x, Unused /*stable*/, int64_t dim, bool descending) {
  return sorted(x, wrap_axis(dim, x.rank()), descending ? kMax : kMin);
}
LOWER_AS("sort", stable_sort, Strides::kLikeFirst);

Values topk(Value x, int64_t k, int64_t dim, bool largest, Unused /*sorted*/) {
  const int64_t axis = wrap_axis(dim, x.rank());
  require(0 <= k && k <= at_least_1d(x).size(axis), "selected index k out of range");
  return top(only_number(x), axis, k, largest ? kMax : kMin);
}
LOWER(topk, Strides::kContiguous);

// The rows of a tensor in ascending order, from which one element each is chosen.
class Ranking {
 public:
  Ranking(Value x, int64_t dim, bool keepdim)
      : axis(wrap_axis(dim, x.rank())), dims_(Reduction(x, {dim}, keepdim).dims) {
    require(at_least_1d(x).size(axis) > 0, ErrorKind::kIndex,
            "Expected reduction dim {} to have non-zero size.", axis);
    const Values both = sorted(at_least_1d(x), axis, kMin);
    values = both[0];
    origins_ = both[1];
  }

  Values at(Value rank) const {
    const Dims kept = ones_at(values.dims(), {axis});
    rank = rank.rank() == 0 ? full(rank, {DType::kInt64, kept}) : reshape(rank, kept);
    return {reshape(pick_along(values, axis, rank), dims_), reshape(pick_along(origins_, axis, rank), dims_)};
  }

  int64_t size() const { return values.size(axis); }

  int64_t axis;
  Value values;

 private:
  Dims dims_;
  Value origins_;
};

Values kthvalue(Value x, int64_t k, int64_t dim, bool keepdim) {
  const Ranking ranking(only_number(x), dim, keepdim);
  require(1 <= k && k <= ranking.size(), "selected number k out of range for dimension {}", ranking.axis);
  return ranking.at(k - 1);
}
LOWER(kthvalue, Strides::kContiguous, Overlap::kRefusedWithAll);

template <bool kSkipsNan>
Values median_along(Value x, int64_t dim, bool keepdim) {
  const Ranking ranking(only_number(x), dim, keepdim);
  const Value numbers = reduce_sum(convert(~is_nan(ranking.values), DType::kInt64), {ranking.axis});
  const Value middle = (numbers - 1) / 2;
  return ranking.at(kSkipsNan ? middle : select(numbers < ranking.size(), numbers, middle));
}
LOWER_AS("median", median_along<false>, Strides::kContiguous);
LOWER_AS("nanmedian", median_along<true>, Strides::kContiguous);

template <bool kSkipsNan>
Value median(Value x) {
  if (x.numel() > 0) return median_along<kSkipsNan>(flatten(x), 0, false)[0];
  return is_float(x.dtype()) ? constant(std::numeric_limits<double>::quiet_NaN(), x.dtype())
                             : lowest(x.dtype());
}
LOWER_AS("median", median<false>, Strides::kContiguous);
LOWER_AS("nanmedian", median<true>, Strides::kContiguous);

// The least of the most frequent values, at its last position.
Values mode(Value x, int64_t dim, bool keepdim) {
  const Ranking ranking(x, dim, keepdim);
  const int64_t last = ranking.values.rank() - 1;
  const Value rows = move_axis(ranking.values, ranking.axis, last),
              own = iota({DType::kInt64, rows.dims()}, last);
  const Value equals_before = select(is_nan(rows), 0, own - insertion_points(rows, rows, Ties::kBefore));
  return ranking.at(
      reduce({equals_before, own}, {-1, highest(DType::kInt64)}, {last}, keep_extreme(kMax))[1]);
}
LOWER(mode, Strides::kContiguous);

Value searchsorted(Value sequence, Value values, bool as_int32, bool right,
                   const std::optional<std::string>& side, AsIs sorter) {
  require(!side || side == "right" || (side == "left" && !right),
          "side can only be 'left' or 'right', and must agree with right={}, but got {}", right,
          side.value_or(""));
  const int64_t last = only_real(sequence).rank() - 1;
  require(last >= 0, "boundaries tensor should have positive dimension, but got 0 dimension");
  require(last == 0 || (values.rank() == last + 1 &&
                        ones_at(values.dims(), {last}) == ones_at(sequence.dims(), {last})),
          "boundaries tensor should be 1 dimension or the first N-1 dimensions of boundaries tensor and "
          "input value "
          "tensor must match, but we got boundaries tensor {} and input value tensor {}",
          sequence.dims(), values.dims());
  if (sorter.defined()) {
    require(sorter.type() == Type{DType::kInt64, sequence.dims()},
            "sorter must be an int64 tensor of the boundaries' size {}, but got {} {}", sequence.dims(),
            sorter.dtype(), sorter.dims());
    sequence = pick_along(sequence, last, checked_index(sorter, sequence.size(last), ErrorKind::kRuntime));
  }
  return convert(insertion_points(sequence, values, right || side == "right" ? Ties::kAfter : Ties::kBefore),
                 as_int32 ? DType::kInt32 : DType::kInt64);
}
LOWER(searchsorted, Promote::kExactly, Strides::kContiguous);

Value bucketize(Value values, Value boundaries, bool as_int32, bool right) {
  require(boundaries.rank() == 1, "boundaries tensor must be 1 dimension, but got dim({})",
          boundaries.rank());
  return searchsorted(boundaries, values, as_int32, right, std::nullopt, {});
}
LOWER(bucketize, Promote::kExactly, Strides::kContiguous);

}  // namespace
}  // namespace lazuli::lower
