#include "buckets/sketch.h"

#include <algorithm>
#include <bit>
#include <map>
#include <ranges>

#include "hlo/scalars.h"
#include "hlo/sketching.h"

namespace lazuli::buckets {

using hlo::Dims;
using hlo::Node;
using hlo::Value;
using hlo::Values;

namespace {

std::vector<const Node*> needed_steps(const std::deque<Node>& nodes, const Values& results) {
  std::vector<bool> is_needed(nodes.size());
  for (const Value result : results) is_needed[result.node().id] = true;
  std::vector<const Node*> steps;
  for (const Node& node : std::views::reverse(nodes)) {
    if (!is_needed[node.id] || node.op.empty()) continue;
    steps.push_back(&node);
    for (const Value operand : node.operands) is_needed[operand.node().id] = true;
  }
  std::ranges::reverse(steps);
  return steps;
}

int64_t word_of(const hlo::Number& number, hlo::DType dtype) {
  return is_float(dtype) ? std::bit_cast<int64_t>(hlo::to_double(number))
                         : std::visit([](auto value) { return static_cast<int64_t>(value); }, number);
}

}  // namespace

Sketch::Sketch(tape::OpRef given) : op(std::move(given)) {
  using enum tape::Op::Role;
  if (op->takes_any_sizes) {
    kind = Kind::kPassing;
  } else if (op->role != kOperator && op->role != kAccess) {
    kind = Kind::kOpaque;
  }
  draw();
  if (!std::ranges::all_of(steps, [this](const Node* step) { return relate(*step); })) {
    kind = Kind::kOpaque;
    draw();
  }
  for (const Value scalar : scalars) keep_whole(scalar);
  if (kind == Kind::kOpaque) {
    for (const Values* values : {&operands, &results}) {
      for (const Value each : *values) keep_whole(each);
    }
  }
  number_axes();
}

void Sketch::draw() {
  hlo::Builder builder;
  builder.is_sketch = true;
  operands = scalars = results = {};
  for (const hlo::Type& type : op->operand_types) operands.push_back(builder.parameter(type));
  while (scalars.size() < op->scalar_count) scalars.push_back(builder.parameter(hlo::scalar_type()));
  if (kind == Kind::kOpaque) {
    for (const hlo::Type& type : op->result_types) results.push_back(builder.parameter(type));
  } else {
    results = kind == Kind::kPassing ? operands : op->lower(operands, scalars);
  }
  faults = builder.faults();
  nodes_ = builder.take_nodes();
  Values wanted = results;
  for (const hlo::Fault& fault : faults) wanted.push_back(fault.happened);
  steps = needed_steps(nodes_, wanted);

  sizes = whole_axes = {};
  reshapes = {};
  links = {};
  numbers = {};
  first_axes_.assign(nodes_.size(), {});
  first_numbers_.assign(nodes_.size(), 0);
  std::vector<const Node*> all = steps;
  for (const Value parameter : builder.parameters()) all.push_back(&parameter.node());
  for (const Node* const node : all) {
    for (const hlo::Type& type : node->types) {
      first_axes_[node->id].push_back(std::ssize(sizes));
      sizes.insert(sizes.end(), type.dims.begin(), type.dims.end());
    }
  }
  axes_ = hlo::range(0, std::ssize(sizes));
}

// Returns whether the node can be padded.
bool Sketch::relate(const Node& node) {
  first_numbers_[node.id] = numbers.size();
  const Value result(&node, 0);
  if (node.rule) {
    relate_by_rule(node);
  } else if (node.is_elementwise || node.op == "stablehlo.reverse") {
    for (const Value operand : node.operands) tie_all(operand, result);
  } else if (node.op == "stablehlo.constant") {
    keep_whole(result);
    if (node.constant) numbers.push_back({word_of(*node.constant, result.dtype())});
  } else if (node.op == "stablehlo.optimization_barrier") {
    for (int i = 0; i < std::ssize(node.operands); ++i) tie_all(node.operands[i], {&node, i});
  } else if (node.op == "stablehlo.bitcast_convert") {
    const Value longer = result.rank() > node.operands[0].rank() ? result : node.operands[0];
    tie_all(node.operands[0], result);
    if (result.rank() != node.operands[0].rank()) whole_axes.push_back(place_of(longer, longer.rank() - 1));
  } else {
    return node.op == "stablehlo.iota" || relate_rearrangement(node);
  }
  return true;
}

bool Sketch::relate_rearrangement(const Node& node) {
  if (node.operands.empty() || node.types.size() != 1) return false;
  const Value result(&node, 0), x = node.operands[0];
  const int64_t rank = x.rank();
  const auto places = [&](Value of) { return hlo::range(place_of(of, 0), place_of(of, of.rank())); };
  if (node.op == "stablehlo.reshape") {
    if (x.numel() > 0) reshapes.emplace_back(places(x), places(result));
  } else if (node.op == "stablehlo.transpose") {
    for (int64_t i = 0; i < rank; ++i) tie(x, node.axes[i], result, i);
  } else if (node.op == "stablehlo.broadcast_in_dim") {
    for (int64_t i = 0; i < rank; ++i) tie(x, i, result, node.axes[i]);
  } else if (node.op == "stablehlo.slice" || node.op == "stablehlo.pad") {
    const bool is_slice = node.op == "stablehlo.slice";
    for (int64_t i = 0; i < rank; ++i) {
      const int64_t start = node.axes[i], step = node.axes[rank + i] + (is_slice ? 0 : 1);
      relate_axis(x, result, i, start == 0 && step == 1,
                  is_slice ? Link{.by = Link::By::kSlice, .over = step} : Link{.times = step});
      numbers.push_back({start, place_of(x, i)});
    }
  } else if (node.op == "stablehlo.dynamic_slice") {
    for (int64_t i = 0; i < rank; ++i) relate_axis(x, result, i, true, {.by = Link::By::kSlice});
  } else if (node.op == "stablehlo.dynamic_update_slice") {
    tie_all(x, result);
    for (int64_t i = 0; i < rank; ++i) relate_axis(x, node.operands[1], i, true, {.by = Link::By::kSlice});
  } else if (node.op == "stablehlo.concatenate") {
    for (const Value part : node.operands) {
      for (int64_t i = 0; i < rank; ++i)
        relate_axis(part, result, i, i != node.axes[0], {.by = Link::By::kJoining});
    }
  } else {
    return false;
  }
  return true;
}

void Sketch::relate_by_rule(const Node& node) {
  std::map<int64_t, std::pair<Value, int64_t>> labelled;
  const auto label = [&](Value x, const Dims& labels) {
    for (int64_t axis = 0; axis < x.rank(); ++axis) {
      if (labels.at(axis) == hlo::AxisRule::kWhole) {
        whole_axes.push_back(place_of(x, axis));
      } else if (x.size(axis) != 1) {
        const auto [first, first_axis] = labelled.try_emplace(labels[axis], x, axis).first->second;
        tie(first, first_axis, x, axis);
      }
    }
  };
  for (size_t i = 0; i < node.operands.size(); ++i)
    label(node.operands[i], node.rule->operands.at(node.axes[i]));
  for (int i = 0; i < std::ssize(node.types); ++i) label({&node, i}, node.rule->results.at(i));
  for (const hlo::AxisRule::Ratio& ratio : node.rule->ratios) {
    const auto from = labelled.find(ratio.operand_label), to = labelled.find(ratio.result_label);
    if (from == labelled.end() || to == labelled.end()) continue;
    links.push_back({place_of(from->second.first, from->second.second),
                     place_of(to->second.first, to->second.second), Link::By::kOther, ratio.times,
                     ratio.over});
  }
}

void Sketch::relate_axis(Value from, Value to, int64_t axis, bool may_be_same, Link link) {
  if (may_be_same && from.size(axis) == to.size(axis)) return tie(from, axis, to, axis);
  link.from = place_of(from, axis);
  link.to = place_of(to, axis);
  links.push_back(link);
}

void Sketch::tie(Value x, int64_t x_axis, Value y, int64_t y_axis) {
  if (x.size(x_axis) == y.size(y_axis)) axes_[root_of(place_of(x, x_axis))] = root_of(place_of(y, y_axis));
}

void Sketch::tie_all(Value x, Value y) {
  for (int64_t i = 0; i < std::min(x.rank(), y.rank()); ++i) tie(x, i, y, i);
}

void Sketch::keep_whole(Value x) {
  for (int64_t i = 0; i < x.rank(); ++i) whole_axes.push_back(place_of(x, i));
}

int64_t Sketch::root_of(int64_t place) {
  while (axes_[place] != place) place = axes_[place] = axes_[axes_[place]];
  return place;
}

void Sketch::number_axes() {
  Dims numbered(axes_.size(), -1), distinct;
  for (int64_t place = 0; place < std::ssize(axes_); ++place) {
    int64_t& number = numbered[root_of(place)];
    if (number < 0) {
      number = std::ssize(distinct);
      distinct.push_back(sizes[place]);
    }
    numbered[place] = number;
  }
  axes_ = std::move(numbered);
  sizes = std::move(distinct);
  whole_axes = hlo::pick(axes_, whole_axes);
  for (auto& [from, to] : reshapes)
    std::tie(from, to) = std::pair(hlo::pick(axes_, from), hlo::pick(axes_, to));
  for (Link& link : links) std::tie(link.from, link.to) = std::pair(axes_[link.from], axes_[link.to]);
  for (Number& number : numbers) number.axis = number.axis < 0 ? number.axis : axes_[number.axis];

  Hasher hasher;
  for (const Node* const step : steps) hasher.add(step->op);
  structure = hasher.add(axes_).add(numbers.size()).finish();
}

}  // namespace lazuli::buckets
