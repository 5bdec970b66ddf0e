// XLA's partitioner gathers all the operands of a custom call, unless it is told how to split that call.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "pjrt/plugin.h"

namespace lazuli::pjrt {

// Shapes and shardings are XLA's serialized messages.
struct WholeCall {
  std::vector<std::string_view> operand_shapes;
  std::string_view result_sharding;
  std::string_view backend_config;
};

struct SplitCall {
  std::string module;  // The StableHLO that each device runs in its place.
  std::vector<std::string> operand_shardings;
  std::string result_sharding;
};

// It may throw, and runs on any thread.
using Partitioner = SplitCall (*)(const WholeCall& call);

// For the custom calls of this name, from now on. False if the plugin takes no partitioners.
bool register_partitioner(const Plugin& plugin, std::string_view name, Partitioner partitioner);

}  // namespace lazuli::pjrt
