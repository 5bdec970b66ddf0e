// The loops for any processor.
#include "backends/cpu/dense/attention.h"

namespace lazuli::cpu::dense {

constinit const Loops kPortable = kLoops;

}  // namespace lazuli::cpu::dense
