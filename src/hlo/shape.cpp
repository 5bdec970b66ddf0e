#include "hlo/shape.h"

#include <algorithm>
#include <utility>

#include "hlo/barrier.h"
#include "hlo/channels_last.h"
#include "hlo/elementwise.h"
#include "hlo/partitioning.h"
#include "hlo/target.h"

namespace lazuli::hlo {
namespace {

constexpr std::string_view kConcatenate = "stablehlo.concatenate";
constexpr std::string_view kReshape = "stablehlo.reshape";
constexpr std::string_view kTranspose = "stablehlo.transpose";
constexpr std::string_view kBroadcast = "stablehlo.broadcast_in_dim";

Value emit_described(std::string_view op, Values operands, Type type, std::string attributes, Dims axes) {
  return {&Builder::current().add({.op = op,
                                   .operands = std::move(operands),
                                   .types = {std::move(type)},
                                   .attributes = std::move(attributes),
                                   .axes = std::move(axes)}),
          0};
}

Value emit_with_axes(std::string_view op, Value x, Dims dims, std::string_view attribute, const Dims& axes) {
  return emit_described(op, {x}, {x.dtype(), std::move(dims)}, array_attribute(attribute, axes), axes)
      .weakened(x.weak());
}

Dims with(Dims dims, int64_t axis, int64_t value) {
  require(0 <= axis && axis < std::ssize(dims), "a tensor of {} dimensions has no dimension {}", dims.size(),
          axis);
  dims[axis] = value;
  return dims;
}

Values with_starts(Values operands, const Values& starts) {
  require(std::ssize(starts) == operands[0].rank(), "expected {} start indices, but got {}",
          operands[0].rank(), starts.size());
  for (const Value start : starts) operands.push_back(convert(start, DType::kInt64));
  return operands;
}

// PyTorch stacks by concatenating along an axis and then viewing it as two. If that axis is sharded, the
// devices would exchange all the parts twice. Gives nothing unless x and `dims` are such a pair.
Value stack_directly(Value x, const Dims& dims) {
  const Values& parts = x.node().operands;
  if (x.node().op != kConcatenate || x.numel() == 0) return {};
  const int64_t axis = std::ranges::mismatch(x.dims(), parts[0].dims()).in1 - x.dims().begin();
  Dims stacked = parts[0].dims();
  stacked.insert(stacked.begin() + axis, std::ssize(parts));
  if (stacked != dims || std::ranges::count(parts, parts[0].dims(), &Value::dims) != std::ssize(parts))
    return {};
  Values layers = parts;
  for (Value& layer : layers) layer = unsqueeze(layer, axis);
  return concatenate(layers, axis);
}

// For hundreds of small parts, such as the norms of all gradients. Gives nothing for any others.
Values joined_in_groups(const Values& parts, const Type& whole, int64_t axis) {
  constexpr int64_t kGroup = 64, kLargestPart = 1024;
  const int64_t count = std::ssize(parts);
  if (!target().needs.small_parts_joined_in_groups || count <= kGroup || whole.numel() / count > kLargestPart)
    return {};
  Values groups;
  for (int64_t first = 0; first < count; first += kGroup) {
    const Values group(parts.begin() + first, parts.begin() + std::min(first + kGroup, count));
    groups.push_back(behind_barrier({concatenate(group, axis)})[0]);
  }
  return groups;
}

}  // namespace

Value full(Value element, const Type& type) { return broadcast_to(convert(element, type.dtype), type.dims); }

Value iota(const Type& type, int64_t axis) {
  return emit_described("stablehlo.iota", {}, type, fmt::format("iota_dimension = {} : i64", axis), {axis});
}

Value reshape(Value x, const Dims& dims) {
  require(product(dims) == x.numel() && std::ranges::all_of(dims, [](int64_t size) { return size >= 0; }),
          "cannot reshape {} to {}", x.dims(), dims);
  if (x.dims() == dims) return x;
  if (x.node().op == kReshape) return reshape(x.node().operands[0].weakened(x.weak()), dims);
  if (const Value stack = is_partitioned() ? stack_directly(x, dims) : Value(); stack.defined()) return stack;
  return emit(kReshape, {x}, {x.dtype(), dims}).weakened(x.weak());
}

Value flatten(Value x) { return reshape(x, {x.numel()}); }

Value unsqueeze(Value x, int64_t axis) {
  require(0 <= axis && axis <= x.rank(), "cannot insert dimension {} into the shape {}", axis, x.dims());
  Dims dims = x.dims();
  dims.insert(dims.begin() + axis, 1);
  return reshape(x, dims);
}

Value transpose(Value x, const Dims& permutation) {
  require(std::ranges::is_permutation(permutation, range(0, x.rank())), "{} does not permute the shape {}",
          permutation, x.dims());
  if (std::ranges::is_sorted(permutation)) return x;
  if (x.node().op == kTranspose) return transpose(x.node().operands[0], pick(x.node().axes, permutation));
  if (x.node().op == kBroadcast) {
    const Value source = x.node().operands[0].weakened(x.weak());
    const Dims axes = pick(inverse_permutation(permutation), x.node().axes);
    Dims order = range(0, source.rank());
    std::ranges::sort(order, {}, [&](int64_t i) { return axes[i]; });
    return broadcast_in_dim(transpose(source, order), pick(x.dims(), permutation), pick(axes, order));
  }
  return emit_with_axes(kTranspose, x, pick(x.dims(), permutation), "permutation", permutation);
}

Value move_axis(Value x, int64_t from, int64_t to) {
  require(0 <= std::min(from, to) && std::max(from, to) < x.rank(), "cannot move dimension {} of {} to {}",
          from, x.dims(), to);
  Dims permutation = other_axes(x.rank(), {from});
  permutation.insert(permutation.begin() + to, from);
  return transpose(x, permutation);
}

Value broadcast_in_dim(Value x, const Dims& dims, const Dims& axes) {
  const auto fits = [](int64_t from, int64_t to) { return from == to || from == 1; };
  require(std::ranges::equal(x.dims(), pick(dims, axes), fits), "cannot broadcast {} to {}", x.dims(), dims);
  if (x.dims() == dims && std::ranges::is_sorted(axes)) return x;
  return emit_with_axes(kBroadcast, x, dims, "broadcast_dimensions", axes);
}

Value broadcast_to(Value x, const Dims& dims) {
  require(x.rank() <= std::ssize(dims), "cannot broadcast {} to {}", x.dims(), dims);
  return broadcast_in_dim(x, dims, range(std::ssize(dims) - x.rank(), std::ssize(dims)));
}

Value slice(Value x, const Dims& starts, const Dims& limits, const Dims& steps) {
  Dims dims;
  for (int64_t i = 0; i < x.rank(); ++i) {
    require(0 <= starts.at(i) && starts[i] <= limits.at(i) && limits[i] <= x.size(i) && steps.at(i) > 0,
            "cannot slice the shape {} from {} to {}", x.dims(), starts, limits);
    dims.push_back((limits[i] - starts[i] + steps[i] - 1) / steps[i]);
  }
  if (dims == x.dims()) return x;
  if (hides_channels_last(x)) {
    return from_channels_last(slice(to_channels_last(x), entries_to_channels_last(starts),
                                    entries_to_channels_last(limits), entries_to_channels_last(steps)));
  }
  return emit_described(
      "stablehlo.slice", {x}, {x.dtype(), std::move(dims)},
      fmt::format("{}, {}, {}", array_attribute("start_indices", starts),
                  array_attribute("limit_indices", limits), array_attribute("strides", steps)),
      join(starts, steps));
}

Value slice_axis(Value x, int64_t axis, int64_t start, int64_t limit, int64_t step) {
  return slice(x, with(Dims(x.rank(), 0), axis, start), with(x.dims(), axis, limit),
               with(Dims(x.rank(), 1), axis, step));
}

Value dynamic_slice(Value x, const Values& starts, const Dims& sizes) {
  require(std::ranges::equal(sizes, x.dims(), std::less_equal()), "{} does not fit in {}", sizes, x.dims());
  return emit("stablehlo.dynamic_slice", with_starts({x}, starts), {x.dtype(), sizes},
              array_attribute("slice_sizes", sizes));
}

Value dynamic_update_slice(Value x, Value update, const Values& starts) {
  require(std::ranges::equal(update.dims(), x.dims(), std::less_equal()), "{} does not fit in {}",
          update.dims(), x.dims());
  update = convert(update, x.dtype());
  if (update.dims() == x.dims()) return update;
  if (target().needs.barrier_on_slice_updates) update = behind_barrier({update})[0];
  return emit("stablehlo.dynamic_update_slice", with_starts({x, update}, starts), x.type());
}

Value pad(Value x, Value element, const Dims& low, const Dims& high, Dims interior) {
  const Dims none(x.rank(), 0);
  if (interior.empty()) interior = none;
  if (low == none && high == none && interior == none) return x;
  if (hides_channels_last(x)) {
    return from_channels_last(pad(to_channels_last(x), element, entries_to_channels_last(low),
                                  entries_to_channels_last(high), entries_to_channels_last(interior)));
  }
  Dims dims;
  for (int64_t i = 0; i < x.rank(); ++i) {
    dims.push_back(low.at(i) + x.size(i) + std::max<int64_t>(x.size(i) - 1, 0) * interior.at(i) + high.at(i));
    require(dims.back() >= 0, "padding the shape {} by {} and {} leaves a negative size", x.dims(), low,
            high);
  }
  Dims whole = wrong_splits().padded_axes ? range(0, x.rank()) : Dims{};
  std::erase_if(whole, [&](int64_t i) { return interior[i] == 0 && low[i] >= 0 && high[i] >= 0; });
  const Value padded = emit_described(
      "stablehlo.pad", {keep_whole(x, whole), convert(element, x.dtype())}, {x.dtype(), std::move(dims)},
      fmt::format("{}, {}, {}", array_attribute("edge_padding_low", low),
                  array_attribute("edge_padding_high", high), array_attribute("interior_padding", interior)),
      join(low, interior));
  return keep_whole(padded, whole);
}

Value pad_axis(Value x, Value element, int64_t axis, int64_t low, int64_t high, int64_t interior) {
  const Dims none(x.rank(), 0);
  return pad(x, element, with(none, axis, low), with(none, axis, high), with(none, axis, interior));
}

Value concatenate(const Values& parts, int64_t axis) {
  require(!parts.empty(), "there is nothing to concatenate");
  const Type across{parts[0].dtype(), with(parts[0].dims(), axis, 0)};
  Type type = across;
  for (const Value part : parts) {
    require(part.rank() == across.rank() && Type{part.dtype(), with(part.dims(), axis, 0)} == across,
            "Sizes of tensors must match except in dimension {}, but got {} {} and {} {}", axis, across.dtype,
            parts[0].dims(), part.dtype(), part.dims());
    type.dims[axis] += part.size(axis);
  }
  if (parts.size() == 1) return parts[0];
  if (std::ranges::any_of(parts, hides_channels_last)) {
    Values moved(parts.size());
    std::ranges::transform(parts, moved.begin(), to_channels_last);
    // A part that lay otherwise may now only seem to hide its channels.
    if (std::ranges::none_of(moved, hides_channels_last))
      return from_channels_last(concatenate(moved, axes_to_channels_last({axis}, type.rank())[0]));
  }
  if (const Values groups = joined_in_groups(parts, type, axis); !groups.empty())
    return concatenate(groups, axis);
  return emit_described(kConcatenate, parts, std::move(type), fmt::format("dimension = {} : i64", axis),
                        {axis});
}

Value reverse(Value x, const Dims& axes) {
  if (product(pick(x.dims(), axes)) <= 1) return x;
  return emit_described("stablehlo.reverse", {x}, x.type(), array_attribute("dimensions", axes), axes);
}

}  // namespace lazuli::hlo
