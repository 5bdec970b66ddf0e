// The results and errors that differ between versions of PyTorch. The layer that knows the version sets them
// at import.
#pragma once

#include "base/error.h"

namespace lazuli::lower {

struct TorchBehaviour {
  bool samples_volumes_bicubically = false;
  // So that the angle of -0 is pi.
  bool angle_reads_sign_bit = false;
  ErrorKind negating_bools = ErrorKind::kRuntime;
  // In `mean` and `complex`.
  ErrorKind integers_for_floats = ErrorKind::kRuntime;
};

inline TorchBehaviour& torch_behaviour() {
  static TorchBehaviour behaviour;
  return behaviour;
}

}  // namespace lazuli::lower
