// Scalars: numbers from the host that may change without changing the program.
//
// On the tape each is a 64-bit word, an integer or the bits of a double, and a target with wide scalars gets
// those words. For any other, the host converts each word in every way that a program may need, and sends a
// row of 32-bit words. There a step on narrower tensors needs no 64-bit type.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "hlo/builder.h"

namespace lazuli::hlo {

// What a target without wide scalars is sent for these words.
std::vector<uint32_t> narrow_scalars(std::span<const int64_t> words);

// A program, and each function that it calls, takes its scalars as one vector.
Type scalars_type(int64_t count);
Value scalar_at(Value packed, int64_t position);
Type scalar_type();  // Of that.

// The same, with the position as data, so that the kernels that read different scalars can be one.
Value scalar_at_hidden(Value packed, int64_t position);

// They come from `scalar_at`, or are int64 constants. The vector is never empty.
Value pack_scalars(const Values& scalars);

// Replaces the integers at these positions. `change` gets and gives a vector of int64.
Value change_scalars(Value packed, std::span<const size_t> positions,
                     const std::function<Value(Value)>& change);

// The word must be a double if the dtype is a float, and an integer otherwise.
Value decode_scalar(Value scalar, DType dtype);

// For `convert` and `operator-`. They are undefined unless the host knows better than the arithmetic would:
// 1 - 0.999 in float32 has only four right digits.
Value convert_scalar(Value x, DType dtype);
Value subtract_scalars(Value x, Value y);

// The dtype of weak floats, in which numbers are combined with each other: float64 outside any scope.
DType number_dtype();

class NumberScope {
 public:
  explicit NumberScope(DType dtype);
  NumberScope(const NumberScope&) = delete;
  NumberScope& operator=(const NumberScope&) = delete;
  ~NumberScope();

 private:
  DType outer_;
};

}  // namespace lazuli::hlo
