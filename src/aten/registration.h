// Pairs each lowering with the overloads that it serves, and registers the recorder for them.
#pragma once

#include <string>
#include <vector>

namespace lazuli::aten {

// Call once, after the library is loaded. A lowering that fits no overload, or shares one, is an error.
void register_lowerings();

// Such as "aten::add.Tensor".
const std::vector<std::string>& lowered_overloads();

}  // namespace lazuli::aten
