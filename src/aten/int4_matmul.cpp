// PyTorch packs int4 weights in panels of columns, in a way that depends on the host's instructions. An
// operator of our own makes that way an argument, and so a part of the program's key.
#include <ATen/Version.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_weight_int4pack_mm_for_cpu_cpu_dispatch.h>
#include <torch/library.h>

namespace lazuli::aten {
namespace {

using at::Tensor;

Tensor replayed(const Tensor& x, const Tensor& packed, int64_t group, const Tensor& scales_and_zeros,
                int64_t /*panel*/, bool /*holds_neighbours*/) {
  return at::cpu::_weight_int4pack_mm_for_cpu(x.contiguous(), packed.contiguous(), group,
                                              scales_and_zeros.contiguous());
}

Tensor with_hosts_packing(const Tensor& x, const Tensor& packed, int64_t group,
                          const Tensor& scales_and_zeros) {
  static const auto own =
      c10::Dispatcher::singleton().findSchemaOrThrow("lazuli::int4_matmul", "").typed<decltype(replayed)>();
  static const bool has_avx512 = at::get_cpu_capability() == "AVX512",
                    has_avx2 = at::get_cpu_capability() == "AVX2";
  return own.call(x, packed, group, scales_and_zeros, has_avx512 ? 64 : 32, !has_avx512 && !has_avx2);
}

TORCH_LIBRARY_FRAGMENT(lazuli, library) {
  library.def(
      "int4_matmul(Tensor x, Tensor packed, int group, Tensor scales_and_zeros, int panel, bool "
      "holds_neighbours) -> Tensor");
}

TORCH_LIBRARY_IMPL(lazuli, CPU, library) { library.impl("int4_matmul", TORCH_FN(replayed)); }

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  library.impl("_weight_int4pack_mm_for_cpu", TORCH_FN(with_hosts_packing));
}

}  // namespace
}  // namespace lazuli::aten
