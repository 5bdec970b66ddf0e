// The loops for AVX-512.
#include "backends/cpu/streaming/instance.h"

namespace lazuli::cpu::streaming {

constinit const Loops kAvx512 = kLoopsOf<Singles>;

}  // namespace lazuli::cpu::streaming
