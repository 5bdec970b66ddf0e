#include "backends/cpu/kernels/streams.h"

#include <array>

#include "backends/cpu/kernels/instructions.h"
#include "backends/cpu/kernels/pool.h"

namespace lazuli::cpu {
namespace {

constexpr int64_t kFloatsInLine = 16;

// Intel's instruction for pairs is no faster than two for floats.
bool gains_by_pairs() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16") != 0 && __builtin_cpu_is("amd") != 0;
#else
  return false;
#endif
}

}  // namespace

const streaming::Loops& streaming_loops(bool may_pair) {
  const streaming::Loops* const singles = std::array{
      &streaming::kPortable, &streaming::kAvx2, &streaming::kAvx512}[static_cast<size_t>(instructions())];
  return may_pair && singles == &streaming::kAvx512 && gains_by_pairs() ? streaming::kAvx512Pairs : *singles;
}

streaming::Numbers numbers_of(const Array& array, int64_t first) {
  using enum streaming::Format;
  const hlo::DType dtype = array.type.dtype;
  const streaming::Format of_bytes = dtype == hlo::DType::kInt8 ? kInt8 : kInt4;
  const int64_t width = byte_width(dtype);
  return {array.data + first * width, width == 4 ? kFloat32 : width == 2 ? kBFloat16 : of_bytes};
}

int64_t packed_size(int64_t rows, int64_t depth) {
  return divide_up(rows, streaming::kBand) * streaming::kBand * divide_up(depth, streaming::kRun) *
         streaming::kRun;
}

// One more line keeps the rows in different sets of the cache.
int64_t sums_stride(int64_t columns) {
  return divide_up(columns, streaming::kStrip) * streaming::kStrip + kFloatsInLine;
}

}  // namespace lazuli::cpu
