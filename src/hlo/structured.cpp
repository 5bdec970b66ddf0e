#include "hlo/structured.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "hlo/channels_last.h"
#include "hlo/elementwise.h"
#include "hlo/emulation.h"
#include "hlo/exactness.h"
#include "hlo/module.h"
#include "hlo/padding_rules.h"
#include "hlo/partitioning.h"
#include "hlo/precision.h"
#include "hlo/rewrites.h"
#include "hlo/shape.h"
#include "hlo/threefry.h"

namespace lazuli::hlo {
namespace {

Body body_of(const Combiner& combine) {
  return [combine](const Values& pair) { return Values{combine(pair[0], pair[1])}; };
}

// What reduce and reduce_window have in common.
Values emit_reduction(std::string_view op, const Values& inputs, const Values& identities, const Dims& dims,
                      std::string attributes, const Body& body) {
  Node node{.op = op, .operands = inputs, .attributes = std::move(attributes)};
  std::vector<DType> parameters(2 * inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    require(inputs[i].dims() == inputs[0].dims(), "cannot reduce {} with {}", inputs[i].dims(),
            inputs[0].dims());
    parameters[i] = parameters[inputs.size() + i] = inputs[i].dtype();
    node.operands.push_back(convert(identities.at(i), inputs[i].dtype()));
    node.types.push_back({inputs[i].dtype(), dims});
  }
  node.regions = {region(parameters, body)};
  return results_of(Builder::current().add(std::move(node)));
}

bool is_matmul_operand(DType dtype) {
  return is_16_bit_float(dtype) || dtype == DType::kInt8 ||
         (target().has.float8_matmuls && (dtype == DType::kFloat8E4M3FN || dtype == DType::kFloat8E5M2));
}

// The same elements as they were before they were widened, and otherwise nothing.
Value before_widening(Value x) {
  const Node& node = x.node();
  if (node.op == "stablehlo.convert")
    return is_matmul_operand(node.operands[0].dtype()) ? node.operands[0] : Value();
  const bool only_moves = node.op == "stablehlo.reshape" || node.op == "stablehlo.transpose" ||
                          node.op == "stablehlo.broadcast_in_dim";
  const Value narrow = only_moves ? before_widening(node.operands[0]) : Value();
  if (!narrow.defined()) return {};
  Node moved = node;
  moved.operands = {narrow};
  moved.types[0].dtype = narrow.dtype();
  return {&Builder::current().add(std::move(moved)), 0};
}

// A product of two narrow floats is exact in float32, and one of int8 in int32, so this changes no term of
// the sum.
void undo_widening(Value& x, Value& y) {
  if ((x.dtype() != DType::kFloat32 && x.dtype() != DType::kInt32) || !target().has.narrow_matmuls) return;
  const Value narrow_x = before_widening(x), narrow_y = before_widening(y);
  if (!narrow_x.defined() || !narrow_y.defined()) return;
  if (is_float(narrow_x.dtype()) != is_float(x.dtype())) return;
  const bool are_float8 = is_float8(narrow_x.dtype()) && is_float8(narrow_y.dtype());
  if (narrow_x.dtype() != narrow_y.dtype() && !are_float8) return;
  x = narrow_x;
  y = narrow_y;
}

bool lacks_contraction(Value x) {
  return is_integer(x.dtype()) && byte_width(x.dtype()) == 8 && !target().has.int64_contractions;
}

void fill_defaults(Window& window) {
  const size_t rank = window.sizes.size();
  for (Dims* list : {&window.strides, &window.dilations, &window.input_dilations}) {
    if (list->empty()) list->assign(rank, 1);
    require(list->size() == rank && std::ranges::all_of(*list, [](int64_t step) { return step > 0; }),
            "expected {} positive strides or dilations, but got {}", rank, *list);
  }
  for (Dims* list : {&window.low, &window.high}) {
    if (list->empty()) list->assign(rank, 0);
    require(list->size() == rank, "expected {} paddings, but got {}", rank, *list);
  }
}

Dims window_positions(const Dims& input, const Window& window) {
  require(input.size() == window.sizes.size(), "a window of {} does not suit the shape {}", window.sizes,
          input);
  const auto dilated = [](int64_t size, int64_t dilation) {
    return size == 0 ? 0 : (size - 1) * dilation + 1;
  };
  Dims positions;
  for (size_t i = 0; i < input.size(); ++i) {
    const int64_t room = window.low[i] + dilated(input[i], window.input_dilations[i]) + window.high[i] -
                         dilated(window.sizes[i], window.dilations[i]);
    positions.push_back(room < 0 ? 0 : room / window.strides[i] + 1);
  }
  return positions;
}

std::string padding_attribute(const Window& window) {
  std::vector<Dims> pairs;
  pairs.reserve(window.low.size());
  for (size_t i = 0; i < window.low.size(); ++i) pairs.push_back({window.low[i], window.high[i]});
  return fmt::format("padding = dense<{}> : tensor<{}x2xi64>", pairs, pairs.size());
}

std::string axis_labels(const ConvolutionAxes& axes, const char* batch, const char* feature) {
  std::vector<std::string> labels(axes.spatial.size() + 2);
  labels.at(axes.batch) = batch;
  labels.at(axes.feature) = feature;
  for (size_t i = 0; i < axes.spatial.size(); ++i) labels.at(axes.spatial[i]) = fmt::to_string(i);
  return fmt::format("[{}]", fmt::join(labels, ", "));
}

}  // namespace

Values reduce(const Values& inputs, const Values& identities, Dims axes, const Body& body) {
  std::ranges::sort(axes);
  const Dims kept = other_axes(inputs.at(0).rank(), axes);
  require(std::ssize(kept) + std::ssize(axes) == inputs[0].rank(), "cannot reduce the shape {} over {}",
          inputs[0].dims(), axes);
  if (axes.empty()) return inputs;
  if (is_sketching()) return sketch_reduce(inputs, identities, axes, body);
  return emit_reduction("stablehlo.reduce", inputs, identities, pick(inputs[0].dims(), kept),
                        array_attribute("dimensions", axes), body);
}

Value reduce(Value x, Value identity, const Dims& axes, const Combiner& combine) {
  return reduce(Values{x}, Values{identity}, axes, body_of(combine))[0];
}

namespace {

// When devices combine their parts, they may drop a NaN, so in a partitioned program it is looked for apart.
Value reduce_extreme(Value x, const Dims& axes, bool is_maximum) {
  if (is_sketching()) {
    return sketch_reduction(x, (is_maximum ? lowest : highest)(x.dtype()), axes,
                            is_maximum ? reduce_max : reduce_min);
  }
  const auto plain = [&] {
    return hlo::reduce(x, (is_maximum ? lowest : highest)(x.dtype()), axes, is_maximum ? maximum : minimum);
  };
  if (!is_float(x.dtype())) return plain();
  if (is_partitioned())
    return select(reduce_any(is_nan(x), axes), std::numeric_limits<double>::quiet_NaN(), plain());
  const Value own = rewrites().float_extreme(x, axes, is_maximum);
  return own.defined() ? own : plain();
}

}  // namespace

Value reduce_sum(Value x, const Dims& axes) {
  if (is_sketching()) return sketch_reduction(x, 0, axes, reduce_sum);
  const Value own = rewrites().sum(x, axes);
  return own.defined() ? own : reduce(kept_as_terms(x), 0, axes, std::plus());
}

Value reduce_max(Value x, const Dims& axes) { return reduce_extreme(x, axes, /*is_maximum=*/true); }
Value reduce_min(Value x, const Dims& axes) { return reduce_extreme(x, axes, /*is_maximum=*/false); }

Value reduce_any(Value x, const Dims& axes) {
  return reduce(convert(x, DType::kBool), 0, axes, std::bit_or());
}
Value reduce_all(Value x, const Dims& axes) {
  return reduce(convert(x, DType::kBool), 1, axes, std::bit_and());
}

void fault_if(Value bad, ErrorKind kind, std::string message) {
  if (bad.numel() == 0) return;
  Builder::current().faults().push_back({reduce_any(bad, range(0, bad.rank())), kind, std::move(message)});
}

Values reduce_window(const Values& inputs, const Values& identities, Window window, const Body& body) {
  fill_defaults(window);
  if (is_sketching()) return sketch_reduce_window(inputs, identities, window, body);
  if (hides_channels_last(inputs.at(0))) {
    for (Dims* list : {&window.sizes, &window.strides, &window.low, &window.high, &window.dilations,
                       &window.input_dilations}) {
      *list = entries_to_channels_last(*list);
    }
    Values values(inputs.size());
    std::ranges::transform(inputs, values.begin(), to_channels_last);
    values = reduce_window(values, identities, window, body);
    std::ranges::transform(values, values.begin(), from_channels_last);
    return values;
  }
  const Dims positions = window_positions(inputs.at(0).dims(), window);
  if (std::ranges::any_of(inputs, lacks_contraction)) {
    if (product(positions) > 0) return emulate_reduce_window(inputs, identities, window, body);
    Values empty;
    for (const Value input : inputs) empty.push_back(full(0, {input.dtype(), positions}));
    return empty;
  }
  Dims sliding = wrong_splits().windows ? range(0, inputs[0].rank()) : Dims{};
  std::erase_if(sliding, [&](int64_t axis) {
    return window.sizes[axis] == 1 && positions[axis] == inputs[0].size(axis);
  });
  const auto kept_whole = [&](Values values) {
    for (Value& value : values) value = keep_whole(value, sliding);
    return values;
  };
  return kept_whole(emit_reduction(
      "stablehlo.reduce_window", kept_whole(inputs), identities, positions,
      fmt::format("{}, {}, {}, {}, {}", array_attribute("window_dimensions", window.sizes),
                  array_attribute("window_strides", window.strides),
                  array_attribute("base_dilations", window.input_dilations),
                  array_attribute("window_dilations", window.dilations), padding_attribute(window)),
      body));
}

Value reduce_window(Value x, Value identity, const Window& window, const Combiner& combine) {
  return reduce_window(Values{x}, Values{identity}, window, body_of(combine))[0];
}

Value dot_general(Value x, Value y, const DotAxes& x_axes, const DotAxes& y_axes) {
  require(x.dtype() == y.dtype(), "expected both operands to have the same dtype, but got {} and {}",
          x.dtype(), y.dtype());
  require(pick(x.dims(), x_axes.contracting) == pick(y.dims(), y_axes.contracting) &&
              pick(x.dims(), x_axes.batch) == pick(y.dims(), y_axes.batch),
          "the shapes {} and {} cannot be multiplied", x.dims(), y.dims());
  if (is_sketching()) return sketch_dot(x, y, x_axes, y_axes);
  if (lacks_contraction(x)) return emulate_dot_general(x, y, x_axes, y_axes);
  const auto free_dims = [](Value operand, const DotAxes& axes) {
    return pick(operand.dims(), other_axes(operand.rank(), join(axes.contracting, axes.batch)));
  };
  const DType dtype = x.dtype();
  undo_widening(x, y);
  if (product(free_dims(x, x_axes)) == 1 || product(free_dims(y, y_axes)) == 1) {
    x = kept_as_factor(x);
    y = kept_as_factor(y);
  }
  if (wrong_splits().permuted_contractions && !Module::current().splits_contractions) {
    x = keep_whole(x, x_axes.contracting);
    y = keep_whole(y, y_axes.contracting);
  }
  const Value result =
      emit("stablehlo.dot_general", {x, y},
           {dtype, join(join(pick(x.dims(), x_axes.batch), free_dims(x, x_axes)), free_dims(y, y_axes))},
           fmt::format("dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = {}, "
                       "rhs_batching_dimensions = {}, lhs_contracting_dimensions = {}, "
                       "rhs_contracting_dimensions = {}>, {}",
                       x_axes.batch, y_axes.batch, x_axes.contracting, y_axes.contracting,
                       precision_attribute(x.dtype())));
  return wrong_splits().matmul_results ? sharded_by_operands(result) : result;
}

Value convolution(Value x, Value kernel, Convolution spec) {
  require(x.dtype() == kernel.dtype(), "Input type ({}) and weight type ({}) should be the same", x.dtype(),
          kernel.dtype());
  require(x.rank() == kernel.rank() &&
              x.size(spec.input.feature) == kernel.size(spec.kernel.feature) * spec.feature_groups,
          "an input of shape {} does not suit a kernel of shape {}", x.dims(), kernel.dims());
  Window& window = spec.window;
  window.sizes = pick(kernel.dims(), spec.kernel.spatial);
  fill_defaults(window);
  if (is_sketching()) return sketch_convolution(x, kernel, spec);
  const Dims in_order = join({x.size(spec.input.batch) / spec.batch_groups, kernel.size(spec.kernel.batch)},
                             window_positions(pick(x.dims(), spec.input.spatial), window));
  const Dims axes = join({spec.output.batch, spec.output.feature}, spec.output.spatial);
  if (is_integer(x.dtype()) && !target().has.integer_convolutions && spec.batch_groups == 1) {
    return transpose(emulate_convolution(x, kernel, spec, {in_order.begin() + 2, in_order.end()}),
                     inverse_permutation(axes));
  }
  const auto whole_axes = [&](const ConvolutionAxes& of, const Dims& of_groups) {
    const Target::WrongSplits wrong = wrong_splits();
    if (wrong.convolution_groups && spec.batch_groups > 1) return range(0, x.rank());
    return join(wrong.convolution_windows ? of.spatial : Dims{},
                wrong.convolution_groups && spec.feature_groups > 1 ? of_groups : Dims{});
  };
  x = keep_whole(x, whole_axes(spec.input, {spec.input.feature}));
  kernel = keep_whole(kernel, whole_axes(spec.kernel, {spec.kernel.feature, spec.kernel.batch}));
  const Value result =
      emit("stablehlo.convolution", {x, kernel}, {x.dtype(), pick(in_order, inverse_permutation(axes))},
           fmt::format("dimension_numbers = #stablehlo.conv<{}x{}->{}>, {}, {}, {}, {}, "
                       "feature_group_count = {} : i64, batch_group_count = {} : i64, {}",
                       axis_labels(spec.input, "b", "f"), axis_labels(spec.kernel, "o", "i"),
                       axis_labels(spec.output, "b", "f"), array_attribute("window_strides", window.strides),
                       padding_attribute(window), array_attribute("lhs_dilation", window.input_dilations),
                       array_attribute("rhs_dilation", window.dilations), spec.feature_groups,
                       spec.batch_groups, precision_attribute(x.dtype())));
  return keep_whole(result, whole_axes(spec.output, {spec.output.feature}));
}

Values sort(const Values& inputs, int64_t axis, const Combiner& comes_before) {
  return sort_by_all(inputs, axis, body_of(comes_before));
}

Values sort_by_all(const Values& inputs, int64_t axis, const Body& comes_before) {
  if (inputs.at(0).size(axis) <= 1) return inputs;
  if (is_sketching()) return sketch_sort(inputs, axis, comes_before);
  Node node{.op = "stablehlo.sort",
            .operands = inputs,
            .attributes = fmt::format("dimension = {} : i64, is_stable = true", axis)};
  std::vector<DType> parameters;
  for (const Value input : inputs) {
    node.types.push_back(input.type());
    parameters.insert(parameters.end(), 2, input.dtype());
  }
  node.regions = {region(parameters, comes_before)};
  return results_of(Builder::current().add(std::move(node)));
}

Value random_bits(Value key, const Type& type) {
  if (is_sketching()) return sketch_random_bits(key, type);
  if (const Value own = rewrites().random_bits(key, type); own.defined()) return own;
  if (restricts_splits() && byte_width(type.dtype) >= 4) return threefry_by_element(key, type);
  // The state is the key and a counter. A flat array makes the bits independent of the shape.
  const Value state = pad_axis(reshape(convert(key, DType::kUInt64), {1}), 0, 0, 0, 1);
  const Node& node =
      Builder::current().add({.op = "stablehlo.rng_bit_generator",
                              .operands = {state},
                              .types = {state.type(), {type.dtype, {type.numel()}}},
                              .attributes = "rng_algorithm = #stablehlo<rng_algorithm THREE_FRY>"});
  return reshape(Value(&node, 1), type.dims);
}

}  // namespace lazuli::hlo
