// An op for padded operands, which takes the sizes that vary as further scalars.
//
// It is made anew for each call's true sizes, and is right for those whatever was guessed. Its fingerprint is
// that of the StableHLO that it gives. So two calls share a program only if that is the program of each.
#pragma once

#include <memory>

#include "buckets/redrawing.h"

namespace lazuli::buckets {

class PaddedOp final : public tape::Op {
 public:
  // For the target of the current module.
  PaddedOp(std::shared_ptr<const Sketch> sketch, Variant variant);

  hlo::Values lower(const hlo::Values& operands, const hlo::Values& scalars) const override;
  std::string qualified_name() const override { return sketch_->op->qualified_name(); }

  hlo::Dims sizes;  // The scalars that follow the original's.
  bool keeps_true_shape = false;

 private:
  std::shared_ptr<const Sketch> sketch_;
  Variant variant_;
};

}  // namespace lazuli::buckets
