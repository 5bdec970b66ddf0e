// Element types and static shapes.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace lazuli::hlo {

enum class DType : uint8_t {
  kBool,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat8E4M3FN,
  kFloat8E5M2,
  kFloat8E4M3FNUZ,
  kFloat8E5M2FNUZ,
  kFloat8E8M0FNU,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
};

constexpr bool is_unsigned(DType dtype) { return DType::kUInt8 <= dtype && dtype <= DType::kUInt64; }
constexpr bool is_signed(DType dtype) { return DType::kInt8 <= dtype && dtype <= DType::kInt64; }
constexpr bool is_integer(DType dtype) { return is_unsigned(dtype) || is_signed(dtype); }
constexpr bool is_float(DType dtype) { return DType::kFloat8E4M3FN <= dtype && dtype <= DType::kFloat64; }
constexpr bool is_complex(DType dtype) { return dtype >= DType::kComplex64; }
constexpr bool is_inexact(DType dtype) { return is_float(dtype) || is_complex(dtype); }

constexpr bool is_float8(DType dtype) { return is_float(dtype) && dtype < DType::kFloat16; }
constexpr bool is_16_bit_float(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }

// The type that arithmetic is carried out in: float32 for the floats narrower than that.
constexpr DType widened(DType dtype) {
  return is_float(dtype) && dtype < DType::kFloat32 ? DType::kFloat32 : dtype;
}

// The type of a complex number's parts, and any other type itself.
constexpr DType real_dtype(DType dtype) {
  if (!is_complex(dtype)) return dtype;
  return dtype == DType::kComplex64 ? DType::kFloat32 : DType::kFloat64;
}

int64_t byte_width(DType dtype);
DType unsigned_dtype(int64_t bytes);
std::string_view mlir_name(DType dtype);

// PyTorch's name for the type, for messages.
std::string_view format_as(DType dtype);

using Dims = std::vector<int64_t>;

int64_t product(std::span<const int64_t> dims);

// start, start + 1, ..., stop - 1.
Dims range(int64_t start, int64_t stop);

// The axes below `rank` that are not among `axes`, in order.
Dims other_axes(int64_t rank, const Dims& axes);

// dims[axes[0]], dims[axes[1]], ...
Dims pick(const Dims& dims, const Dims& axes);

Dims inverse_permutation(const Dims& permutation);
Dims join(Dims first, const Dims& second);

// The shape that NumPy's and PyTorch's broadcasting gives.
Dims broadcast_shapes(const Dims& first, const Dims& second);

struct Type {
  DType dtype = DType::kFloat32;
  Dims dims;

  int64_t rank() const { return std::ssize(dims); }
  int64_t numel() const { return product(dims); }
  int64_t bytes() const { return numel() * byte_width(dtype); }
  bool operator==(const Type&) const = default;
};

std::string mlir_name(const Type& type);

}  // namespace lazuli::hlo
