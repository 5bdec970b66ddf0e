#include "graph/view.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

#include "hlo/elementwise.h"
#include "hlo/shape.h"
#include "hlo/structured.h"

namespace lazuli::graph {
namespace {

using namespace hlo;

// The dimensions along which a view really moves through the storage, longest stride first.
struct Walk {
  Dims axes;   // In the view's own order.
  Dims order;  // Sorts `axes` by stride.
  Dims sizes;
  Dims strides;

  explicit Walk(const View& view) {
    for (int64_t axis = 0; axis < std::ssize(view.sizes); ++axis) {
      if (view.sizes[axis] != 1 && view.strides[axis] != 0) axes.push_back(axis);
    }
    order = range(0, std::ssize(axes));
    std::ranges::stable_sort(order, std::greater(), [&](int64_t i) { return view.strides[axes[i]]; });
    for (const int64_t i : order) {
      sizes.push_back(view.sizes[axes[i]]);
      strides.push_back(view.strides[axes[i]]);
    }
  }

  // Between an array in the view's shape and its elements in the order of the walk.
  Value to_walk_order(Value x) const {
    // Of the elements that a stride of 0 puts in one place, any one will do.
    for (const int64_t axis : other_axes(x.rank(), axes)) x = slice_axis(x, axis, 0, 1);
    return transpose(reshape(x, pick(x.dims(), axes)), order);
  }

  Value to_view_order(Value x, const Dims& dims) const {
    x = transpose(reshape(x, sizes), inverse_permutation(order));
    return x.numel() == product(dims) ? reshape(x, dims) : broadcast_in_dim(x, dims, axes);
  }
};

// A view as one slice of the storage, reshaped to `shape`.
struct Box {
  Dims shape, starts, limits, steps;

