#include "backends/tpu/backend.h"

#include "hlo/partitioning.h"

namespace lazuli::tpu {

hlo::Target Backend::target() const {
  // A TPU has no 64-bit arithmetic. Its compiler rewrites most operations on such integers as pairs of 32
  // bits, and refuses the rest.
  return {.platform = "tpu",
          .model = model_,
          .has = {.float64 = false,
                  .int64_contractions = false,
                  .integer_convolutions = false,
                  .ragged_matmuls = true,
                  .host_memory = true},
          .needs = {.wrong_splits = hlo::kWrongSplitsOfXla}};
}

}  // namespace lazuli::tpu
