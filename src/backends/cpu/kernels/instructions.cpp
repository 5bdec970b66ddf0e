#include "backends/cpu/kernels/instructions.h"

#include <ATen/Version.h>

#include <algorithm>
#include <array>
#include <string>

namespace lazuli::cpu {

Instructions instructions() {
  static const Instructions found = [] {
    const std::string capability = at::get_cpu_capability();
    return capability == "AVX512" ? Instructions::kAvx512
           : capability == "AVX2" ? Instructions::kAvx2
                                  : Instructions::kPortable;
  }();
  return found;
}

const dense::Loops& dense_loops() {
  return *std::array{&dense::kPortable, &dense::kAvx2, &dense::kAvx512}[static_cast<size_t>(instructions())];
}

void multiply_in_strips(dense::Product product) {
  for (int64_t left = product.columns; left > 0; left -= dense::kColumnsAtOnce) {
    product.columns = std::min(left, dense::kColumnsAtOnce);
    dense_loops().multiply(product);
    product.y.data += product.columns;
    product.result.data += product.columns;
    if (product.addend.data != nullptr) product.addend.data += product.columns;
  }
}

}  // namespace lazuli::cpu