  bool add(int64_t size, int64_t start, int64_t count, int64_t step) {
    shape.push_back(size);
    starts.push_back(start);
    limits.push_back(start + (count - 1) * step + 1);
    steps.push_back(step);
    return limits.back() <= size;
  }
};

std::optional<Box> fit_box(int64_t numel, int64_t offset, const Dims& sizes, const Dims& strides) {
  Box box;
  int64_t block = numel;  // What one step along the dimension before spans.
  for (size_t i = 0; i < sizes.size(); ++i) {
    const int64_t unit = std::gcd(strides[i], block);
    if (!box.add(block / unit, offset / unit, sizes[i], strides[i] / unit)) return std::nullopt;
    offset %= unit;
    block = unit;
  }
  if (block != 1) box.add(block, offset, 1, 1);
  return box;
}

std::optional<Box> find_box(int64_t numel, int64_t offset, const Walk& walk) {
  if (auto box = fit_box(numel, offset, walk.sizes, walk.strides)) return box;
  // A run of contiguous dimensions may start anywhere once it is taken as one.
  Dims sizes, strides;
  for (size_t i = 0; i < walk.sizes.size(); ++i) {
    if (i == 0 || strides.back() != walk.sizes[i] * walk.strides[i]) {
      sizes.push_back(1);
      strides.emplace_back();
    }
    sizes.back() *= walk.sizes[i];
    strides.back() = walk.strides[i];
  }
  return fit_box(numel, offset, sizes, strides);
}

// The position in the storage of each element of the walk, as indices for gather and scatter.
Value positions(const Walk& walk, int64_t offset) {
  const Type type{DType::kInt64, join(walk.sizes, {1})};
  Value position = full(offset, type);
  for (int64_t i = 0; i < std::ssize(walk.sizes); ++i) position = position + iota(type, i) * walk.strides[i];
  return position;
}

Value extend(Value flat, int64_t numel) {
  return pad_axis(flat, 0, 0, 0, std::max<int64_t>(numel - flat.numel(), 0));
}

Value in_rows(Value flat, int64_t width) {
  const int64_t rows = (flat.numel() + width - 1) / width;
  return reshape(extend(flat, rows * width), {rows, width});
}

// The same bytes as another dtype. StableHLO's bitcast takes neither bool nor complex.
Value reinterpret(Value flat, DType dtype) {
  const DType from = flat.dtype();
  if (from == dtype) return flat;
  if (from == DType::kBool) return reinterpret(convert(flat, DType::kUInt8), dtype);
  if (dtype == DType::kBool) return convert(reinterpret(flat, DType::kUInt8), dtype);
  if (is_complex(from)) {
    return reinterpret(flatten(concatenate({unsqueeze(real(flat), 1), unsqueeze(imag(flat), 1)}, 1)), dtype);
  }
  if (is_complex(dtype)) {
    const Value pairs = in_rows(reinterpret(flat, real_dtype(dtype)), 2);
    return flatten(make_complex(slice_axis(pairs, 1, 0, 1), slice_axis(pairs, 1, 1, 2)));
  }
  if (byte_width(dtype) > byte_width(from)) flat = in_rows(flat, byte_width(dtype) / byte_width(from));
  return flatten(bitcast(flat, dtype));
}

// Both flags are their own inverses, so this serves for writing too.
Value apply_flags(Value x, const View& view) {
  if (view.conjugate) x = conj(x);
  return view.negative ? -x : x;
}

Value write_box(Value flat, const Box& box, Value update) {
  const Value whole = reshape(flat, box.shape);
  update = reshape(update, slice(whole, box.starts, box.limits, box.steps).dims());
  Dims after, between;
  bool has_gaps = false;
  for (size_t i = 0; i < box.shape.size(); ++i) {
    after.push_back(box.shape[i] - box.limits[i]);
    between.push_back(box.steps[i] - 1);
    has_gaps |= between.back() > 0;
  }
  if (!has_gaps) return dynamic_update_slice(whole, update, Values(box.starts.begin(), box.starts.end()));
  const auto spread = [&](Value x) { return pad(x, 0, box.starts, after, between); };
  return select(spread(full(1, {DType::kBool, update.dims()})), spread(update), whole);
}

}  // namespace

int64_t View::end() const {
  int64_t last = offset;
  for (size_t i = 0; i < sizes.size(); ++i) last += (sizes[i] - 1) * strides[i];
  return last + 1;
}

bool View::is_dense_from_start() const {
  if (offset != 0) return false;
  const Walk walk(*this);
  int64_t expected = 1;
  for (size_t i = walk.sizes.size(); i > 0; --i) {
    if (walk.strides[i - 1] != expected) return false;
    expected *= walk.sizes[i - 1];
  }
  return expected == numel();
}

bool View::same_as(const View& other) const {
  if (dtype != other.dtype || offset != other.offset || conjugate != other.conjugate ||
      negative != other.negative || sizes.size() != other.sizes.size()) {
    return false;
  }
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] != other.sizes[i] || (strides[i] != other.strides[i] && sizes[i] != 1)) return false;
  }
  return true;
}

void View::add_to(Hasher& hasher) const {
  hasher.add(static_cast<uint64_t>(dtype) << 2 | uint64_t{conjugate} << 1 | uint64_t{negative});
  hasher.add(sizes).add(strides).add(offset);
}

Layout Layout::row_major(Type type) {
  Dims strides(type.dims.size());
  std::exclusive_scan(type.dims.rbegin(), type.dims.rend(), strides.rbegin(), int64_t{1}, std::multiplies());
  return {std::move(type), std::move(strides)};
}

Value read_view(Value contents, const Layout& layout, const View& view) {
  const Value flat =
      extend(reinterpret(flatten(Walk(layout.view()).to_walk_order(contents)), view.dtype), view.end());
  const Walk walk(view);
  const auto box = find_box(flat.numel(), view.offset, walk);
  const Value seen = box ? slice(reshape(flat, box->shape), box->starts, box->limits, box->steps)
                         : gather(flat, positions(walk, view.offset), {0});
  return apply_flags(walk.to_view_order(seen, view.type().dims), view);
}

Value write_view(Value contents, const Layout& layout, const View& view, Value update) {
  const Walk whole(layout.view()), walk(view);
  const Value flat = flatten(whole.to_walk_order(contents));
  update = walk.to_walk_order(apply_flags(update, view));
  const auto box = find_box(flat.numel(), view.offset, walk);
  const Value written = box ? write_box(flat, *box, update)
                            : scatter(flat, positions(walk, view.offset), {0}, update,
                                      [](Value /*old*/, Value fresh) { return fresh; });
  return whole.to_view_order(written, layout.type.dims);
}

}  // namespace lazuli::graph
