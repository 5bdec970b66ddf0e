#include "aten/errors.h"

#include <c10/util/Exception.h>

#include <string>

#include "tape/placeholder_error.h"

namespace lazuli::aten {

void throw_for_torch(const Error& error, std::string_view operator_name) {
  const std::string message =
      operator_name.empty() ? error.what() : fmt::format("{}: {}", operator_name, error.what());
  using tape::PlaceholderError;
  if (dynamic_cast<const PlaceholderError*>(&error) != nullptr &&
      PlaceholderError::throw_for_python != nullptr)
    PlaceholderError::throw_for_python(message);
  switch (error.kind()) {
    case ErrorKind::kIndex:
      C10_THROW_ERROR(IndexError, message);
    case ErrorKind::kValue:
      C10_THROW_ERROR(ValueError, message);
    case ErrorKind::kType:
      C10_THROW_ERROR(TypeError, message);
    case ErrorKind::kNotImplemented:
      C10_THROW_ERROR(NotImplementedError, message);
    case ErrorKind::kOutOfMemory:
      C10_THROW_ERROR(OutOfMemoryError, message);
    case ErrorKind::kLinAlg:
      C10_THROW_ERROR(LinAlgError, message);
    case ErrorKind::kRuntime:
      break;
  }
  C10_THROW_ERROR(Error, message);
}

}  // namespace lazuli::aten
