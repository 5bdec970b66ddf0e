#include "hlo/type.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

#include "base/error.h"

namespace lazuli::hlo {
namespace {

struct Description {
  int64_t bytes;
  std::string_view mlir_name;
  std::string_view torch_name;
};

const Description& describe(DType dtype) {
  static constexpr auto kInEnumOrder = std::to_array<Description>({
      {1, "i1", "bool"},
      {1, "ui8", "uint8"},
      {2, "ui16", "uint16"},
      {4, "ui32", "uint32"},
      {8, "ui64", "uint64"},
      {1, "i8", "int8"},
      {2, "i16", "int16"},
      {4, "i32", "int32"},
      {8, "i64", "int64"},
      {1, "f8E4M3FN", "float8_e4m3fn"},
      {1, "f8E5M2", "float8_e5m2"},
      {1, "f8E4M3FNUZ", "float8_e4m3fnuz"},
      {1, "f8E5M2FNUZ", "float8_e5m2fnuz"},
      {1, "f8E8M0FNU", "float8_e8m0fnu"},
      {2, "f16", "float16"},
      {2, "bf16", "bfloat16"},
      {4, "f32", "float32"},
      {8, "f64", "float64"},
      {8, "complex<f32>", "complex64"},
      {16, "complex<f64>", "complex128"},
  });
  return kInEnumOrder[static_cast<size_t>(dtype)];
}

}  // namespace

int64_t byte_width(DType dtype) { return describe(dtype).bytes; }
std::string_view mlir_name(DType dtype) { return describe(dtype).mlir_name; }
std::string_view format_as(DType dtype) { return describe(dtype).torch_name; }

DType unsigned_dtype(int64_t bytes) {
  for (const DType dtype : {DType::kUInt8, DType::kUInt16, DType::kUInt32, DType::kUInt64}) {
    if (byte_width(dtype) == bytes) return dtype;
  }
  fail("there is no integer type of {} bytes", bytes);
}

int64_t product(std::span<const int64_t> dims) {
  return std::accumulate(dims.begin(), dims.end(), int64_t{1}, std::multiplies());
}

Dims range(int64_t start, int64_t stop) {
  Dims values(std::max<int64_t>(stop - start, 0));
  std::iota(values.begin(), values.end(), start);
  return values;
}

Dims other_axes(int64_t rank, const Dims& axes) {
  Dims others = range(0, rank);
  std::erase_if(others, [&](int64_t axis) { return std::ranges::find(axes, axis) != axes.end(); });
  return others;
}

Dims pick(const Dims& dims, const Dims& axes) {
  Dims picked;
  for (const int64_t axis : axes) {
    require(0 <= axis && axis < std::ssize(dims), "the shape {} has no dimension {}", dims, axis);
    picked.push_back(dims[axis]);
  }
  return picked;
}

Dims inverse_permutation(const Dims& permutation) {
  Dims inverse(permutation.size());
  for (int64_t i = 0; i < std::ssize(permutation); ++i) inverse.at(permutation[i]) = i;
  return inverse;
}

Dims join(Dims first, const Dims& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Dims broadcast_shapes(const Dims& first, const Dims& second) {
  if (first.size() < second.size()) return broadcast_shapes(second, first);
  Dims shape = first;
  for (size_t i = 0; i < second.size(); ++i) {
    int64_t& size = shape[first.size() - second.size() + i];
    require(size == second[i] || size == 1 || second[i] == 1, "the shapes {} and {} do not broadcast", first,
            second);
    if (size == 1) size = second[i];
  }
  return shape;
}

std::string mlir_name(const Type& type) {
  return fmt::format("tensor<{}{}{}>", fmt::join(type.dims, "x"), type.dims.empty() ? "" : "x",
                     mlir_name(type.dtype));
}

}  // namespace lazuli::hlo
