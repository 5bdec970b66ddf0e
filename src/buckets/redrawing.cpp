#include "buckets/redrawing.h"

#include <algorithm>
#include <set>

#include "buckets/padded_shapes.h"
#include "hlo/barrier.h"
#include "hlo/channels_last.h"
#include "hlo/elementwise.h"
#include "hlo/exactness.h"
#include "hlo/shape.h"
#include "hlo/sketching.h"

namespace lazuli::buckets {

using namespace hlo;  // NOLINT(google-build-using-namespace): padding is written in this vocabulary.

namespace {

Padding without_padding(const Dims& dims) {
  Padding padding;
  for (const int64_t size : dims) padding.push_back(tape::fixed_form(size));
  return padding;
}

class RuleOperands final : public Padded {
 public:
  RuleOperands(const Sizes& sizes, size_t count) : Padded(Values(count)), paddings(count), sizes_(sizes) {}

  bool is_padded(size_t operand, int64_t axis) const override { return varies(paddings[operand][axis]); }
  Value size(size_t operand, int64_t axis) override { return sizes_.of(paddings[operand][axis]); }
  Value is_real(size_t operand, int64_t axis) override {
    return buckets::is_real(sizes_, paddings[operand][axis]);
  }
  std::optional<int64_t> result_size(int64_t axis) const override { return capacity_of(result[axis]); }

  Value places(size_t operand, int64_t axis, Value positions) override {
    return places_of(sizes_, paddings[operand][axis], positions);
  }

  Value result_positions() override {
    if (std::ranges::none_of(result, tape::varies)) return {};
    const Dims dims = capacities(result);
    const DType dtype = product(dims) < INT32_MAX ? DType::kInt32 : DType::kInt64;
    Value all;
    for (int64_t axis = 0; axis < std::ssize(dims); ++axis) {
      const Value along = broadcast_in_dim(true_positions(sizes_, result[axis], dtype), dims, {axis});
      all = all.defined() ? all * sizes_.of(result[axis], dtype) + along : along;
    }
    return all;
  }

  std::vector<Padding> paddings;
  Padding result;  // The first.

