// A lowering with one call's attributes and types, as the tape holds it. It keeps no tensor, so that it can
// be lowered on the compiler's thread.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "hlo/precision.h"
#include "lower/registry.h"
#include "tape/op.h"

namespace lazuli::aten {

class CallPattern;

class LoweredOp final : public tape::Op {
 public:
  // Where one value of an argument comes from.
  struct Source {
    enum class From : uint8_t { kNowhere, kOperand, kScalars, kConstant };

    From from = From::kNowhere;
    hlo::DType dtype = hlo::DType::kInt64;
    bool weak = false;
    hlo::Number constant;
  };

  // An attribute, or else the sources of a value or of a list's elements.
  struct Input {
    lower::Argument attribute;
    std::vector<Source> sources;
  };

  // Runs the lowering once on a scratch builder. That checks the call, and fills in `result_types`: the
  // defined results, and then the new values of the operands that it changed.
  void infer();

  hlo::Values lower(const hlo::Values& operands, const hlo::Values& scalars) const override;

  tape::OpRef as_flat_draw() const override;

  std::string qualified_name() const override { return full_name; }
  std::vector<std::string> attributes(std::span<const int64_t> scalars) const override;

  std::string full_name;
  std::shared_ptr<const CallPattern> pattern;
  const lower::Lowering* lowering = nullptr;
  std::vector<Input> inputs;
  std::optional<hlo::DType> common_dtype;
  std::optional<hlo::Precision> precision;
  // The dtypes of the tensors that take the results, if the call has such.
  std::vector<hlo::DType> destination_dtypes;

  // Found by `infer`. A result's type is the one that it had before it was cast for its destination.
  std::vector<std::optional<hlo::Type>> natural_results;
  std::vector<size_t> changed_operands;
  bool can_fault = false;

 private:
  struct Outcome {
    hlo::Values results;
    hlo::Values operands;  // As the lowering left them.
  };

  Outcome run(const hlo::Values& operands, const hlo::Values& scalars) const;
  hlo::Values collect(const Outcome& outcome) const;
  hlo::DType computing_dtype() const;
};

}  // namespace lazuli::aten
