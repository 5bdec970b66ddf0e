#include "hlo/builder.h"

#include <bit>
#include <utility>

#include "hlo/channels_last.h"
#include "hlo/exactness.h"
#include "hlo/printer.h"
#include "hlo/scalars.h"

namespace lazuli::hlo {
namespace {

thread_local Builder* current_builder = nullptr;

// Floats are written as their bits, which is exact and covers infinities and NaN.
std::string literal(const Number& number, DType dtype) {
  const double real = to_double(number);
  if (dtype == DType::kBool) return real != 0 ? "true" : "false";
  if (dtype == DType::kFloat64) return fmt::format("0x{:016X}", std::bit_cast<uint64_t>(real));
  if (dtype == DType::kFloat32)
    return fmt::format("0x{:08X}", std::bit_cast<uint32_t>(static_cast<float>(real)));
  const int64_t whole = std::get<int64_t>(number);
  const int64_t unused_bits = 64 - 8 * byte_width(dtype);
  if (is_signed(dtype)) return fmt::to_string(whole << unused_bits >> unused_bits);
  return fmt::to_string(static_cast<uint64_t>(whole) << unused_bits >> unused_bits);
}

}  // namespace

Value::Value(const Number& number)
    : Value(constant(number, std::holds_alternative<double>(number) ? number_dtype() : DType::kInt64)
                .weakened()) {}

const Node& Value::node() const {
  if (node_ == nullptr) fail("a tensor that is needed is undefined");
  return *node_;
}

const Type& Value::type() const { return node().types[index_]; }

int64_t Value::size(int64_t axis) const {
  require(-rank() <= axis && axis < rank(), "a tensor of shape {} has no dimension {}", dims(), axis);
  return dims()[axis < 0 ? axis + rank() : axis];
}

bool Value::is(double number) const {
  const auto& known = node().constant;
  return known && to_double(*known) == number;
}

Builder::Builder()
    : outer_(std::exchange(current_builder, this)),
      first_id_(outer_ == nullptr ? 0 : outer_->first_id_ + std::ssize(outer_->nodes_)) {}

Builder::~Builder() { current_builder = outer_; }

Builder& Builder::current() {
  if (current_builder == nullptr) fail("no StableHLO function is being built");
  return *current_builder;
}

Value Builder::parameter(Type type) {
  return parameters_.emplace_back(&add({.types = {std::move(type)}}), 0);
}

const Node& Builder::add(Node node) {
  for (const Value operand : node.operands) {
    require(operand.node().id >= first_id_, "{} uses a value from outside its region", node.op);
  }
  node.id = first_id_ + std::ssize(nodes_);
  node.location = location;
  node.forms = possible_forms(node);
  return nodes_.emplace_back(std::move(node));
}

Value emit(std::string_view op, Values operands, Type type, std::string attributes) {
  return {&Builder::current().add({op, std::move(operands), {std::move(type)}, std::move(attributes)}), 0};
}

Values results_of(const Node& node) {
  Values results;
  for (int i = 0; i < std::ssize(node.types); ++i) results.emplace_back(&node, i);
  return results;
}

std::string region(const std::vector<DType>& parameters, const Body& body) {
  Builder builder;
  builder.is_scalar_region = true;
  for (const DType dtype : parameters) builder.parameter({dtype, {}});
  return print_region(builder, body(builder.parameters()));
}

Value constant(Number number, DType dtype) {
  // Narrow floats and complex numbers are left to the compiler's own conversion.
  if (const DType written = widened(real_dtype(dtype)); written != dtype) {
    return emit_elementwise("stablehlo.convert", {constant(number, written)}, dtype);
  }
  if (is_integer(dtype) && std::holds_alternative<double>(number)) {
    number = static_cast<int64_t>(std::get<double>(number));
  }
  const Type type{dtype, {}};
  return {&Builder::current().add(
              {.op = "stablehlo.constant",
               .types = {type},
               .attributes = fmt::format("value = dense<{}> : {}", literal(number, dtype), mlir_name(type)),
               .constant = number}),
          0};
}

std::string array_attribute(std::string_view name, const Dims& values) {
  return fmt::format("{} = array<i64{}{}>", name, values.empty() ? "" : ": ", fmt::join(values, ", "));
}

}  // namespace lazuli::hlo
