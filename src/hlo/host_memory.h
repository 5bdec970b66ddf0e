// Values that are kept in the host's memory, which XLA can only move and store. Where the target has no such
// memory, nothing here adds an operation.
#pragma once

#include <string>

#include "hlo/builder.h"

namespace lazuli::hlo {

// Each leaves a value that is there already.
Value to_host(Value x);
Value to_device(Value x);
Values to_device(Values values);

// Whether it is a move to the host, and from there.
bool is_store(const Node& node);
bool is_fetch(const Node& node);

// Each of `values` is taken to be where the model at its position is.
Values placed_as(Values values, const Values& models);

// Of a parameter or a result of `main`. It is empty for the device's own memory.
std::string memory_kind_attribute(Value x);

}  // namespace lazuli::hlo