 private:
  const Sizes& sizes_;
};

}  // namespace

Values Redrawing::draw(const Values& operands, const Values& scalars, const Body& lower) {
  if (sketch_.kind == Sketch::Kind::kPassing) return lower(operands);
  for (size_t i = 0; i < operands.size(); ++i) values_[sketch_.operands[i].node().id] = {operands[i]};
  if (sketch_.kind == Sketch::Kind::kOpaque)
    return draw_at_true_shapes(sketch_.operands, sketch_.results, lower);
  for (size_t i = 0; i < sketch_.scalars.size(); ++i) values_[sketch_.scalars[i].node().id] = {scalars[i]};
  for (const Node* const step : sketch_.steps) values_[step->id] = draw_node(*step);
  for (const Fault& fault : sketch_.faults)
    Builder::current().faults().push_back({drawn(fault.happened), fault.kind, without_sizes(fault.message)});
  Values results;
  for (const Value result : sketch_.results) results.push_back(drawn(result));
  return results;
}

Padding Redrawing::padding_of(Value x) const {
  Padding padding;
  for (const int64_t axis : sketch_.axes_of(x)) padding.push_back(variant_.forms[axis]);
  return padding;
}

bool Redrawing::are_tied(Value x, Value y, int64_t axis) const {
  return sketch_.axes_of(x)[axis] == sketch_.axes_of(y)[axis];
}

Value Redrawing::number(const Node& node, size_t i, DType dtype) const {
  const size_t position = sketch_.first_number(node) + i;
  const int64_t word = sketch_.numbers[position].word;
  if (variant_.is_scalar[position]) return sizes_.number(word, dtype);
  return constant(node.constant.value_or(word), dtype);
}

Values Redrawing::draw_node(const Node& node) {
  const Value result(&node, 0);
  Values operands;
  for (const Value operand : node.operands) operands.push_back(drawn(operand));
  if (node.rule) return draw_by_rule(node);
  if (node.constant) return {number(node, 0, result.dtype())};
  if (node.op == "stablehlo.optimization_barrier") return behind_barrier(operands);
  if (result.numel() == 0) return {full(0, {result.dtype(), capacities(padding_of(result))})};
  if (node.is_elementwise) {
    if (operands.size() <= 2) operands = kept_as_written(node.op, std::move(operands));
    return {emit_elementwise(node.op, std::move(operands), result.dtype(), node.attributes)};
  }
  const bool is_bitcast = node.op == "stablehlo.bitcast_convert";
  if (is_bitcast) {
    // Between widths, the narrower side's last axis is a part of one number.
    const auto with_whole_end = [&](Value x, Value other) {
      Padding padding = padding_of(x);
      if (x.rank() > other.rank()) padding.back() = tape::fixed_form(x.size(-1));
      return padding;
    };
    const Value x = node.operands[0];
    return {
        converted(bitcast(converted(operands[0], padding_of(x), with_whole_end(x, result)), result.dtype()),
                  with_whole_end(result, x), padding_of(result))};
  }
  if (node.op != "stablehlo.constant") return {draw_rearrangement(node)};
  return {converted(emit(node.op, {}, result.type(), node.attributes), without_padding(result.dims()),
                    padding_of(result))};
}

Value Redrawing::draw_rearrangement(const Node& node) {
  const Value result(&node, 0);
  const Dims dims = capacities(padding_of(result));
  if (node.op == "stablehlo.iota") {
    const Form& form = form_of(result, node.axes[0]);
    if (in_order(form) == form) return iota({result.dtype(), dims}, node.axes[0]);
    return broadcast_in_dim(convert(true_positions(sizes_, form, DType::kInt32), result.dtype()), dims,
                            node.axes);
  }
  const Value source = node.operands[0];
  Value x = drawn(source);
  if (node.op == "stablehlo.reshape") return reshaped(sizes_, x, padding_of(source), padding_of(result));
  if (node.op == "stablehlo.transpose") return transpose(x, node.axes);
  if (node.op == "stablehlo.broadcast_in_dim") return broadcast_in_dim(x, dims, node.axes);
  if (node.op == "stablehlo.reverse") {
    for (const int64_t axis : node.axes) x = padded_reverse(sizes_, x, axis, form_of(source, axis));
    return x;
  }
  if (node.op != "stablehlo.concatenate") return draw_part(node);
  const int64_t axis = node.axes[0];
  Values parts;
  std::vector<Form> forms;
  for (const Value part : node.operands) {
    if (part.size(axis) == 0) continue;
    parts.push_back(drawn(part));
    forms.push_back(form_of(part, axis));
  }
  return padded_concatenate(sizes_, parts, axis, forms, form_of(result, axis));
}

// A slice, a padding or an update.
Value Redrawing::draw_part(const Node& node) {
  const bool is_update = node.op == "stablehlo.dynamic_update_slice";
  const Value source = node.operands[0], other = is_update ? node.operands[1] : Value(&node, 0);
  const int64_t rank = source.rank();
  std::vector<AxisForms> changed;
  for (int64_t axis = 0; axis < rank; ++axis) {
    if (!are_tied(source, other, axis))
      changed.push_back({axis, form_of(source, axis), form_of(other, axis)});
  }
  Value x = drawn(source);
  if (is_update) {
    Values starts;
    for (const Value start : std::span(node.operands).subspan(2)) starts.push_back(drawn(start));
    return other.numel() == 0 ? x : padded_update(sizes_, x, drawn(other), starts, changed);
  }
  for (const AxisForms& forms : changed) {
    const int64_t axis = forms.axis;
    if (node.op == "stablehlo.dynamic_slice") {
      x = padded_slice(sizes_, x, forms,
                       clamped_start(sizes_, drawn(node.operands[1 + axis]), forms.from, forms.to), 1);
    } else if (node.op == "stablehlo.slice") {
      x = padded_slice(sizes_, x, forms, number(node, axis, DType::kInt64), node.axes[rank + axis]);
    } else {
      x = padded_pad(sizes_, x, forms, drawn(node.operands[1]), number(node, axis, DType::kInt64),
                     node.axes[rank + axis]);
    }
  }
  return x;
}

Values Redrawing::draw_by_rule(const Node& node) {
  const AxisRule& rule = *node.rule;
  const auto as_ruled = [&](Value x, const Dims& labels) {
    Padding padding = padding_of(x);
    for (int64_t axis = 0; axis < x.rank(); ++axis) {
      if (labels[axis] == AxisRule::kWhole) padding[axis] = tape::fixed_form(x.size(axis));
      if (std::ranges::count(rule.ordered, labels[axis]) > 0) padding[axis] = in_order(padding[axis]);
    }
    return padding;
  };
  RuleOperands padded(sizes_, rule.operands.size());
  for (size_t i = 0; i < node.operands.size(); ++i) {
    const Value x = node.operands[i];
    const int64_t slot = node.axes[i];
    padded.paddings[slot] = as_ruled(x, rule.operands[slot]);
    padded.operands[slot] = converted(drawn(x), padding_of(x), padded.paddings[slot]);
  }
  padded.result = as_ruled({&node, 0}, rule.results[0]);
  Values results = rule.redo(padded);
  for (int i = 0; i < std::ssize(results); ++i)
    results[i] = converted(results[i], as_ruled({&node, i}, rule.results[i]), padding_of({&node, i}));
  return results;
}

Values Redrawing::draw_at_true_shapes(const Values& operands, const Values& results, const Body& lower) {
  Values values;
  for (const Value x : operands)
    values.push_back(converted(drawn(x), padding_of(x), without_padding(x.dims())));
  values = lower(values);
  for (size_t i = 0; i < results.size(); ++i)
    values[i] = converted(values[i], without_padding(results[i].dims()), padding_of(results[i]));
  return values;
}

Value Redrawing::converted(Value x, const Padding& from, const Padding& to) {
  require(x.dims() == capacities(from), "padding {} gave the shape {} where {} was expected",
          sketch_.op->name, x.dims(), capacities(from));
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    keeps_true_shape_ |= varies(from[axis]) != varies(to[axis]);
    x = reformed(sizes_, x, axis, from[axis], to[axis]);
  }
  return x;
}

// The program will serve other sizes.
std::string Redrawing::without_sizes(const std::string& message) const {
  std::set<std::string> varying;
  for (size_t i = 0; i < sketch_.numbers.size(); ++i) {
    if (variant_.is_scalar[i]) varying.insert(std::to_string(sketch_.numbers[i].word));
  }
  std::string text;
  for (size_t at = 0; at < message.size();) {
    const size_t end =
        std::max(at + 1, std::min(message.find_first_not_of("0123456789", at), message.size()));
    const std::string word = message.substr(at, end - at);
    text += varying.contains(word) ? "(a size that varies)" : word;
    at = end;
  }
  return text;
}

}  // namespace lazuli::buckets
