#include "hlo/sketching.h"

#include <memory>

#include "hlo/elementwise.h"
#include "hlo/precision.h"
#include "hlo/printer.h"
#include "hlo/scalars.h"
#include "hlo/shape.h"

namespace lazuli::hlo {
namespace {

// Behind a transposition or a widening, so that a matmul still sees those.
Value filled_where(Value x, int64_t axis, Value is_real, Value filler) {
  const Node& node = x.node();
  if (node.op == "stablehlo.transpose")
    return transpose(filled_where(node.operands[0], node.axes[axis], is_real, filler), node.axes);
  if (node.op == "stablehlo.convert" && is_16_bit_float(node.operands[0].dtype()) && filler.is(0))
    return convert(filled_where(node.operands[0], axis, is_real, filler), x.dtype());
  return select(broadcast_in_dim(is_real, x.dims(), {axis}), x, convert(filler, x.dtype()));
}

// The scopes that a lowering runs in are gone by the time that its operations are redone.
std::function<Values(Padded&)> in_present_scopes(std::function<Values(Padded&)> redo) {
  return [redo = std::move(redo), precision = precision_in_scope(), dtype = number_dtype()](Padded& padded) {
    const PrecisionScope as_sketched(precision);
    const NumberScope numbers(dtype);
    return redo(padded);
  };
}

}  // namespace

Value Padded::filled(size_t operand, const Dims& axes, Value filler) {
  Value x = operands[operand];
  for (const int64_t axis : x.defined() ? axes : Dims{}) {
    if (is_padded(operand, axis)) x = filled_where(x, axis, is_real(operand, axis), filler);
  }
  return x;
}

bool is_sketching() { return Builder::current().is_sketch; }

Values sketched(const Values& operands, AxisRule rule) {
  Node node{.op = "sketched", .operands = operands};
  {
    Builder scratch;
    Padded unpadded(operands);
    for (Value& operand : unpadded.operands) {
      if (operand.defined()) operand = scratch.parameter(operand.type());
    }
    node.types = types_of(rule.redo(unpadded));
  }
  for (size_t i = 0; i < operands.size(); ++i) {
    if (operands[i].defined()) node.axes.push_back(static_cast<int64_t>(i));
  }
  std::erase_if(node.operands, std::not_fn(&Value::defined));
  rule.redo = in_present_scopes(std::move(rule.redo));
  node.rule = std::make_shared<const AxisRule>(std::move(rule));
  return results_of(Builder::current().add(std::move(node)));
}

Body detached(const Body& body, const std::vector<DType>& parameters) {
  Builder builder;
  builder.is_scalar_region = true;
  for (const DType dtype : parameters) builder.parameter({dtype, {}});
  const Values results = body(builder.parameters());
  const auto nodes = std::make_shared<const std::deque<Node>>(builder.take_nodes());
  return [nodes, results](const Values& arguments) {
    Values copies;
    const auto copied = [&](Values values) {
      for (Value& value : values) value = copies[value.node().id - nodes->front().id];
      return values;
    };
    for (const Node& node : *nodes) {
      Node copy = node;
      copy.operands = copied(node.operands);
      copies.push_back(node.op.empty() ? arguments[copies.size()] : Value(&Builder::current().add(copy), 0));
    }
    return copied(results);
  };
}

}  // namespace lazuli::hlo
