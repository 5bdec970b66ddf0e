// For work whose failure is handed on, and not thrown: to another thread, or to a later read.
#pragma once

#include <exception>
#include <optional>

#include "base/error.h"

namespace lazuli {

template <typename Work>
std::optional<Error> error_of(Work work) {
  try {
    work();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  } catch (const std::exception& error) {
    return Error(ErrorKind::kRuntime, error.what());
  }
}

}  // namespace lazuli
