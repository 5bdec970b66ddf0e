// Hides from XLA where values came from, and keeps it from using any before it has computed them all.
#pragma once

#include "hlo/builder.h"
#include "hlo/host_memory.h"
#include "hlo/printer.h"

namespace lazuli::hlo {

inline Values behind_barrier(const Values& values) {
  return placed_as(
      results_of(Builder::current().add({"stablehlo.optimization_barrier", values, types_of(values)})),
      values);
}

}  // namespace lazuli::hlo
