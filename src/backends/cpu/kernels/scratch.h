// Memory that a kernel works in.
#pragma once

#include <cstdint>
#include <vector>

namespace lazuli::cpu {

// Aligned floats, which hold anything at first. Some are kept for the next kernel, since the C library would
// give their pages back, and each would then be a fault.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  float* room_for(int64_t count);

 private:
  std::vector<float> floats_;
};

}  // namespace lazuli::cpu
