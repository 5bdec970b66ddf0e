#include "aten/operator.h"

#include <string_view>

namespace lazuli::aten {
namespace {

using c10::TypeKind;

c10::TypePtr without_optional(const c10::TypePtr& type) {
  const auto optional = type->cast<c10::OptionalType>();
  return optional ? optional->getElementType() : type;
}

bool is_one_of(TypeKind kind, std::initializer_list<TypeKind> kinds) {
  return std::ranges::find(kinds, kind) != kinds.end();
}

bool fits(const c10::Argument& argument, const lower::Parameter& parameter) {
  using enum TypeKind;
  const c10::TypePtr type = without_optional(argument.real_type());
  if (type != argument.real_type() && !parameter.optional) return false;
  const auto is = [&](std::initializer_list<TypeKind> kinds) { return is_one_of(type->kind(), kinds); };
  const auto is_list_of = [&](std::initializer_list<TypeKind> kinds) {
    return is({ListType}) && is_one_of(type->containedType(0)->kind(), kinds);
  };
  switch (parameter.kind) {
    using enum lower::Kind;
      // clang-format off
    case kValue: return is({TensorType, NumberType});
    case kValues: return is_list_of({TensorType});
    case kAsIs: case kType: return is({TensorType});
    case kIndices: return is_list_of({OptionalType});
    case kScalar: case kElement: return is({TensorType, NumberType, FloatType, IntType, SymIntType});
    case kSeed: return is({GeneratorType});
    case kInt: return is({IntType, SymIntType});
    case kFloat: return is({FloatType, NumberType});
    case kBool: return is({BoolType});
    case kInts: return is_list_of({IntType, SymIntType, BoolType});
    case kFloats: return is_list_of({FloatType});
    case kString: return is({StringType});
    case kDType: return is({ScalarTypeType});
    case kUnused: return true;
      // clang-format on
  }
  return false;
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

}  // namespace

std::optional<Operator> Operator::match(const c10::OperatorHandle& handle, const lower::Lowering& lowering) {
  const auto& arguments = handle.schema().arguments();
  const auto& parameters = lowering.parameters;
  const size_t inputs = std::ranges::find_if(arguments, &c10::Argument::is_out) - arguments.begin();
  const bool adds_seed = parameters.size() == inputs + 1 && parameters.back().kind == lower::Kind::kSeed;
  if (parameters.size() != inputs && !adds_seed) return std::nullopt;

  std::vector<size_t> destinations;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (i < inputs && !fits(arguments[i], parameters[i])) return std::nullopt;
    if (!is_written(arguments[i]) || (i < inputs && parameters[i].mutated)) continue;
    if ((0 < i && i < inputs) || arguments[i].type()->kind() != TypeKind::TensorType) return std::nullopt;
    destinations.push_back(i);
  }
  const c10::OperatorName& full_name = handle.operator_name();
  const std::string name = full_name.name.substr(full_name.name.find("::") + 2);
  return Operator{.handle = handle,
                  .lowering = &lowering,
                  .name = name,
                  .identity = Hasher().add(full_name.name).add(full_name.overload_name).finish(),
                  .argument_count = arguments.size(),
                  .input_count = inputs,
                  .destinations = std::move(destinations),
                  .counter = &metrics::counter("xla::" + name)};
}

}  // namespace lazuli::aten
