// The loops for any processor.
#include "backends/cpu/streaming/instance.h"

namespace lazuli::cpu::streaming {

constinit const Loops kPortable = kLoopsOf<Singles>;

}  // namespace lazuli::cpu::streaming
