// Named options, for a client or for the compiler.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>

namespace lazuli::pjrt {

using OptionValue = std::variant<bool, int64_t, std::string>;
using Options = std::map<std::string, OptionValue>;

// A serialized xla.CompileOptionsProto for a program that runs on any one device, with XLA's flags
// overridden.
std::string serialize_compile_options(const Options& overrides);

}  // namespace lazuli::pjrt
