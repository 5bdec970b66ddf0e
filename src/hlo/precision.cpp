#include "hlo/precision.h"

#include <fmt/format.h>

#include <array>
#include <atomic>
#include <utility>

namespace lazuli::hlo {
namespace {

std::atomic<Precision> requested = Precision::kHighest;
thread_local Precision in_scope = Precision::kHighest;

}  // namespace

Precision requested_precision() { return requested; }
void request_precision(Precision precision) { requested = precision; }

PrecisionScope::PrecisionScope(Precision precision) : outer_(std::exchange(in_scope, precision)) {}
PrecisionScope::~PrecisionScope() { in_scope = outer_; }

std::string precision_attribute() {
  return fmt::format("precision_config = [#stablehlo<precision {0}>, #stablehlo<precision {0}>]",
                     std::array{"DEFAULT", "HIGH", "HIGHEST"}[static_cast<size_t>(in_scope)]);
}

}  // namespace lazuli::hlo
