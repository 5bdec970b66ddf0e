// StableHLO text, in MLIR's generic syntax. Nodes that no result depends on are left out.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "hlo/builder.h"

namespace lazuli::hlo {

// Entry i, where there is one, goes on parameter or result i.
struct Attributes {
  std::vector<std::string> parameters;
  std::vector<std::string> results;
};

// A module whose `main` is the builder's function, with the declarations of the current Module, if any.
std::string print_module(const Builder& builder, const Values& results, const Attributes& attributes = {});

std::string print_function(std::string_view name, const Builder& builder, const Values& results);
std::string print_region(const Builder& builder, const Values& results,
                         std::string_view terminator = "stablehlo.return");

// Of a custom call. A layout lists an array's axes from the minor to the major.
Dims row_major_layout(int64_t rank);
std::string layout_attributes(const std::vector<Dims>& of_operands, const std::vector<Dims>& of_results);

// Any bytes as a string of MLIR.
std::string quoted(std::string_view text);

std::vector<Type> types_of(const Values& values);

}  // namespace lazuli::hlo
