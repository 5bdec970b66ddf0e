// Every lowering, with what the recorder needs to know to call it. lowering.h is the side that authors see.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "hlo/builder.h"

namespace lazuli::lower {

// How an operator's argument reaches its lowering.
enum class Kind : uint8_t {
  // As values of the program.
  kValue,
  kValues,
  kAsIs,
  kIndices,
  kScalar,
  kElement,
  kSeed,
  // As constants, which are part of the program's key.
  kType,
  kInt,
  kFloat,
  kBool,
  kInts,
  kFloats,
  kString,
  kDType,
  kUnused,
};

struct Parameter {
  Kind kind;
  bool optional = false;
  bool mutated = false;
  // The values for which a scalar is a constant instead.
  std::span<const double> special;
};

// Bools and dtypes are held as integers, and None as nothing.
using Argument = std::variant<std::monostate, hlo::Value, hlo::Values, hlo::Type, int64_t, double, hlo::Dims,
                              std::vector<double>, std::string>;

// What happens to the `Value` and `Values` arguments first. Under the last three, floats narrower than
// float32 are computed in float32, and the results are rounded back.
enum class Promote : uint8_t {
  kNever,
  kExactly,  // To their common dtype, for operators that do no arithmetic.
  kSame,     // They must have one dtype.
  kCommon,
  kToFloat,  // To their common dtype, or to the default dtype if that is an integer or bool.
};

// Where the results' strides come from. The first also has PyTorch check the arguments, at a cost of up to a
// millisecond for each new shape; with the others, the lowering does all the checking.
enum class Strides : uint8_t {
  kFromMeta,
  kContiguous,
  kColumnMajor,  // As LAPACK's, for the results that have the first input's rank.
  kElementwise,
  kLikeFirst,          // As a clone of the first input.
  kAnyInputFormat,     // Channels-last if any input is.
  kSharedInputFormat,  // Channels-last if every input is.
};

// Which sharing of memory PyTorch refuses in a tensor that is written to. Each refuses what the last does.
enum class Overlap : uint8_t {
  kAllowed,
  kRefused,            // Among its own elements, as in an expanded tensor.
  kRefusedWithOthers,  // With any input but the first.
  kRefusedWithAll,
};

// Whether it multiplies matrices, so that PyTorch's setting of their precision is part of each call.
enum class Matmuls : bool { kNone, kSome };

// Whether its arguments after the first are bounds on that one's elements, named `min` and `max`.
enum class Bounds : bool { kNone, kSome };

// Runs on every call, for the rules that depend on a number's value. `numbers` has an entry for each
// parameter: the real part of the argument if that is a number. `dtype` is the first result's.
using Numbers = std::span<const std::optional<double>>;
using Check = void (*)(Numbers numbers, hlo::DType dtype);

// For the rules that promotion would hide. It gets the dtypes that the promoted arguments came with.
using OperandCheck = void (*)(std::span<const hlo::DType> dtypes);

// Thrown by a lowering that leaves these arguments to a decomposition or to the CPU.
struct Unsupported {};

struct Lowering {
  // Without its overload, and without a namespace if that is aten.
  std::string_view name;
  std::vector<Parameter> parameters;
  Promote promote = Promote::kNever;
  Strides strides = Strides::kFromMeta;
  Overlap overlap = Overlap::kRefused;
  Matmuls matmuls = Matmuls::kNone;
  Bounds bounds = Bounds::kNone;
  Check check = nullptr;
  OperandCheck operand_check = nullptr;

  // Leaves the new values of mutated arguments in `arguments`. An undefined result is an undefined tensor.
  hlo::Values operator()(std::span<Argument> arguments) const { return invoke(function, arguments); }

  void (*function)() = nullptr;
  hlo::Values (*invoke)(void (*function)(), std::span<Argument> arguments) = nullptr;
};

// Complete once the library is loaded.
std::deque<Lowering>& lowerings();

}  // namespace lazuli::lower
