#include "aten/plan.h"

#include <ATen/native/TypeProperties.h>
#include <c10/core/DefaultDtype.h>

#include <utility>

#include "aten/call_pattern.h"
#include "aten/dtype.h"
#include "aten/precision.h"
#include "aten/strides.h"

namespace lazuli::aten {
namespace {

using lower::Kind;
using lower::Promote;
using From = LoweredOp::Source::From;

hlo::Type type_of(const at::Tensor& tensor) { return {to_hlo(tensor.scalar_type()), tensor.sizes().vec()}; }

lower::Argument to_attribute(const c10::IValue& value, Kind kind) {
  if (kind == Kind::kFloat) return value.toScalar().toDouble();
  if (kind == Kind::kFloats) return value.toDoubleVector();
  if (kind == Kind::kString) return value.toStringRef();
  if (kind == Kind::kDType) return static_cast<int64_t>(to_hlo(value.toScalarType()));
  if (kind != Kind::kInts) return value.toScalar().toLong();
  hlo::Dims dims;
  for (const c10::IValue& element : value.toListRef()) dims.push_back(element.toScalar().toLong());
  return dims;
}

// Describes a call's arguments to its LoweredOp, and finds their common dtype.
class Describer {
 public:
  explicit Describer(LoweredOp& op) : op_(op) {}

  void begin(const lower::Parameter& parameter) {
    kind_ = parameter.kind;
    op_.inputs.emplace_back();
  }

  void list(size_t /*size*/) {}
  void unused(const c10::IValue& /*value*/) {}
  void attribute(const c10::IValue& value) { op_.inputs.back().attribute = to_attribute(value, kind_); }

  void none() {
    if (kind_ == Kind::kValue || kind_ == Kind::kValues || kind_ == Kind::kIndices) add({});
  }

  void device(const at::Tensor& tensor) {
    tensors_.push_back(tensor);
    if (kind_ == Kind::kType) {
      op_.inputs.back().attribute = type_of(tensor);
      return;
    }
    op_.operand_types.push_back(type_of(tensor));
    add({.from = From::kOperand});
    promote_with(tensor.dim() > 0 ? promotion_.dimResult : promotion_.zeroResult, tensor.scalar_type());
  }

  void host(const c10::Scalar& number, c10::ScalarType dtype, HostKind kind) {
    op_.scalar_count += c10::isComplexType(dtype) ? 2 : 1;
    const bool is_scalar = kind == HostKind::kNumber || kind_ == Kind::kScalar || kind_ == Kind::kElement;
    add({.from = From::kScalars, .dtype = to_hlo(dtype), .weak = is_scalar});
    kind == HostKind::kNumber ? promote_with(number) : promote_with(promotion_.zeroResult, dtype);
  }

  void constant(const c10::Scalar& number) {
    add({.from = From::kConstant,
         .dtype = to_hlo(number.type()),
         .constant =
             number.isFloatingPoint() ? hlo::Number(number.toDouble()) : hlo::Number(number.toLong())});
    promote_with(number);
  }

  void seed(const c10::IValue* /*generator*/) {
    op_.seeds.push_back(op_.scalar_count++);
    add({.from = From::kScalars});
  }

  std::optional<hlo::DType> common_dtype() const {
    const Promote promote = op_.lowering->promote;
    const c10::ScalarType common = at::native::result_type(promotion_);
    if (promote == Promote::kNever || common == c10::ScalarType::Undefined) return std::nullopt;
    const bool becomes_float =
        promote == Promote::kToFloat && c10::isIntegralType(common, /*includeBool=*/true);
    return to_hlo(becomes_float ? c10::get_default_dtype_as_scalartype() : common);
  }

  const std::vector<at::Tensor>& tensors() const { return tensors_; }
  const std::vector<hlo::DType>& promoted_dtypes() const { return promoted_dtypes_; }

 private:
  void add(const LoweredOp::Source& source) { op_.inputs.back().sources.push_back(source); }

  bool is_promoted() const {
    return op_.lowering->promote != Promote::kNever && (kind_ == Kind::kValue || kind_ == Kind::kValues);
  }

  void promote_with(const c10::Scalar& number) {
    if (!is_promoted()) return;
    promoted_dtypes_.push_back(to_hlo(number.type()));
    promotion_ = at::native::update_result_type_state(number, promotion_);
  }

