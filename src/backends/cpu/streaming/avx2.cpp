// The loops for AVX2 and FMA.
#include "backends/cpu/streaming/instance.h"

namespace lazuli::cpu::streaming {

constinit const Loops kAvx2 = kLoopsOf<Singles>;

}  // namespace lazuli::cpu::streaming
