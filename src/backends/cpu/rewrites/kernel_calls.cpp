#include "backends/cpu/rewrites/kernel_calls.h"

#include <algorithm>

#include "backends/cpu/rewrites/kernel_parts.h"
#include "hlo/module.h"
#include "hlo/printer.h"
#include "hlo/shape.h"

namespace lazuli::cpu {

using namespace hlo;  // NOLINT(google-build-using-namespace): rewrites are written in this vocabulary.

namespace {

std::vector<Dims> row_major_layouts(const std::vector<Type>& types) {
  std::vector<Dims> layouts;
  layouts.reserve(types.size());
  for (const Type& type : types) layouts.push_back(row_major_layout(type.rank()));
  return layouts;
}

}  // namespace

KernelCalls::KernelCalls() : splits_(Builder::current(), Module::current().partitions()) {}

bool KernelCalls::are_on() const {
  return target().has.kernels && (Module::current().partitions() == 1 || Module::current().is_on_each_device);
}

bool KernelCalls::are_on_for(Value x) { return are_on() || split_axis(x) == 0; }

bool KernelCalls::are_on_for_copies(const Values& values) const {
  const auto is_replicated = [&](Value x) { return splits_.is_replicated_parameter(x); };
  return are_on() || (target().has.kernels && std::ranges::all_of(values, is_replicated));
}

bool KernelCalls::suit(Value x) {
  constexpr int64_t kFewestElements = 2048;  // A call costs more than it saves on a smaller array.
  return x.dtype() == DType::kFloat32 && x.numel() >= kFewestElements && are_on_for(x);
}

int64_t KernelCalls::split_axis(Value x) {
  return target().has.kernels && Module::current().partitions() > 1 ? splits_.axis_of(x) : kNotSplit;
}

DType KernelCalls::matmul_dtype(DType dtype) {
  if (dtype != DType::kBFloat16 || !target().has.bfloat16_kernels || !are_on()) return widened(dtype);
  multiplies_bfloat16_ = true;
  return dtype;
}

Value unwidened(Value x) {
  const Node& node = x.node();
  if (node.op == "stablehlo.convert" && node.operands[0].dtype() == DType::kBFloat16) return node.operands[0];
  if (node.op != "stablehlo.reshape") return x;
  const Value source = unwidened(node.operands[0]);
  return source.dtype() == x.dtype() ? x : reshape(source, x.dims());
}

std::string foreign_call_attributes(std::string_view target, const Dims& numbers, const Values& operands,
                                    const std::vector<Type>& results, size_t in_place) {
  std::vector<std::string> aliases;
  aliases.reserve(in_place);
  for (size_t i = 0; i < in_place; ++i) {
    aliases.push_back(
        fmt::format("#stablehlo.output_operand_alias<output_tuple_indices = [{}], operand_index = {}, "
                    "operand_tuple_indices = []>",
                    results.size() == 1 ? "" : std::to_string(i), i));
  }
  std::vector<std::string> config;
  if (!numbers.empty()) config.push_back(array_attribute("numbers", numbers));
  if (Module::current().partitions() > 1) config.emplace_back("partitioned = true");
  return fmt::format(
      "call_target_name = \"{}\", api_version = 4 : i32, backend_config = {{{}}}, {}, output_operand_aliases "
      "= [{}]",
      target, fmt::join(config, ", "),
      layout_attributes(row_major_layouts(types_of(operands)), row_major_layouts(results)),
      fmt::join(aliases, ", "));
}

Values KernelCalls::call(Kernel kernel, const Values& operands, const std::vector<Type>& results,
                         const Dims& numbers, size_t in_place) {
  return are_on() ? call_undivided(kernel, operands, results, numbers, in_place)
                  : call_on_parts(*this, kernel, operands, results, numbers);
}

Values KernelCalls::call_undivided(Kernel kernel, const Values& operands, const std::vector<Type>& results,
                                   const Dims& numbers, size_t in_place) {
  has_few_rows_ |= kernel == Kernel::kFewRowsMatmul;
  const std::string_view target = kKernelTargets.at(static_cast<size_t>(kernel));
  return results_of(
      Builder::current().add({"stablehlo.custom_call", operands, results,
                              foreign_call_attributes(target, numbers, operands, results, in_place)}));
}

}  // namespace lazuli::cpu
