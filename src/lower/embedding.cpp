// Looking up rows of a table, alone or in bags.
#include <algorithm>

#include "lower/lowering.h"
#include "lower/scan.h"

namespace lazuli::lower {
namespace {

Value as_coordinates(Value vector) { return unsqueeze(convert(vector, DType::kInt64), 1); }

Value look_up(Value weight, Value indices, ErrorKind kind) {
  require(weight.rank() == 2, "'weight' must be 2-D");
  return take_along(weight, 0, checked_index(only_index(indices), weight.size(0), kind));
}

Value embedding(Value weight, Value indices, Unused /*padding_idx*/, Unused /*scale_grad*/,
                Unused /*sparse*/) {
  return look_up(weight, indices, ErrorKind::kIndex);
}
LOWER(embedding, Strides::kContiguous);

Value embedding_dense_backward(Value grad, AsIs indices, int64_t rows, int64_t padding_row,
                               bool scale_by_frequency) {
  const Value at = as_coordinates(flatten(indices));
  grad = reshape(grad, {indices.numel(), grad.size(-1)});
  if (scale_by_frequency) {
    const Value counts = scatter(full(0, {grad.dtype(), {rows}}), at, {0}, 1, std::plus());
    grad = grad / unsqueeze(gather(counts, at, {0}), 1);
  }
  if (padding_row >= 0) grad = select(at == padding_row, 0, grad);
  return scatter(full(0, {grad.dtype(), {rows, grad.size(1)}}), at, {0}, grad, std::plus());
}
LOWER(embedding_dense_backward, Promote::kSame, Strides::kContiguous);

// The values of PyTorch's enum.
constexpr int64_t kBagSum = 0, kBagMean = 1, kBagMax = 2;

// With `include_last_offset`, the indices after the last offset get a bag that is out of range.
Value bag_of_each(Value indices, Value offsets) {
  const int64_t count = indices.numel();
  if (offsets.numel() > 0) {
    fault_if(slice_axis(offsets, 0, 0, 1) != 0, ErrorKind::kRuntime, "offsets[0] has to be 0");
    fault_if(
        offsets >
            concatenate({slice_axis(offsets, 0, 1, offsets.numel()), full(count, {offsets.dtype(), {1}})}, 0),
        ErrorKind::kRuntime, "offsets must ascend, and can not be greater than input's length");
  }
  return running_sum(scatter(full(0, {DType::kInt64, {count}}), as_coordinates(offsets), {0}, 1, std::plus()),
                     0) -
         1;
}

// Gives the bags' values, each index's bag, each bag's size, and the row of each maximum.
Values embedding_bag(Value weight, AsIs indices, AsIs offsets, Unused /*scale_grad*/, int64_t mode,
                     Unused /*sparse*/, Value factors, bool has_last_offset, int64_t padding_row) {
  require(indices.rank() == 1 && only_index(offsets).rank() == 1,
          "input and offsets must be 1-D, but got {} and {}", indices.dims(), offsets.dims());
  require(!has_last_offset || offsets.numel() > 0,
          "include_last_offset: number of offsets should be at least 1");
  Value rows = look_up(only_float(weight), indices, ErrorKind::kRuntime);
  if (factors.defined()) {
    require(mode == kBagSum && factors.dims() == indices.dims(),
            "per_sample_weights need mode='sum' and the input's shape {}, but got {}", indices.dims(),
            factors.dims());
    rows = rows * unsqueeze(factors, 1);
  }
  const Type bags{weight.dtype(), {offsets.numel() - (has_last_offset ? 1 : 0), weight.size(1)}};
  const Value owners = bag_of_each(indices, offsets),
              at = as_coordinates(select(indices == padding_row, -1, owners));
  const Value sizes = scatter(full(0, {DType::kInt64, {bags.dims[0]}}), at, {0}, 1, std::plus());
  const DType index = std::max(indices.dtype(), offsets.dtype());
  const auto results = [&](Value values, Value winners) {
    return Values{values, convert(owners, index), convert(sizes, index), convert(winners, index)};
  };
  if (mode != kBagMax) {
    const Value sums = scatter(full(0, bags), at, {0}, rows, std::plus());
    return results(mode == kBagMean ? sums / convert(unsqueeze(maximum(sizes, 1), 1), sums.dtype()) : sums,
                   sizes);
  }
  const Value largest = scatter(full(lowest(bags.dtype), bags), at, {0}, rows, maximum);
  const Value last = highest(DType::kInt64), is_empty = unsqueeze(sizes == 0, 1);
  const Value places = select(rows == gather(largest, at, {0}), iota({DType::kInt64, rows.dims()}, 0), last);
  const Value first = scatter(full(last, {DType::kInt64, bags.dims}), at, {0}, places, minimum);
  return results(select(is_empty, 0, largest), select(is_empty, 0, take_along(indices, 0, first)));
}
LOWER_AS("_embedding_bag", embedding_bag, Promote::kSame, Strides::kContiguous);
LOWER_AS("_embedding_bag_forward_only", embedding_bag, Promote::kSame, Strides::kContiguous);

// Each index's share of its bag's gradient.
Value shares(Value grad, Value owners) {
  return select(unsqueeze(owners < grad.size(0), 1), gather(grad, as_coordinates(owners), {0}), 0);
}

Value embedding_bag_backward(Value grad, AsIs indices, Unused /*offsets*/, AsIs owners, AsIs sizes,
                             AsIs winners, int64_t rows, bool scale_by_frequency, int64_t mode, bool sparse,
                             Value factors, int64_t padding_row) {
  if (sparse) throw Unsupported();  // Its decomposition warns, and asks for the dense gradient.
  const Value size = unsqueeze(sizes, 1);
  if (mode == kBagMax) {
    return scatter(full(0, {grad.dtype(), {rows, grad.size(1)}}),
                   coordinates_along(convert(winners, DType::kInt64), 0), {0, 1}, select(size == 0, 0, grad),
                   std::plus());
  }
  grad = shares(mode == kBagMean ? grad / convert(maximum(size, 1), grad.dtype()) : grad, owners);
  if (factors.defined()) grad = grad * unsqueeze(factors, 1);
  return embedding_dense_backward(grad, indices, rows, padding_row, scale_by_frequency);
}
LOWER_AS("_embedding_bag_backward", embedding_bag_backward, Promote::kSame, Strides::kContiguous);

Value factors_backward(Value grad, Value weight, AsIs indices, Unused /*offsets*/, AsIs owners,
                       Unused /*mode*/, int64_t padding_row) {
  return select(indices == padding_row, 0,
                reduce_sum(shares(grad, owners) * take_along(weight, 0, indices), {1}));
}
LOWER_AS("_embedding_bag_per_sample_weights_backward", factors_backward, Promote::kSame,
         Strides::kContiguous);

}  // namespace
}  // namespace lazuli::lower
