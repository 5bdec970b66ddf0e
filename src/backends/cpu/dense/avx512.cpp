// The loops for AVX-512.
#include "backends/cpu/dense/attention.h"

namespace lazuli::cpu::dense {

constinit const Loops kAvx512 = kLoops;

}  // namespace lazuli::cpu::dense
