// The strides that PyTorch would give a call's results.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "aten/operator.h"

namespace lazuli::aten {

class StrideRule {
 public:
  // `tensors` are the call's inputs on the device. Throws if PyTorch finds fault with the call.
  StrideRule(const Operator& op, Arguments arguments, std::span<const at::Tensor> tensors);

  hlo::Dims strides(size_t result, const hlo::Type& type) const;

 private:
  // Meta tensors to imitate: one for each result, or one for them all.
  std::vector<at::TensorBase> models_;
  c10::MemoryFormat format_ = c10::MemoryFormat::Contiguous;
  std::optional<int64_t> rank_of_column_major_;
};

}  // namespace lazuli::aten
