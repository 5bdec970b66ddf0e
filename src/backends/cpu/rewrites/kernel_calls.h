// Calls from one program to our kernels.
#pragma once

#include <string>
#include <string_view>

#include "backends/cpu/kernels/families.h"
#include "backends/cpu/kernels/kernel.h"
#include "backends/cpu/rewrites/splits.h"
#include "hlo/builder.h"

namespace lazuli::cpu {

// The kernels for columns fill no vector with fewer.
constexpr int64_t kNarrowestColumns = 8;

// Reducing even one row of this length is quicker in a kernel than by starting XNNPACK.
constexpr int64_t kShortestLoneRow = 256;

// The floats that the streaming loops read and write.
constexpr bool is_usual_float(hlo::DType dtype) {
  return dtype == hlo::DType::kFloat32 || dtype == hlo::DType::kBFloat16;
}

class KernelCalls {
 public:
  // With the builder of `main` as the current one.
  KernelCalls();

  // Whether the program may call kernels on any arrays. A partitioned one may not.
  bool are_on() const;

  // Whether it may, or else each device may on its own part of x's first axis.
  bool are_on_for(hlo::Value x);

  // Whether it may, or else each device may on its own copy of these.
  bool are_on_for_copies(const hlo::Values& values) const;

  // Whether `are_on_for` holds, and x is float32 and large enough.
  bool suit(hlo::Value x);

  // See splits.h.
  void note_sharding(hlo::Value x, const hlo::Sharding& sharding) { splits_.note(x, sharding); }
  int64_t split_axis(hlo::Value x);

  // What a kernel multiplies arrays of this dtype in: bfloat16 where the processor has instructions for it.
  hlo::DType matmul_dtype(hlo::DType dtype);
  void note_bfloat16_matmul() { multiplies_bfloat16_ = true; }
  bool multiplies_bfloat16() const { return multiplies_bfloat16_; }

  bool has_few_rows() const { return has_few_rows_; }

  // The first `in_place` results take the memory of the operands at their positions.
  hlo::Values call(Kernel kernel, const hlo::Values& operands, const std::vector<hlo::Type>& results,
                   const hlo::Dims& numbers = {}, size_t in_place = 0);

  // The same, but in a partitioned program every device does all of the work.
  hlo::Values call_undivided(Kernel kernel, const hlo::Values& operands,
                             const std::vector<hlo::Type>& results, const hlo::Dims& numbers,
                             size_t in_place);

 private:
  Splits splits_;
  bool multiplies_bfloat16_ = false;
  bool has_few_rows_ = false;  // Whether some matmul has had them.
};

// What x was widened from, if that is bfloat16, and else x. A kernel that reads both then needs no wide copy.
hlo::Value unwidened(hlo::Value x);

// The attributes of any call through XLA's foreign function interface.
std::string foreign_call_attributes(std::string_view target, const hlo::Dims& numbers,
                                    const hlo::Values& operands, const std::vector<hlo::Type>& results,
                                    size_t in_place);

}  // namespace lazuli::cpu
