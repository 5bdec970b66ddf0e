#include "backends/cpu/rewrites/kernel_parts.h"

#include "backends/cpu/rewrites/splits.h"
#include "hlo/elementwise.h"
#include "hlo/module.h"
#include "hlo/partitioning.h"
#include "hlo/shape.h"
#include "hlo/structured.h"

namespace lazuli::cpu {

using namespace hlo;  // NOLINT(google-build-using-namespace): rewrites are written in this vocabulary.

namespace {

// An operand that every device needs, and a result of which each device makes one term.
constexpr int64_t kWhole = -1, kSummed = -1;

// The axis along which each array is divided.
struct Division {
  Dims operands, results;
};

Division of_matmul(KernelCalls& kernels, const Values& operands, const Dims& numbers) {
  const int64_t rank = operands[0].rank();
  const int64_t rows = rank - 2 + numbers[0], x_inner = rank - 1 - numbers[0];
  const int64_t y_inner = rank - 2 + numbers[1], columns = rank - 1 - numbers[1];
  const int64_t x = kernels.split_axis(operands[0]), y = kernels.split_axis(operands[1]);
  if (x == rows) return {{rows, kWhole, kWhole}, {rank - 2}};
  if (x == x_inner || (x == kNotSplit && y == y_inner)) return {{x_inner, y_inner}, {kSummed}};
  if (x == kNotSplit && y == columns) return {{kWhole, columns, 0}, {rank - 1}};
  return {{0, 0, kWhole}, {0}};
}

Division of_attention(const Values& operands, size_t result_count) {
  Division division{.results = Dims(result_count, 0)};
  // The scale has no batch, and a mask may have none.
  for (const Value operand : operands)
    division.operands.push_back(operand.rank() > 0 && operand.size(0) > 1 ? 0 : kWhole);
  return division;
}

Division division_of(KernelCalls& kernels, Kernel kernel, const Values& operands, size_t result_count,
                     const Dims& numbers) {
  switch (kernel) {
    case Kernel::kMatmul:
      return of_matmul(kernels, operands, numbers);
    case Kernel::kConvolution:
    case Kernel::kInputGradient:
      return {{0, kWhole, kWhole}, {0}};
    case Kernel::kFilterGradient:
      return {{0, 0}, {kSummed}};
    case Kernel::kAttention:
    case Kernel::kAttentionGradient:
      return of_attention(operands, result_count);
    case Kernel::kLayerNorm:
      return {{0, kWhole, kWhole, kWhole}, {0, 0, 0}};
    case Kernel::kLayerNormGradient:
      return {{0, 0, 0, 0, kWhole}, {0, kSummed, kSummed}};
    case Kernel::kColumnSums:
      if (operands[0].rank() == 2) return {{0, 0, kWhole}, {kSummed, kSummed}};
      return {{0, 0, 0}, {0, 0}};
    case Kernel::kColumnMoments:  // Only those of a stack of matrices.
      return {{0}, {0, 0}};
    default:
      fail("{} cannot be divided among devices", kKernelTargets.at(static_cast<size_t>(kernel)));
  }
}

Type part_of(Type type, int64_t axis, int64_t count) {
  if (axis != kWhole) type.dims[axis] /= count;
  return type;
}

}  // namespace

Values call_on_parts(KernelCalls& kernels, Kernel kernel, const Values& operands,
                     const std::vector<Type>& results, const Dims& numbers) {
  const Division division = division_of(kernels, kernel, operands, results.size(), numbers);
  if (kernel == Kernel::kMatmul && operands.size() > division.operands.size()) {
    // The bias must be added once, and not by each device.
    const Value sum = call_on_parts(kernels, kernel, {operands[0], operands[1]}, results, numbers)[0];
    return {sum + broadcast_to(operands[2], sum.dims())};
  }

  const int64_t count = Module::current().partitions();
  Values stacks = operands;
  std::vector<Type> operand_parts, result_parts;
  for (size_t i = 0; i < operands.size(); ++i) {
    const int64_t axis = division.operands[i];
    Dims dims = operand_parts.emplace_back(part_of(operands[i].type(), axis, count)).dims;
    if (axis == kWhole) continue;
    dims.insert(dims.begin() + axis, count);
    stacks[i] = move_axis(reshape(operands[i], dims), axis, 0);
  }
  result_parts.reserve(results.size());
  for (size_t i = 0; i < results.size(); ++i)
    result_parts.push_back(part_of(results[i], division.results[i], count));

  Values wholes = on_each_device(stacks, operand_parts, [&](const Values& parts) {
    return kernels.call(kernel, parts, result_parts, numbers);
  });
  for (size_t i = 0; i < wholes.size(); ++i) {
    const int64_t axis = division.results[i];
    wholes[i] = axis == kSummed ? reduce(wholes[i], 0, {0}, std::plus())
                                : reshape(move_axis(wholes[i], 0, axis), results[i].dims);
  }
  return wholes;
}

}  // namespace lazuli::cpu
