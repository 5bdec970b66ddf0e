// What the tests of several layers share.
#pragma once

#include <gtest/gtest.h>

#include <optional>

#include "base/error.h"

namespace lazuli {

// The kind of the error that `work` throws, if it throws one.
template <typename Work>
std::optional<ErrorKind> error_kind_of(Work work) {
  try {
    work();
    return std::nullopt;
  } catch (const Error& error) {
    return error.kind();
  }
}

}  // namespace lazuli
