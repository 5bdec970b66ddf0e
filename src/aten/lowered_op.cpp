#include "aten/lowered_op.h"

#include <algorithm>
#include <span>
#include <utility>

#include "aten/call_pattern.h"
#include "hlo/elementwise.h"
#include "hlo/scalars.h"
#include "hlo/target.h"

namespace lazuli::aten {
namespace {

using hlo::DType;
using hlo::Value;
using hlo::Values;
using lower::Kind;
using From = LoweredOp::Source::From;

// A complex number travels as two words.
Value decode(Values::const_iterator& word, DType dtype) {
  const Value real = decode_scalar(*word++, real_dtype(dtype));
  return is_complex(dtype) ? make_complex(real, decode_scalar(*word++, real_dtype(dtype))) : real;
}

// That of a number, which Python holds in double precision.
DType weak_dtype(DType dtype) {
  if (real_dtype(dtype) != DType::kFloat64 || hlo::number_dtype() == DType::kFloat64) return dtype;
  return is_complex(dtype) ? DType::kComplex64 : DType::kFloat32;
}

bool has_float64(const hlo::Type& type) { return real_dtype(type.dtype) == DType::kFloat64; }

std::span<Value> values_in(lower::Argument& argument) {
  if (auto* const list = std::get_if<Values>(&argument)) return *list;
  if (auto* const value = std::get_if<Value>(&argument)) return {value, 1};
  return {};
}

}  // namespace

void LoweredOp::infer() {
  hlo::Builder scratch;
  Values operands, scalars;
  for (const hlo::Type& type : operand_types) operands.push_back(scratch.parameter(type));
  while (scalars.size() < scalar_count) scalars.push_back(scratch.parameter({DType::kInt64, {}}));
  const Outcome outcome = run(operands, scalars);
  for (const Value result : outcome.results) {
    natural_results.push_back(result.defined() ? std::optional(result.type()) : std::nullopt);
  }
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!outcome.operands[i].same_as(operands[i])) changed_operands.push_back(i);
  }
  for (const Value result : collect(outcome)) result_types.push_back(result.type());
  can_fault = !scratch.faults().empty();
}

std::vector<std::string> LoweredOp::attributes(std::span<const int64_t> scalars) const {
  return pattern->attributes(scalars);
}

Values LoweredOp::lower(const Values& operands, const Values& scalars) const {
  const bool is_wide = hlo::target().has.wide_scalars || std::ranges::any_of(operand_types, has_float64) ||
                       std::ranges::any_of(result_types, has_float64) ||
                       has_float64({common_dtype.value_or(DType::kFloat32)});
  const hlo::NumberScope numbers(is_wide ? DType::kFloat64 : DType::kFloat32);
  const hlo::PrecisionScope as_recorded(precision);
  return collect(run(operands, scalars));
}

tape::OpRef LoweredOp::as_flat_draw() const {
  if (seeds.empty() || !operand_types.empty() || lowering->strides != lower::Strides::kElementwise)
    return nullptr;
  auto flat = std::make_shared<LoweredOp>(*this);
  std::get<hlo::Type>(flat->inputs.front().attribute).dims =
      flat->result_types.front().dims = {result_types.front().numel()};
  flat->fingerprint = Hasher().add(fingerprint).add("flat").finish();
  return flat;
}

DType LoweredOp::computing_dtype() const {
  return lowering->promote == lower::Promote::kExactly ? common_dtype.value() : widened(common_dtype.value());
}

LoweredOp::Outcome LoweredOp::run(const Values& operands, const Values& scalars) const {
  auto next_operand = operands.begin(), next_scalar = scalars.begin();
  const auto fetch = [&](const Source& source, bool is_promoted) -> Value {
    if (source.from == From::kNowhere) return {};
    if (source.from == From::kConstant) return constant(source.constant, weak_dtype(source.dtype)).weakened();
    const Value value = source.from == From::kOperand
                            ? *next_operand++
                            : decode(next_scalar, source.weak ? weak_dtype(source.dtype) : source.dtype)
                                  .weakened(source.weak);
    if (!is_promoted) return value;
    // As in PyTorch, a number is not rounded to a 16-bit dtype before it is used in float32.
    return convert(source.from == From::kOperand ? convert(value, common_dtype.value()) : value,
                   computing_dtype());
  };

  std::vector<lower::Argument> arguments;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Kind kind = lowering->parameters[i].kind;
    const bool is_promoted = common_dtype && (kind == Kind::kValue || kind == Kind::kValues);
    Values values;
    for (const Source& source : inputs[i].sources) values.push_back(fetch(source, is_promoted));
    if (kind == Kind::kValues || kind == Kind::kIndices) {
      arguments.emplace_back(std::move(values));
    } else {
      arguments.push_back(values.empty() ? inputs[i].attribute : values[0]);
    }
  }

  Outcome outcome{(*lowering)(arguments), operands};
  for (Value& result : outcome.results) {
    if (result.defined() && common_dtype && result.dtype() == computing_dtype())
      result = convert(result, *common_dtype);
  }
  auto operand = outcome.operands.begin();
  for (size_t i = 0; i < inputs.size(); ++i) {
    for (size_t j = 0; j < inputs[i].sources.size(); ++j) {
      if (inputs[i].sources[j].from != From::kOperand) continue;
      if (lowering->parameters[i].mutated) *operand = convert(values_in(arguments[i])[j], operand->dtype());
      ++operand;
    }
  }
  return outcome;
}

Values LoweredOp::collect(const Outcome& outcome) const {
  Values values;
  for (size_t i = 0; i < outcome.results.size(); ++i) {
    const Value result = outcome.results[i];
    if (result.defined())
      values.push_back(
          convert(result, destination_dtypes.empty() ? result.dtype() : destination_dtypes.at(i)));
  }
  for (const size_t i : changed_operands) values.push_back(outcome.operands[i]);
  return values;
}

}  // namespace lazuli::aten
