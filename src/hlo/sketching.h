// A sketch is an operator's lowering at its true sizes, from which src/buckets makes one for padded operands.
// Elementwise operations and those of shape.h are in it as they are. Any other says how it treats padding, by
// a rule. An operator with a node that has none keeps its true shape.
#pragma once

#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "hlo/builder.h"

namespace lazuli::hlo {

// The operands of an operation, whose padding may hold anything. In this class itself nothing is padded.
class Padded {
 public:
  explicit Padded(Values given) : operands(std::move(given)) {}
  virtual ~Padded() = default;

  virtual bool is_padded(size_t /*operand*/, int64_t /*axis*/) const { return false; }

  // These four are only for a padded axis. The true size, as a 0-d int32; a vector that is false in the
  // padding; where the elements at some true positions lie; and the result's length.
  virtual Value size(size_t /*operand*/, int64_t /*axis*/) { return {}; }
  virtual Value is_real(size_t /*operand*/, int64_t /*axis*/) { return {}; }
  virtual Value places(size_t /*operand*/, int64_t /*axis*/, Value positions) { return positions; }
  virtual std::optional<int64_t> result_size(int64_t /*axis*/) const { return std::nullopt; }

  // For each element of the result, its true position in row-major order. Undefined unless that is padded.
  virtual Value result_positions() { return {}; }

  // The operand with `filler` in its padding along these axes.
  Value filled(size_t operand, const Dims& axes, Value filler);

  Values operands;  // Any may be undefined.
};

// Axes that have one label are the same axis, and are padded alike. An axis of size 1 is never padded.
struct AxisRule {
  // Of an axis that must have its true size.
  static constexpr int64_t kWhole = -1;

  // The result's axis is about `times / over` as long as the operand's.
  struct Ratio {
    int64_t operand_label, result_label;
    int64_t times, over;
  };

  std::vector<Dims> operands, results;
  // The labels of those that must have all their padding at the end.
  Dims ordered;
  std::vector<Ratio> ratios;
  // Whether it multiplies and adds once for each combination of its labels' positions.
  bool contracts = false;
  // Adds the operation to the current builder, which is no sketch. It outlives its caller, and so may hold no
  // value or reference. It must ask `Padded` the same whatever the back end's rewrites do.
  std::function<Values(Padded&)> redo;
};

bool is_sketching();

// One node for the operation. It has the defined operands, and as its `axes` their positions among all.
Values sketched(const Values& operands, AxisRule rule);

// The same function of scalars, but holding nothing of its caller's.
Body detached(const Body& body, const std::vector<DType>& parameters);

}  // namespace lazuli::hlo
