#include "hlo/exactness.h"

#include <algorithm>
#include <array>
#include <limits>
#include <unordered_map>
#include <utility>

#include "hlo/elementwise.h"
#include "hlo/module.h"
#include "hlo/shape.h"

namespace lazuli::hlo {
namespace {

constexpr Forms kConstant = 1 << 0;
constexpr Forms kBroadcastConstant = 1 << 1;
constexpr Forms kMask = 1 << 2;     // Converted from bool.
constexpr Forms kShifted = 1 << 3;  // x + constant.
constexpr Forms kScaled = 1 << 4;   // x * constant.
constexpr Forms kProduct = 1 << 5;
constexpr Forms kRoundedProduct = 1 << 6;  // An earlier operator's, which PyTorch would have stored.
constexpr Forms kQuotient = 1 << 7;
constexpr Forms kRoot = 1 << 8;
constexpr Forms kExponential = 1 << 9;
constexpr Forms kPower = 1 << 10;
constexpr Forms kPlainProduct = 1 << 11;  // Unlike kProduct, it ends with an operator that has summed.
constexpr Forms kAny = (1 << 12) - 1;
// It follows from a sum within its own operator, and so has not PyTorch's last bits in any case.
constexpr Forms kAfterSum = 1 << 12;
constexpr Forms kAnyComputed = kAny & ~kConstant;

constexpr std::string_view kAdd = "stablehlo.add", kSubtract = "stablehlo.subtract",
                           kMultiply = "stablehlo.multiply", kDivide = "stablehlo.divide";

// In `op(x, y)`, if x may have one of `forms` and y one of `beside`, then x is hidden. The same goes for y,
// where `operand` allows.
struct Hazard {
  enum class Operand : uint8_t { kFirst, kSecond, kEither };
  std::string_view op;
  Operand operand;
  Forms forms;
  Forms beside = 0;  // 0 stands for anything.
};

using enum Hazard::Operand;

constexpr auto kHazards = std::to_array<Hazard>({
    // (x + C) + D to x + (C + D).
    {kAdd, kEither, kShifted, kConstant},
    {kSubtract, kEither, kShifted, kConstant},
    // x * C + y * C to (x + y) * C.
    {kAdd, kFirst, kScaled, kScaled},
    // x * mask to select(mask, x, 0), which drops NaN.
    {kMultiply, kEither, kMask},
    // (x * C) * D to x * (C * D), and likewise for y * D and for a broadcast.
    {kMultiply, kEither, kScaled, kConstant | kScaled | kBroadcastConstant},
    // exp(x) * exp(y) to exp(x + y), sqrt(x) * sqrt(x) to x, and rsqrt(x) * rsqrt(x) to 1 / x.
    {kMultiply, kFirst, kExponential, kExponential},
    {kMultiply, kFirst, kRoot, kRoot},
    // (x / y) / z to x / (y * z), and mask / y to mask * (1 / y).
    {kDivide, kFirst, kQuotient | kMask},
    // x / (y / z) to (x * z) / y, and for the rest x / y to x times another spelling of 1 / y.
    {kDivide, kSecond, kQuotient | kRoot | kExponential | kPower},
    // log(exp(x)) to x, and log(pow(x, y)) to y * log(abs(x)).
    {"stablehlo.log", kFirst, kExponential | kPower | kRoot},
    // pow(exp(x), y) to exp(x * y).
    {"stablehlo.power", kFirst, kExponential},
    // sqrt(x * x) to abs(x), rsqrt(pow(x, -2)) to x, and rsqrt(1 / x) to sqrt(x).
    {"stablehlo.sqrt", kFirst, kProduct},
    {"stablehlo.rsqrt", kFirst, kPower | kQuotient},
});

// Only a program that is compiled needs any of this.
bool is_for_compiler() {
  const Module* const module = Module::if_any();
  return module != nullptr && !module->is_for_reading() && !Builder::current().is_sketch;
}

Forms forms_of(Value x) {
  const Forms forms = x.node().forms;
  if (!Builder::current().is_of_earlier_operator(x)) return forms;
  if ((forms & kAfterSum) != 0) return forms & ~(kAfterSum | kPlainProduct);
  return (forms & kPlainProduct) != 0 ? forms | kRoundedProduct : forms;
}

bool may_be_constant(Value x) { return (x.node().forms & kConstant) != 0; }

// The forms that an operation has by its name.
Forms own_forms(std::string_view op) {
  static const auto& forms =
      *new std::unordered_map<std::string_view, Forms>{{"stablehlo.broadcast_in_dim", kBroadcastConstant},
                                                       {kMultiply, kProduct | kPlainProduct},
                                                       {"stablehlo.reduce", kAfterSum},
                                                       {"stablehlo.dot_general", kAfterSum},
                                                       {kDivide, kQuotient},
                                                       {"stablehlo.logistic", kQuotient},
                                                       {"stablehlo.sqrt", kRoot},
                                                       {"stablehlo.rsqrt", kRoot},
                                                       {"stablehlo.exponential", kExponential},
                                                       {"stablehlo.power", kPower},
                                                       // XLA may inline these.
                                                       {"func.call", kAny},
                                                       {"stablehlo.while", kAny},
                                                       {"sdy.manual_computation", kAny}};
  if (const auto found = forms.find(op); found != forms.end()) return found->second;
  // Most of CHLO is expanded to formulas.
  return op.starts_with("chlo.") && op != "chlo.erf" ? kAnyComputed : 0;
}

// Whether XLA may take the node away, or move it past its user, and so bare one of its operands.
bool only_passes_on(const Node& node) {
  static constexpr auto kOps = std::to_array<std::string_view>(
      {"stablehlo.reshape", "stablehlo.broadcast_in_dim", "stablehlo.transpose", "stablehlo.slice",
       "stablehlo.negate", "stablehlo.abs", "stablehlo.maximum", "stablehlo.minimum", "stablehlo.concatenate",
       "stablehlo.pad", "stablehlo.reverse", "stablehlo.bitcast_convert", "stablehlo.dynamic_update_slice",
       "stablehlo.real", "stablehlo.imag", "stablehlo.complex", "sdy.sharding_constraint",
       "sdy.propagation_barrier"});
  if (node.op == "stablehlo.convert")
    return !is_inexact(node.types[0].dtype) ||
           byte_width(node.types[0].dtype) >= byte_width(node.operands[0].dtype());
  return std::ranges::find(kOps, node.op) != kOps.end();
}

// Likewise, where only the first operand is data.
bool passes_first_on(const Node& node) {
  if (node.op.starts_with("stablehlo.reduce")) return node.types[0].numel() == node.operands[0].numel();
  return node.op == "stablehlo.gather" || node.op == "stablehlo.dynamic_slice";
}

// A constant may be the neutral element, which leaves the other operand. Otherwise it makes a form itself.
Forms forms_beside_constant(const Node& node) {
  const Value x = node.operands[0], y = node.operands[1];
  if (!may_be_constant(x) && !may_be_constant(y)) return 0;
  const Forms left = (may_be_constant(x) ? forms_of(y) : 0) | (may_be_constant(y) ? forms_of(x) : 0);
  if (node.op == kAdd || node.op == kSubtract) return left | kShifted;
  if (node.op == kMultiply) return left | kScaled;
  return node.op == "stablehlo.power" ? left | kProduct | kQuotient | kRoot : 0;
}

Forms forms_from_operands(const Node& node) {
  // A matmul of a function's parameters is hardly a constant, and hiding sums of such would keep XLA from
  // reducing them over the devices as one.
  if (node.op == "stablehlo.dot_general") return 0;
  const Values& operands = node.operands;
  Forms all = kAny, any = 0;
  for (const Value operand : operands) {
    all &= forms_of(operand);
    any |= forms_of(operand);
  }
  if (node.op == "stablehlo.convert" && operands[0].dtype() == DType::kBool) any |= kMask;
  if (passes_first_on(node)) return forms_of(operands[0]);
  const Forms shared = all & (kConstant | kBroadcastConstant);
  const bool may_pick = node.op == "stablehlo.select" && may_be_constant(operands[0]);
  if (may_pick || only_passes_on(node)) return shared | (any & kAnyComputed);
  return operands.size() == 2 ? shared | forms_beside_constant(node) : shared;
}

// x, as far as XLA can tell only where `witness` is a number. NaN stands for the rest.
Value hidden(Value x, Value witness) {
  const Value nan = full(std::numeric_limits<double>::quiet_NaN(), x.type());
  return select(witness == witness, x, nan);  // NOLINT(misc-redundant-expression)
}

// XLA looks behind a broadcast only where it can move that past the operation.
Forms forms_beside(Value x, Value other) {
  const bool is_spread =
      x.node().op == "stablehlo.broadcast_in_dim" && x.node().operands[0].numel() < x.numel();
  return is_spread && (forms_of(other) & kBroadcastConstant) == 0
             ? forms_of(x) & (kConstant | kBroadcastConstant)
             : forms_of(x);
}

bool may_hide(Value x) {
  return is_inexact(x.dtype()) && is_for_compiler() && !Builder::current().is_scalar_region;
}

bool is_hazard(std::string_view op, size_t position, Forms forms, Forms beside) {
  if ((op == kAdd || op == kSubtract) && (forms & kRoundedProduct) != 0 && target().needs.products_kept_apart)
    return true;
  return std::ranges::any_of(kHazards, [&](const Hazard& hazard) {
    return hazard.op == op && hazard.operand != (position == 0 ? kSecond : kFirst) &&
           (forms & hazard.forms) != 0 && (hazard.beside == 0 || (beside & hazard.beside) != 0);
  });
}

}  // namespace

Forms possible_forms(const Node& node) {
  if (!is_for_compiler() || node.types.empty() || node.op == "stablehlo.optimization_barrier") return 0;
  if (node.op.empty()) return Builder::current().is_main() || Builder::current().is_scalar_region ? 0 : kAny;
  Forms forms = own_forms(node.op) | forms_from_operands(node);
  for (const Value operand : node.operands) forms |= forms_of(operand) & kAfterSum;
  return forms;
}

Values kept_as_written(std::string_view op, Values operands) {
  if (!may_hide(operands[0])) return operands;
  const std::array forms{forms_beside(operands.front(), operands.back()),
                         forms_beside(operands.back(), operands.front())};
  for (size_t i = 0; i < operands.size(); ++i) {
    if (is_hazard(op, i, forms[i], forms[1 - i])) operands[i] = hidden(operands[i], operands[i]);
  }
  // x / C to x * (1 / C). Where x is NaN, the divisor does not matter.
  if (op == kDivide && (forms[1] & kConstant) != 0) operands[1] = hidden(operands[1], operands[0]);
  return operands;
}

Value kept_as_factor(Value x) { return may_hide(x) && (forms_of(x) & kMask) != 0 ? hidden(x, x) : x; }

Value kept_as_terms(Value x) {
  return may_hide(x) && is_hazard(kAdd, 0, forms_of(x) & kRoundedProduct, 0) ? hidden(x, x) : x;
}

}  // namespace lazuli::hlo
