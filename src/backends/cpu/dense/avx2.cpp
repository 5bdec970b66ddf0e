// The loops for AVX2 and FMA.
#include "backends/cpu/dense/attention.h"

namespace lazuli::cpu::dense {

constinit const Loops kAvx2 = kLoops;

}  // namespace lazuli::cpu::dense
