// The loops for AVX512-BF16.
#include "backends/cpu/streaming/instance.h"

namespace lazuli::cpu::streaming {

constinit const Loops kAvx512Pairs = kLoopsOf<Pairs>;

}  // namespace lazuli::cpu::streaming
