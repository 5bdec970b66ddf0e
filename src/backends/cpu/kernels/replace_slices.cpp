// Writes slices into an array in place, as into a cache of keys.
#include <cstring>
#include <span>

#include "backends/cpu/kernels/routines.h"

namespace lazuli::cpu {

void replace_slices(const Call& call) {
  const hlo::Type& type = call.results[0].type;
  const int64_t axis = call.numbers[0], length = type.dims[axis], count = call.operands[1].type.numel();
  const int64_t outer = hlo::product(std::span(type.dims).first(axis)),
                bytes = type.bytes() / (outer * length);
  const auto* const positions = reinterpret_cast<const int64_t*>(call.operands[1].data);
  for (int64_t i = 0; i < outer; ++i) {
    for (int64_t j = 0; j < count; ++j) {
      if (positions[j] < 0 || positions[j] >= length) continue;
      std::memcpy(call.results[0].data + (i * length + positions[j]) * bytes,
                  call.operands[2].data + (i * count + j) * bytes, bytes);
    }
  }
}

}  // namespace lazuli::cpu
