#include "hlo/printer.h"

#include <ranges>

namespace lazuli::hlo {
namespace {

std::string name_of(Value value) {
  const Node& node = value.node();
  return node.types.size() == 1 ? fmt::format("%{}", node.id) : fmt::format("%{}#{}", node.id, value.index());
}

template <typename Item, typename Print>
std::string list(const std::vector<Item>& items, Print print) {
  std::string text;
  for (const Item& item : items) text.append(text.empty() ? "" : ", ").append(print(item));
  return text;
}

std::string types_of(const Values& values) {
  return list(values, [](Value value) { return mlir_name(value.type()); });
}

std::string print_node(const Node& node) {
  std::string line = fmt::format("  %{}", node.id);
  if (node.types.size() != 1) line += fmt::format(":{}", node.types.size());
  line += fmt::format(" = \"{}\"({})", node.op, list(node.operands, name_of));
  if (!node.regions.empty()) line += fmt::format(" ({})", fmt::join(node.regions, ", "));
  if (!node.attributes.empty()) line += fmt::format(" {{{}}}", node.attributes);
  return line + fmt::format(" : ({}) -> ({})\n", types_of(node.operands),
                            list(node.types, [](const Type& type) { return mlir_name(type); }));
}

std::string print_body(const Builder& builder, const Values& results, std::string_view terminator) {
  const auto& nodes = builder.nodes();
  const auto position = [&](const Node& node) { return node.id - nodes.front().id; };
  std::vector<bool> needed(nodes.size());
  for (const Value result : results) needed.at(position(result.node())) = true;
  for (const Node& node : std::views::reverse(nodes)) {
    if (!needed[position(node)]) continue;
    for (const Value operand : node.operands) needed[position(operand.node())] = true;
  }
  std::string text;
  for (const Node& node : nodes) {
    if (needed[position(node)] && !node.op.empty()) text += print_node(node);
  }
  return text +
         fmt::format("  \"{}\"({}) : ({}) -> ()\n", terminator, list(results, name_of), types_of(results));
}

std::string print_parameters(const Builder& builder, const std::vector<std::string>& attributes) {
  size_t next = 0;
  return list(builder.parameters(), [&](Value parameter) {
    const size_t i = next++;
    std::string text = fmt::format("{}: {}", name_of(parameter), mlir_name(parameter.type()));
    if (i < attributes.size() && !attributes[i].empty()) text += fmt::format(" {{{}}}", attributes[i]);
    return text;
  });
}

}  // namespace

std::string print_module(const Builder& builder, const Values& results,
                         const std::vector<std::string>& parameter_attributes) {
  return fmt::format("module @lazuli {{\nfunc.func @main({}) -> ({}) {{\n{}}}\n}}\n",
                     print_parameters(builder, parameter_attributes), types_of(results),
                     print_body(builder, results, "func.return"));
}

std::string print_region(const Builder& builder, const Values& results) {
  return fmt::format("{{\n  ^body({}):\n{}  }}", print_parameters(builder, {}),
                     print_body(builder, results, "stablehlo.return"));
}

}  // namespace lazuli::hlo
