// Matmuls of 8-bit operands that come with scales.
#include "hlo/precision.h"
#include "hlo/target.h"
#include "lower/lowering.h"
#include "lower/matmul.h"

namespace lazuli::lower {
namespace {

// How many of `size` elements share each of `scales`, and 0 if that is no length of a block.
int64_t block_length(int64_t size, int64_t scales) {
  if (scales == 1) return std::max<int64_t>(size, 1);
  for (const int64_t length : {1, 128, 32}) {
    if ((size + length - 1) / length == scales) return length;
  }
  return 0;
}

Value checked_scale(std::string_view name, Value scale, Value matrix) {
  require(scale.dtype() == DType::kFloat32, "{} must be float32, but is {}", name, scale.dtype());
  if (scale.numel() == 1) return reshape(scale, {1, 1});
  require(scale.rank() == 2 && block_length(matrix.size(0), scale.size(0)) != 0 &&
              block_length(matrix.size(1), scale.size(1)) != 0,
          "Invalid scaling configuration: along each dimension of a matrix of the shape {}, {} must have one "
          "entry in all, or one for each element or block of 32 or 128, but it has the shape {}",
          matrix.dims(), name, scale.dims());
  return scale;
}

// Gives `axis` an entry for each of `size` elements, unless it broadcasts.
Value for_each_element(Value scale, int64_t axis, int64_t size) {
  if (scale.size(axis) == 1 || scale.size(axis) == size) return scale;
  const int64_t length = block_length(size, scale.size(axis));
  const Value blocks = unsqueeze(scale, axis + 1);
  const Value repeated = broadcast_to(blocks, resized(blocks.dims(), axis + 1, length));
  return slice_axis(reshape(repeated, resized(scale.dims(), axis, scale.size(axis) * length)), axis, 0, size);
}

// `scale_result` has no effect, as on the CPU.
Value scaled_mm(Value x, Value y, Value x_scale, Value y_scale, Value bias, Value /*result_scale*/,
                std::optional<DType> result_dtype, bool sums_fast) {
  require(x.rank() == 2 && y.rank() == 2 && x.size(1) == y.size(0),
          "mat1 and mat2 shapes cannot be multiplied ({} and {})", fmt::join(x.dims(), "x"),
          fmt::join(y.dims(), "x"));
  require(is_float8(x.dtype()) && is_float8(y.dtype()), "expected two matrices of float8, but got {} and {}",
          x.dtype(), y.dtype());
  require(!bias.defined() || (bias.numel() == y.size(1) && is_float(bias.dtype())),
          "the bias must be {} floats, one for each column", y.size(1));
  const DType dtype = result_dtype.value_or(x.dtype());
  require(is_float(dtype), "out_dtype must be a float, but is {}", dtype);
  x_scale = for_each_element(checked_scale("scale_a", x_scale, x), 0, x.size(0));
  y_scale = for_each_element(checked_scale("scale_b", y_scale, y), 1, y.size(1));

  // On a GPU the default precision is cuBLASLt's fast accumulation.
  const PrecisionScope precision(sums_fast ? Precision::kDefault : Precision::kHighest);
  Value result;
  if (x_scale.size(1) == 1 && y_scale.size(0) == 1) {
    result = multiply_to_float32(x, y) * (x_scale * y_scale);
  } else {
    // XLA has no kernel for scales that vary within a sum. A narrow result needs no more than bfloat16's
    // digits.
    const auto scaled = [&](Value matrix, Value scale, int64_t summed) {
      const Value exact = widen(matrix) * for_each_element(scale, summed, matrix.size(summed));
      const bool may_round = target().has.narrow_matmuls && (dtype == DType::kBFloat16 || is_float8(dtype));
      return may_round ? convert(exact, DType::kBFloat16) : exact;
    };
    result = multiply_to_float32(scaled(x, x_scale, 1), scaled(y, y_scale, 0));
  }
  return convert(bias.defined() ? result + convert(flatten(bias), DType::kFloat32) : result, dtype);
}
LOWER_AS("_scaled_mm", scaled_mm, Strides::kContiguous);

Value int8_weight_mm(Value x, Value weight, Value scales) {
  require(x.rank() == 2 && weight.rank() == 2 && x.size(1) == weight.size(1) &&
              scales.dims() == Dims{weight.size(0)} && weight.dtype() == DType::kInt8,
          "expected a matrix, int8 weights with as many columns, and a scale for each of their rows, but got "
          "{}, {} {} and {}",
          x.dims(), weight.dtype(), weight.dims(), scales.dims());
  const Value sums = multiply_to_float32(only_float(x), transpose(convert(weight, x.dtype()), {1, 0}));
  return convert(sums * convert(only_float(scales), DType::kFloat32), x.dtype());
}
LOWER_AS("_weight_int8pack_mm", int8_weight_mm, Strides::kContiguous, Matmuls::kSome);

}  // namespace
}  // namespace lazuli::lower
