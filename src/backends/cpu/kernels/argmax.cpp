// The position of each row's largest number.
#include "backends/cpu/kernels/routines.h"
#include "backends/cpu/kernels/streams.h"

namespace lazuli::cpu {

void argmax(const Call& call) {
  const int64_t length = call.operands[0].type.dims.back();
  auto* const positions = reinterpret_cast<int64_t*>(call.results[0].data);
  call.pool.run_ranges(call.results[0].type.numel(), length / 8, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row)
      positions[row] =
          streaming_loops().position_of_maximum(numbers_of(call.operands[0], row * length), length);
  });
}

}  // namespace lazuli::cpu
