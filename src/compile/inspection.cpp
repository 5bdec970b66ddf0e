#include "compile/inspection.h"

#include <array>
#include <unordered_map>
#include <utility>

#include "compile/program_text.h"

namespace lazuli::compile {
namespace {

std::string shape_of(const hlo::Type& type) {
  constexpr std::array kInEnumOrder{
      "pred",   "u8",         "u16",        "u32",       "u64", "s8",   "s16", "s32", "s64", "f8e4m3fn",
      "f8e5m2", "f8e4m3fnuz", "f8e5m2fnuz", "f8e8m0fnu", "f16", "bf16", "f32", "f64", "c64", "c128"};
  const hlo::Dims axes = hlo::range(0, type.rank());
  return fmt::format("{}[{}]{}", kInEnumOrder.at(static_cast<size_t>(type.dtype)), fmt::join(type.dims, ","),
                     axes.empty() ? "" : fmt::format("{{{}}}", fmt::join(axes.rbegin(), axes.rend(), ",")));
}

std::string shape_of(const std::vector<hlo::Type>& types) {
  std::vector<std::string> shapes;
  shapes.reserve(types.size());
  for (const hlo::Type& type : types) shapes.push_back(shape_of(type));
  return shapes.size() == 1 ? shapes[0] : fmt::format("({})", fmt::join(shapes, ", "));
}

class TextPrinter {
 public:
  TextPrinter(const tape::Graph& graph, std::span<const int64_t> scalars) : graph_(graph), scalars_(scalars) {
    for (const tape::OpRef& op : graph.ops) {
      const Start last = starts_.back();
      starts_.push_back({last.operand + op->operand_types.size(),
                         last.result + static_cast<int32_t>(op->result_types.size()),
                         last.scalar + op->scalar_count});
    }
    for (size_t i = 0; i < graph.outputs.size(); ++i)
      roots_[graph.outputs[i].value] += fmt::format(", ROOT={}", i);
  }

  std::string print() {
    std::string text = "IR {\n";
    for (size_t line = 0; const int32_t node : graph_.post_order()) {
      const std::string name = fmt::format("%{}", line++);
      text += fmt::format("  {} = {}\n", name, node < 0 ? print_input(node, name) : print_op(node, name));
    }
    return text + "}\n";
  }

 private:
  struct Start {
    size_t operand = 0;
    int32_t result = 0;
    size_t scalar = 0;
  };

  std::string print_input(int32_t number, const std::string& name) {
    const tape::Graph::Input& input = graph_.inputs[~number];
    names_[number] = name;
    return fmt::format("{0} xla::device_data(), xla_shape={0}{1}{2}", shape_of(input.type),
                       input.sharding ? ", sharding=" + input.sharding->text() : "", roots_[number]);
  }

  std::string print_op(size_t index, const std::string& name) {
    const tape::Op& op = *graph_.ops[index];
    const Start start = starts_[index];
    std::vector<std::string> operands;
    for (const int32_t number : std::span(graph_.operands).subspan(start.operand, op.operand_types.size()))
      operands.push_back(names_.at(number));
    std::string text = fmt::format("{0} {1}({2}), xla_shape={0}", shape_of(op.result_types),
                                   op.qualified_name(), fmt::join(operands, ", "));
    const bool has_several = op.result_types.size() > 1;
    if (has_several) text += fmt::format(", num_outputs={}", op.result_types.size());
    for (const std::string& attribute : op.attributes(scalars_.subspan(start.scalar, op.scalar_count)))
      text += ", " + attribute;
    if (const tape::Origin* const origin =
            index < graph_.origins.size() ? graph_.origins[index].get() : nullptr;
        origin != nullptr && !origin->file.empty()) {
      // As quoted text, unless it is plain.
      const auto plain = [](const std::string& words) {
        return words.find_first_of("\n\r\",") == std::string::npos ? words : fmt::format("{:?}", words);
      };
      if (!origin->scope.empty()) text += ", scope=" + plain(origin->scope);
      text += ", location=" + plain(fmt::format("{}@{}:{}", origin->function, origin->file, origin->line));
    }
    for (int32_t i = 0; i < std::ssize(op.result_types); ++i) {
      names_[start.result + i] = has_several ? fmt::format("{}.{}", name, i) : name;
      text += roots_[start.result + i];
    }
    return text;
  }

  const tape::Graph& graph_;
  std::span<const int64_t> scalars_;
  std::vector<Start> starts_{Start{}};
  std::unordered_map<int32_t, std::string> names_, roots_;
};

}  // namespace

std::string print_graph(const tape::Graph& graph, std::span<const int64_t> scalars, std::string_view format,
                        const Compiler& compiler) {
  if (format == "hlo") return compiler.to_hlo(lower_for_reading(graph, scalars));
  return format == "stablehlo" ? lower(graph, compiler.codegen()).text : TextPrinter(graph, scalars).print();
}

}  // namespace lazuli::compile