  void promote_with(c10::ScalarType& category, c10::ScalarType dtype) {
    if (!is_promoted()) return;
    promoted_dtypes_.push_back(to_hlo(dtype));
    if (op_.lowering->promote == Promote::kSame) {
      require(first_dtype_.value_or(dtype) == dtype,
              "expected all operands to have the same dtype, but got {} and {}",
              to_hlo(first_dtype_.value_or(dtype)), to_hlo(dtype));
      first_dtype_ = dtype;
    }
    category = category == c10::ScalarType::Undefined ? dtype : c10::promoteTypes(category, dtype);
  }

  LoweredOp& op_;
  Kind kind_ = Kind::kUnused;
  std::vector<at::Tensor> tensors_;
  std::vector<hlo::DType> promoted_dtypes_;
  at::native::ResultTypeState promotion_;
  std::optional<c10::ScalarType> first_dtype_;
};

// With `dtype=None`, a reduction or scan into a given tensor works in that tensor's dtype.
void default_dtype_to_destination(LoweredOp& lowered) {
  if (lowered.destination_dtypes.empty() || lowered.operand_types.empty()) return;
  const hlo::DType dtype = lowered.destination_dtypes[0];
  if (is_complex(lowered.operand_types[0].dtype) && !is_complex(dtype)) return;
  for (size_t i = 0; i < lowered.inputs.size(); ++i) {
    lower::Argument& attribute = lowered.inputs[i].attribute;
    if (lowered.lowering->parameters[i].kind == Kind::kDType &&
        std::holds_alternative<std::monostate>(attribute)) {
      attribute = static_cast<int64_t>(dtype);
    }
  }
}

void check_destination(const Operator& op, const at::Tensor& destination, const hlo::Type& result) {
  const c10::ScalarType from = to_torch(result.dtype), to = destination.scalar_type();
  if (op.lowering->promote == Promote::kNever || op.lowering->promote == Promote::kSame) {
    require(from == to, "Expected out tensor to have dtype {}, but got {} instead", result.dtype, to_hlo(to));
  }
  require(c10::canCast(from, to), "result type {} can't be cast to the desired output type {}",
          toString(from), toString(to));
  require(op.has_out() || destination.sizes() == result.dims,
          "output with shape {} doesn't match the broadcast shape {}", destination.sizes().vec(),
          result.dims);
}

}  // namespace

Plan make_plan(const Operator& op, Arguments arguments, const Hash& key) {
  auto lowered = std::make_shared<LoweredOp>();
  lowered->name = op.name;
  lowered->fingerprint = key;
  lowered->lowering = op.lowering;
  lowered->has_matmuls = op.lowering->matmuls == lower::Matmuls::kSome;
  if (lowered->has_matmuls) lowered->precision = torch_precision();
  // A record is no longer in place.
  const std::string& full_name = op.handle.operator_name().name;
  lowered->full_name = full_name.substr(
      0, full_name.size() - (full_name.ends_with('_') && !full_name.ends_with("__") ? 1 : 0));
  lowered->pattern = std::make_shared<const CallPattern>(op, arguments);
  Describer describer(*lowered);
  visit_arguments(op, arguments, describer);
  if (op.lowering->operand_check != nullptr) op.lowering->operand_check(describer.promoted_dtypes());
  lowered->common_dtype = describer.common_dtype();
  for (const size_t i : op.destinations)
    lowered->destination_dtypes.push_back(to_hlo(arguments[i].toTensor().scalar_type()));
  default_dtype_to_destination(*lowered);

  // First, so that where PyTorch and the lowering both object, the user reads PyTorch's words.
  const StrideRule stride_rule(op, arguments, describer.tensors());
  try {
    lowered->infer();
  } catch (const lower::Unsupported&) {
    return {};
  }

  Plan plan{lowered};
  for (size_t i = 0; i < lowered->natural_results.size(); ++i) {
    const std::optional<hlo::Type>& type = lowered->natural_results[i];
    if (type && !op.destinations.empty())
      check_destination(op, arguments[op.destinations.at(i)].toTensor(), *type);
    plan.layouts.push_back(type ? std::make_shared<const tape::Layout>(*type, stride_rule.strides(i, *type))
                                : nullptr);
  }
  return plan;
}

}  // namespace lazuli::aten
