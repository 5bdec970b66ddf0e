// StableHLO text, in MLIR's generic syntax. Nodes that no result depends on are left out.
#pragma once

#include <string>
#include <vector>

#include "hlo/builder.h"

namespace lazuli::hlo {

// A module whose `main` is the builder's function. `parameter_attributes[i]`, where there is one, goes on
// parameter i.
std::string print_module(const Builder& builder, const Values& results,
                         const std::vector<std::string>& parameter_attributes = {});

std::string print_region(const Builder& builder, const Values& results);

}  // namespace lazuli::hlo
