#include "backends/cpu/rewrites/few_rows.h"

#include <optional>

#include "backends/cpu/rewrites/origins.h"
#include "backends/cpu/rewrites/rewrites.h"
#include "backends/cpu/streaming/loops.h"
#include "hlo/elementwise.h"
#include "hlo/shape.h"
#include "hlo/target.h"

namespace lazuli::cpu {

using namespace hlo;  // NOLINT(google-build-using-namespace): rewrites are written in this vocabulary.
using streaming::Scaling;

namespace {

// With more, it pays to pack the weights, or to dequantize them first.
constexpr int64_t kMostRows = 16, kMostRowsForIntegers = 128;
constexpr int64_t kFewestWeights = 4096, kShortestWeightSide = 32;

// See streaming::Weights.
struct Stored {
  Value values;
  bool is_transposed = false;
  Scaling scaling = Scaling::kNone;
  int64_t group = 0;
  Values scales_and_zeros;
};

bool is_readable(DType dtype) { return is_usual_float(dtype) || dtype == DType::kInt8; }

// Recognizes q * scale, (q - zero) * scale and q * scale - zero, with a scale for each group of a column.
class Dequantization {
 public:
  Dequantization(Dims dims, bool is_transposed, bool may_round)
      : dims_(std::move(dims)), is_transposed_(is_transposed), may_round_(may_round) {}

  std::optional<Stored> of(Value weights) {
    Value rest = weights, zeros = take("stablehlo.subtract", rest);
    Scaling scaling = zeros.defined() ? Scaling::kOffset : Scaling::kScale;
    const Value scales = take("stablehlo.multiply", rest);
    if (!scales.defined()) return std::nullopt;
    if (!zeros.defined()) {
      zeros = take("stablehlo.subtract", rest);
      if (zeros.defined()) scaling = Scaling::kZeroPoint;
    }
    rest = elements_of(rest);
    if (rest.dtype() != DType::kInt8) return std::nullopt;
    return Stored{reshape(rest, dims_), is_transposed_, scaling, group_,
                  zeros.defined() ? Values{scales, zeros} : Values{scales}};
  }

 private:
  // If x is `op(rest, a number for each group)`, gives those numbers and makes x the rest.
  Value take(std::string_view op, Value& x) {
    const Value result = elements_of(x, may_round_);
    if (result.node().op != op || !is_usual_float(result.dtype())) return {};
    const auto repeated = repetition_in(result.node().operands[1]);
    if (!repeated || repeated->inner != (is_transposed_ ? 1 : dims_[1]) ||
        repeated->count % streaming::kShortestGroup != 0 ||
        dims_[is_transposed_ ? 1 : 0] % repeated->count != 0 || (group_ != 0 && group_ != repeated->count))
      return {};
    group_ = repeated->count;
    x = result.node().operands[0];
    return elements_of(repeated->source);
  }

  Dims dims_;
  bool is_transposed_, may_round_;
  int64_t group_ = 0;
};

Stored stored_form(Value y) {
  const Value source = elements_of(y);
  Dims sizes = source.dims();
  std::erase(sizes, 1);
  // Any transpose that is left swaps the two.
  const bool is_transposed = source.node().op == "stablehlo.transpose" && sizes == y.dims();
  const Value stored = is_transposed ? source.node().operands[0] : source;
  const Dims dims = is_transposed ? Dims{y.size(1), y.size(0)} : y.dims();
  // Weights may skip their rounding only where the result is rounded as much.
  const auto quantized = Dequantization(dims, is_transposed, y.dtype() == DType::kBFloat16).of(stored);
  return quantized ? *quantized : Stored{reshape(elements_of(stored), dims), is_transposed};
}

Value multiply_with_kernel(KernelCalls& kernels, Value x, const Stored& weights, int64_t columns,
                           Value bias) {
  const Value rows = reshape(elements_of(x), x.dims());
  const DType dtype = weights.values.dtype();
  const bool is_exact = x.dtype() == DType::kInt32;
  if (!kernels.are_on() || is_off(Family::kFewRows) || !is_readable(rows.dtype()) ||
      (is_exact && (rows.dtype() != DType::kInt8 || dtype != DType::kInt8 || bias.defined())))
    return {};
  const bool is_narrow =
      target().has.bfloat16_kernels && rows.dtype() != DType::kFloat32 && dtype != DType::kFloat32;
  if (x.size(0) > (is_float(dtype) ? kMostRows : kMostRowsForIntegers)) return {};
  const bool may_pair =
      is_narrow &&
      (weights.is_transposed ? weights.scaling == Scaling::kNone
                             : x.size(1) % 2 == 0 && weights.group % (2 * streaming::kShortestGroup) == 0);
  if (is_narrow && x.dtype() == DType::kBFloat16) kernels.note_bfloat16_matmul();
  Values operands{rows, weights.values};
  operands.insert(operands.end(), weights.scales_and_zeros.begin(), weights.scales_and_zeros.end());
  if (bias.defined()) operands.push_back(convert(bias, x.dtype()));
  return kernels.call(Kernel::kFewRowsMatmul, operands, {{x.dtype(), {x.size(0), columns}}},
                      {weights.is_transposed ? 1 : 0, static_cast<int64_t>(weights.scaling), weights.group,
                       may_pair ? 1 : 0})[0];
}

}  // namespace

Value matmul_of_few_rows(KernelCalls& kernels, Value x, Value y, Value bias) {
  if (x.rank() != 2 || y.rank() != 2 || x.dtype() != y.dtype() || x.numel() == 0 ||
      y.numel() < kFewestWeights || std::min(y.size(0), y.size(1)) < kShortestWeightSide ||
      (!is_usual_float(x.dtype()) && x.dtype() != DType::kInt32))
    return {};
  return multiply_with_kernel(kernels, x, stored_form(y), y.size(1), bias);
}

Value Rewrites::int4_matmul(Value x, Value panels, Value scales_and_zeros) {
  const int64_t group = x.size(1) / scales_and_zeros.size(0), width = 2 * panels.size(2);
  if (!is_usual_float(x.dtype()) || x.numel() == 0 || group % streaming::kShortestGroup != 0 ||
      (width != 32 && width != 64))
    return {};
  return multiply_with_kernel(kernels_, x, {panels, false, Scaling::kPaired, group, {scales_and_zeros}},
                              scales_and_zeros.size(1), {});
}

}  // namespace lazuli::cpu
