// Looks at the pending work behind tensors, and runs none of it. `_XLAC.pyi` says what these promise.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "aten/values.h"
#include "compile/program_text.h"

namespace lazuli::aten {

// In one of the formats of `compile::print_graph`. Without tensors, all that the next flush would run.
std::string print_pending(const std::optional<Tensors>& tensors, std::string_view format);

// The StableHLO from which the format "hlo" is made, and the values of its parameters.
std::pair<std::string, Tensors> pending_module(const Tensors& tensors);

// The program that another back end would get for it.
compile::Lowered lower_pending(const std::optional<Tensors>& tensors, const compile::Codegen& codegen);

}  // namespace lazuli::aten
