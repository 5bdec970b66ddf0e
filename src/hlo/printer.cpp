#include "hlo/printer.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "hlo/module.h"
#include "hlo/move_order.h"
#include "hlo/order.h"
#include "hlo/relays.h"
#include "hlo/rewrites.h"
#include "hlo/stages.h"

namespace lazuli::hlo {
namespace {

std::string name_of(Value value) {
  const Node& node = value.node();
  return node.types.size() == 1 ? fmt::format("%{}", node.id)
                                : fmt::format("%r{}_{}", node.id, value.index());
}

template <typename Item, typename Print>
std::string list(const std::vector<Item>& items, Print print) {
  std::string text;
  for (const Item& item : items) text.append(text.empty() ? "" : ", ").append(print(item));
  return text;
}

std::string print_types(const Values& values) {
  return list(values, [](Value value) { return mlir_name(value.type()); });
}

std::string location_of(const Node& node) {
  return node.location == 0 ? "" : fmt::format(" loc({})", Module::current().location_of(node));
}

bool only_moves_elements(const Node& node) {
  static constexpr auto kOps =
      std::to_array<std::string_view>({"stablehlo.concatenate", "stablehlo.pad", "stablehlo.select",
                                       "stablehlo.dynamic_slice", "stablehlo.dynamic_update_slice"});
  return std::ranges::count(kOps, node.op) > 0;
}

// Done here, so that the builder's simplifications still see the operation itself.
std::string print_on_integers(const Node& node) {
  const auto bits_of = [](const Type& type) { return mlir_name(Type{DType::kUInt16, type.dims}); };
  const auto cast = [](const std::string& to, const std::string& from, const std::string& from_type,
                       const std::string& to_type) {
    return fmt::format("  {} = \"stablehlo.bitcast_convert\"({}) : ({}) -> ({})\n", to, from, from_type,
                       to_type);
  };
  const Type& result = node.types[0];
  const std::string bits = fmt::format("%bits{}", node.id);
  std::string text;
  std::vector<std::string> names, types;
  for (const Value operand : node.operands) {
    const bool is_moved = operand.dtype() == result.dtype;
    names.push_back(is_moved ? fmt::format("{}_{}", bits, names.size()) : name_of(operand));
    types.push_back(is_moved ? bits_of(operand.type()) : mlir_name(operand.type()));
    if (is_moved) text += cast(names.back(), name_of(operand), mlir_name(operand.type()), types.back());
  }
  text += fmt::format("  {} = \"{}\"({}) {{{}}} : ({}) -> ({}){}\n", bits, node.op, fmt::join(names, ", "),
                      node.attributes, fmt::join(types, ", "), bits_of(result), location_of(node));
  return text + cast(name_of(Value(&node, 0)), bits, bits_of(result), mlir_name(result));
}

std::string print_node(const Node& node, Relays& relays) {
  if (only_moves_elements(node) && moves_as_integers(node.types[0].dtype)) return print_on_integers(node);
  std::string line;
  const std::string operands =
      list(node.operands, [&](Value x) { return relays.name_for(node, x, name_of(x), line); });
  line += "  ";
  if (!node.types.empty()) line += list(results_of(node), name_of) + " = ";
  line += fmt::format("\"{}\"({})", node.op, operands);
  if (!node.regions.empty()) line += fmt::format(" ({})", fmt::join(node.regions, ", "));
  if (!node.attributes.empty()) line += fmt::format(" {{{}}}", node.attributes);
  return line + fmt::format(" : ({}) -> ({}){}\n", print_types(node.operands),
                            list(node.types, [](const Type& type) { return mlir_name(type); }),
                            location_of(node));
}

// A node without results is an annotation, and is always kept.
std::vector<const Node*> needed_nodes(const Builder& builder, const Values& results) {
  rewrites().note_function(builder);
  const auto& nodes = builder.nodes();
  const auto position = [&](const Node& node) { return node.id - nodes.front().id; };
  std::vector<bool> needed(nodes.size());
  for (const Value result : results) needed.at(position(result.node())) = true;
  for (const Node& node : std::views::reverse(nodes)) {
    if (node.types.empty()) needed[position(node)] = true;
    if (!needed[position(node)]) continue;
    for (const Value operand : node.operands) needed[position(operand.node())] = true;
  }
  std::vector<const Node*> kept;
  for (const Node& node : nodes) {
    if (needed[position(node)] && !node.op.empty()) kept.push_back(&node);
  }
  return kept;
}

std::string print_nodes(const std::vector<const Node*>& nodes) {
  std::string text;
  Relays relays;
  for (const Node* const node : needs_relays(nodes) ? in_order_of_need(nodes) : nodes)
    text += print_node(*node, relays);
  return text;
}

std::string print_return(const Values& results, std::string_view terminator = "func.return") {
  return fmt::format("  \"{}\"({}) : ({}) -> ()\n", terminator, list(results, name_of), print_types(results));
}

std::string attributes_at(const std::vector<std::string>& attributes, size_t i) {
  return i < attributes.size() && !attributes[i].empty() ? fmt::format(" {{{}}}", attributes[i]) : "";
}

std::string print_parameters(const Values& parameters, const std::vector<std::string>& attributes = {}) {
  size_t next = 0;
  return list(parameters, [&](Value parameter) {
    return fmt::format("{}: {}{}{}", name_of(parameter), mlir_name(parameter.type()),
                       attributes_at(attributes, next++), location_of(parameter.node()));
  });
}

std::string print_private(std::string_view name, const Values& parameters,
                          const std::vector<const Node*>& nodes, const Values& results) {
  return fmt::format("func.func private @{}({}) -> ({}) {{\n{}{}}}\n", name, print_parameters(parameters),
                     print_types(results), print_nodes(nodes), print_return(results));
}

// The body of `main` without its end. Adds the functions that it calls.
std::string print_in_stages(const std::vector<const Node*>& nodes, const Values& results,
                            std::string& functions) {
  const bool may_cut = target().needs.long_functions_in_stages && Module::current().partitions() == 1;
  const std::vector<Stage> stages = may_cut ? cut_into_stages(nodes, results) : std::vector<Stage>();
  if (stages.empty()) return print_nodes(nodes);
  std::string calls;
  for (size_t i = 0; i < stages.size(); ++i) {
    const Stage& stage = stages[i];
    functions += print_private(fmt::format("stage{}", i), stage.arguments, stage.nodes, stage.results);
    calls += fmt::format(
        "  {} = \"func.call\"({}) {{callee = @stage{}, mhlo.frontend_attributes = {{inlineable = "
        "\"false\"}}}} : ({}) -> ({})\n",
        list(stage.results, name_of), list(stage.arguments, name_of), i, print_types(stage.arguments),
        print_types(stage.results));
  }
  return calls;
}

// HLO's readers expect a tuple even of one result.
std::string print_tuple_and_body(const Builder& builder, const Values& results) {
  return fmt::format(
      "tuple<{0}> {{\n{1}  %tuple = \"stablehlo.tuple\"({2}) : ({0}) -> tuple<{0}>\n  return %tuple : "
      "tuple<{0}>\n",
      print_types(results), print_nodes(needed_nodes(builder, results)), list(results, name_of));
}

std::string print_results_and_body(const Builder& builder, const Values& results,
                                   const std::vector<std::string>& attributes, std::string& functions) {
  size_t next = 0;
  const auto print = [&](Value result) {
    return mlir_name(result.type()) + attributes_at(attributes, next++);
  };
  const FunctionBody body = with_moves_in_order(needed_nodes(builder, results), results);
  return fmt::format("({}) {{\n{}{}", list(results, print),
                     print_in_stages(body.nodes, body.results, functions), print_return(body.results));
}

}  // namespace

std::string print_module(const Builder& builder, const Values& results, const Attributes& attributes) {
  const Module* const module = Module::if_any();
  const bool is_for_reading = module != nullptr && module->is_for_reading();
  const bool is_partitioned = module != nullptr && module->partitions() > 1 && !is_for_reading;
  std::string functions = module != nullptr ? module->declarations() : "";
  const std::string body = is_for_reading
                               ? print_tuple_and_body(builder, results)
                               : print_results_and_body(builder, results, attributes.results, functions);
  return fmt::format("module @lazuli {}{{\n{}func.func @main({}) -> {}}}\n}}\n",
                     is_partitioned
                         ? fmt::format("attributes {{mhlo.num_partitions = {} : i32}} ", module->partitions())
                         : "",
                     functions, print_parameters(builder.parameters(), attributes.parameters), body);
}

std::string print_function(std::string_view name, const Builder& builder, const Values& results) {
  const FunctionBody body = with_moves_in_order(needed_nodes(builder, results), results);
  return print_private(name, builder.parameters(), body.nodes, body.results);
}

std::string print_region(const Builder& builder, const Values& results, std::string_view terminator) {
  return fmt::format("{{\n  ^body({}):\n{}{}  }}", print_parameters(builder.parameters()),
                     print_nodes(needed_nodes(builder, results)), print_return(results, terminator));
}

Dims row_major_layout(int64_t rank) {
  const Dims axes = range(0, rank);
  return {axes.rbegin(), axes.rend()};
}

std::string layout_attributes(const std::vector<Dims>& of_operands, const std::vector<Dims>& of_results) {
  const auto print = [](const Dims& layout) {
    return fmt::format("dense<{}> : tensor<{}xindex>", layout.empty() ? "" : fmt::to_string(layout),
                       layout.size());
  };
  return fmt::format("operand_layouts = [{}], result_layouts = [{}]", list(of_operands, print),
                     list(of_results, print));
}

std::string quoted(std::string_view text) {
  std::string escaped = "\"";
  for (const char letter : text) {
    const bool is_plain = ' ' <= letter && letter <= '~' && letter != '"' && letter != '\\';
    escaped += is_plain ? std::string(1, letter) : fmt::format("\\{:02X}", static_cast<uint8_t>(letter));
  }
  return escaped + '"';
}

std::vector<Type> types_of(const Values& values) {
  std::vector<Type> types;
  for (const Value value : values) types.push_back(value.type());
  return types;
}

}  // namespace lazuli::hlo
