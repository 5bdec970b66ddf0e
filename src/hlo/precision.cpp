#include "hlo/precision.h"

#include <fmt/format.h>

#include <array>
#include <atomic>
#include <utility>

namespace lazuli::hlo {
namespace {

std::atomic<std::optional<Precision>> requested;
thread_local std::optional<Precision> in_scope;

}  // namespace

std::optional<Precision> requested_precision() { return requested; }
void request_precision(std::optional<Precision> precision) { requested = precision; }

PrecisionScope::PrecisionScope(std::optional<Precision> precision)
    : outer_(std::exchange(in_scope, in_scope ? in_scope : precision)) {}
PrecisionScope::~PrecisionScope() { in_scope = outer_; }

std::optional<Precision> precision_in_scope() { return in_scope; }

std::string precision_attribute(DType dtype, std::string_view dialect) {
  // One pass of any matrix unit has all of a bfloat16's bits.
  const Precision precision =
      dtype == DType::kBFloat16 ? Precision::kDefault : in_scope.value_or(Precision::kHighest);
  return fmt::format("precision_config = [#{0}<precision {1}>, #{0}<precision {1}>]", dialect,
                     std::array{"DEFAULT", "HIGH", "HIGHEST"}[static_cast<size_t>(precision)]);
}

}  // namespace lazuli::hlo
