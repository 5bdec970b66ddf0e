// PyTorch picks a Python exception by the C++ type, so our errors change type on their way into it.
#pragma once

#include <string_view>
#include <utility>

#include "base/error.h"

namespace lazuli::aten {

// The message starts with `operator_name`, if there is one.
[[noreturn]] void throw_for_torch(const Error& error, std::string_view operator_name = {});

template <typename Work>
decltype(auto) with_torch_errors(Work work, std::string_view operator_name = {}) {
  try {
    return work();
  } catch (const Error& error) {
    throw_for_torch(error, operator_name);
  }
}

// `Kernel<function>::call` is `function`, fit to be registered with the dispatcher.
template <auto kFunction>
struct Kernel;

template <typename Result, typename... Args, Result (*kFunction)(Args...)>
struct Kernel<kFunction> {
  static Result call(Args... args) {
    return with_torch_errors([&]() -> Result { return kFunction(std::forward<Args>(args)...); });
  }
};

}  // namespace lazuli::aten
