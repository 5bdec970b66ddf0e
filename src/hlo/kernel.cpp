#include "hlo/kernel.h"

#include "base/settings.h"
#include "hlo/kernel_parts.h"
#include "hlo/module.h"
#include "hlo/printer.h"
#include "hlo/shape.h"
#include "hlo/splits.h"

namespace lazuli::hlo {
namespace {

std::string row_major_layouts(const std::vector<Type>& types) {
  std::vector<std::string> layouts;
  for (const Type& type : types) {
    const Dims axes = range(0, type.rank());
    const std::string order =
        axes.empty() ? "" : fmt::format("[{}]", fmt::join(axes.rbegin(), axes.rend(), ", "));
    layouts.push_back(fmt::format("dense<{}> : tensor<{}xindex>", order, axes.size()));
  }
  return fmt::format("[{}]", fmt::join(layouts, ", "));
}

}  // namespace

bool has_kernels() {
  const Module* const module = Module::if_any();
  return module != nullptr && module->calls_kernels &&
         (module->partitions() == 1 || module->is_on_each_device);
}

bool has_kernels_for(Value x) { return has_kernels() || split_axis(x) == 0; }

bool suits_kernel(Value x) {
  return x.dtype() == DType::kFloat32 && x.numel() >= kFewestKernelElements && has_kernels_for(x);
}

DType product_dtype(DType dtype) {
  const std::string setting = settings::text("LAZULI_NATIVE_BF16").value_or("");
  bool is_native = setting == "1";
#ifdef __x86_64__
  if (setting.empty()) is_native = __builtin_cpu_supports("avx512bf16") != 0;
#endif
  if (dtype != DType::kBFloat16 || !is_native || !has_kernels()) return widened(dtype);
  Module::current().multiplies_bfloat16 = true;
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
  return fmt::format(
      "call_target_name = \"{}\", api_version = 4 : i32, backend_config = {{{}}}, operand_layouts = {}, "
      "result_layouts = {}, output_operand_aliases = [{}]",
      target, numbers.empty() ? "" : array_attribute("numbers", numbers),
      row_major_layouts(types_of(operands)), row_major_layouts(results), fmt::join(aliases, ", "));
}

Values call_kernel(Kernel kernel, const Values& operands, const std::vector<Type>& results,
                   const Dims& numbers, size_t in_place) {
  if (!has_kernels()) return call_on_parts(kernel, operands, results, numbers);
  const std::string_view target = kKernelTargets.at(static_cast<size_t>(kernel));
  return results_of(
      Builder::current().add({"stablehlo.custom_call", operands, results,
                              foreign_call_attributes(target, numbers, operands, results, in_place)}));
}

}  // namespace lazuli::hlo
