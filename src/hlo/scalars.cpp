#include "hlo/scalars.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "hlo/barrier.h"
#include "hlo/elementwise.h"
#include "hlo/shape.h"
#include "hlo/table.h"
#include "hlo/target.h"

namespace lazuli::hlo {
namespace {

// A row. The host does not know what a word stands for, so it fills in the columns for both.
enum Column : uint8_t {
  kLow,
  kHigh,
  kIntegerAsFloat,
  kNearestFloat,  // To the double.
  kRest,          // What that leaves of it.
  kTruncatedLow,
  kTruncatedHigh,
  kColumns,
};

thread_local DType current_number_dtype = DType::kFloat64;

Value column(Value row, int64_t index) { return reshape(slice_axis(row, 0, index, index + 1), {}); }
Value float_column(Value row, Column index) { return bitcast(column(row, index), DType::kFloat32); }

Value joined(Value low, Value high) {
  return convert(low, DType::kInt64) | convert(high, DType::kInt64) << 32;
}

Value integer_columns(Value row, Column low, DType dtype) {
  return convert(byte_width(dtype) < 8 ? column(row, low) : joined(column(row, low), column(row, low + 1)),
                 dtype);
}

Value as_float64(Value row) {
  if (target().has.float64) return bitcast(integer_columns(row, kLow, DType::kInt64), DType::kFloat64);
  // Such a target emulates it as a pair of float32.
  return convert(float_column(row, kNearestFloat), DType::kFloat64) +
         convert(float_column(row, kRest), DType::kFloat64);
}

Value noting_row(Value x, Value row) {
  Node node = x.node();
  node.scalar = row;
  return {&Builder::current().add(std::move(node)), 0};
}

Value as_row(Value scalar) {
  if (scalar.rank() == 1) return scalar;
  const int64_t word = std::get<int64_t>(scalar.node().constant.value());
  return table(narrow_scalars({&word, 1}));
}

}  // namespace

std::vector<uint32_t> narrow_scalars(std::span<const int64_t> words) {
  const auto bits = [](auto number) { return std::bit_cast<uint32_t>(static_cast<float>(number)); };
  std::vector<uint32_t> rows;
  rows.reserve(words.size() * kColumns);
  for (const int64_t word : words) {
    const auto real = std::bit_cast<double>(word);
    const auto nearest = static_cast<float>(real);
    const int64_t truncated = std::abs(real) < 0x1p63 ? static_cast<int64_t>(real)
                              : real > 0              ? INT64_MAX
                              : real < 0              ? INT64_MIN
                                                      : 0;
    rows.insert(rows.end(), {static_cast<uint32_t>(word), static_cast<uint32_t>(word >> 32), bits(word),
                             bits(nearest), bits(std::isfinite(nearest) ? real - nearest : 0),
                             static_cast<uint32_t>(truncated), static_cast<uint32_t>(truncated >> 32)});
  }
  return rows;
}

Type scalars_type(int64_t count) {
  return target().has.wide_scalars ? Type{DType::kInt64, {count}} : Type{DType::kUInt32, {count * kColumns}};
}

Type scalar_type() { return target().has.wide_scalars ? Type{DType::kInt64, {}} : scalars_type(1); }

Value scalar_at(Value packed, int64_t position) {
  if (target().has.wide_scalars) return column(packed, position);
  return slice_axis(packed, 0, position * kColumns, (position + 1) * kColumns);
}

Value scalar_at_hidden(Value packed, int64_t position) {
  const int64_t width = scalars_type(1).numel();
  const Value start = behind_barrier({constant(position * width, DType::kInt64)})[0];
  const Value row = dynamic_slice(packed, {start}, {width});
  return target().has.wide_scalars ? reshape(row, {}) : row;
}

Value pack_scalars(const Values& scalars) {
  Values entries;
  for (const Value scalar : scalars)
    entries.push_back(target().has.wide_scalars ? reshape(scalar, {1}) : as_row(scalar));
  if (entries.empty()) return full(0, scalars_type(1));
  // They are usually a run of the program's own.
  const Node& first = entries[0].node();
  const int64_t width = scalars_type(1).numel();
  int64_t next = first.op == "stablehlo.slice" ? first.axes[0] : 0;
  const auto follows = [&](Value entry) {
    const Node& node = entry.node();
    return node.op == "stablehlo.slice" && node.operands[0].same_as(first.operands[0]) &&
           node.axes[0] == std::exchange(next, next + width);
  };
  return std::ranges::all_of(entries, follows) ? slice_axis(first.operands[0], 0, first.axes[0], next)
                                               : concatenate(entries, 0);
}

Value change_scalars(Value packed, std::span<const size_t> positions,
                     const std::function<Value(Value)>& change) {
  const bool is_wide = target().has.wide_scalars;
  const int64_t count = packed.numel() / scalars_type(1).numel();
  const Value all = iota({DType::kInt32, {count}}, 0);
  Value is_chosen = full(0, {DType::kBool, {count}});
  for (const size_t position : positions) is_chosen = is_chosen | (all == position);
  if (is_wide) return select(is_chosen, change(packed), packed);

  const Value rows = reshape(packed, {count, kColumns});
  const Value words = unsqueeze(
      change(flatten(joined(slice_axis(rows, 1, kLow, kLow + 1), slice_axis(rows, 1, kHigh, kHigh + 1)))), 1);
  const Value changed = concatenate({convert(words, DType::kUInt32), convert(words >> 32, DType::kUInt32),
                                     slice_axis(rows, 1, kHigh + 1, kColumns)},
                                    1);
  return flatten(select(unsqueeze(is_chosen, 1), changed, rows));
}

Value decode_scalar(Value scalar, DType dtype) {
  if (const auto& known = scalar.node().constant) {
    const int64_t word = std::get<int64_t>(*known);
    if (dtype != DType::kUInt64)
      return constant(is_float(dtype) ? Number(std::bit_cast<double>(word)) : word, dtype);
  }
  if (scalar.rank() == 0) {
    if (dtype == DType::kUInt64) return bitcast(scalar, dtype);
    return convert(is_float(dtype) ? bitcast(scalar, DType::kFloat64) : scalar, dtype);
  }
  if (dtype == DType::kFloat64) return noting_row(as_float64(scalar), scalar);
  if (is_float(dtype)) return convert(noting_row(float_column(scalar, kNearestFloat), scalar), dtype);
  const Value integer = integer_columns(scalar, kLow, dtype);
  return dtype == DType::kInt64 ? noting_row(integer, scalar) : integer;
}

Value convert_scalar(Value x, DType dtype) {
  const Value row = x.node().scalar;
  // A float32 that is no longer weak stands for itself, and not for the double that it was rounded from.
  if (!row.defined() || (x.dtype() == DType::kFloat32 && !x.weak()) || is_complex(dtype)) return {};
  const bool is_real = is_float(x.dtype());
  if (dtype == DType::kBool) return (column(row, kLow) | column(row, kHigh) << (is_real ? 1 : 0)) != 0;
  if (is_integer(dtype)) return integer_columns(row, is_real ? kTruncatedLow : kLow, dtype);
  if (dtype == DType::kFloat64) return is_real ? as_float64(row) : Value();
  return convert(float_column(row, is_real ? kNearestFloat : kIntegerAsFloat), dtype);
}

Value subtract_scalars(Value x, Value y) {
  if (!x.weak() || !y.weak() || y.dtype() != DType::kFloat32 || !x.node().constant) return {};
  if (const auto& known = y.node().constant) return to_double(*x.node().constant) - to_double(*known);
  const Value row = y.node().scalar;
  if (!row.defined()) return {};
  return (x - float_column(row, kNearestFloat) - float_column(row, kRest)).weakened();
}

DType number_dtype() { return current_number_dtype; }

NumberScope::NumberScope(DType dtype) : outer_(std::exchange(current_number_dtype, dtype)) {}
NumberScope::~NumberScope() { current_number_dtype = outer_; }

}  // namespace lazuli::hlo
