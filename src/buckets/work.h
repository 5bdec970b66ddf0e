// A rough count of what ops do, with padding and without.
#pragma once

#include <span>

#include "buckets/sketch.h"
#include "tape/padding.h"

namespace lazuli::buckets {

struct Work {
  // Of the op's operands and results alone.
  void add(const tape::Op& op);
  void add(const Sketch& sketch, std::span<const tape::Form> forms);

  // In bytes that could be moved meanwhile.
  double cost(double flops_per_byte) const { return bytes + flops / flops_per_byte; }
  double true_cost(double flops_per_byte) const { return true_bytes + true_flops / flops_per_byte; }

  double bytes = 0, true_bytes = 0;
  double flops = 0, true_flops = 0;
};

}  // namespace lazuli::buckets
