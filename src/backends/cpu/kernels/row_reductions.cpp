// One number for each row.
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

void sums_of_squares(const Call& call) {
  const int64_t length = call.operands[0].type.dims.back();
  for (int64_t row = 0; row < call.results[0].type.numel(); ++row)
    call.out(0)[row] = streaming_loops().sum_of_squares(numbers_of(call.operands[0], row * length), length);
}

}  // namespace lazuli::cpu
