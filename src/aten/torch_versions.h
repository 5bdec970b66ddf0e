// All that differs in C++ between the versions of PyTorch that Lazuli builds on.
#pragma once

#include <ATen/TensorIterator.h>
#include <ATen/detail/XLAHooksInterface.h>
#include <torch/version.h>

#include <string_view>

#include "lower/torch_behaviour.h"

namespace lazuli::aten {

constexpr lower::TorchBehaviour kTorchBehaviour{
    .samples_volumes_bicubically = TORCH_VERSION_MINOR >= 15,
    .angle_reads_sign_bit = TORCH_VERSION_MINOR >= 16,
    .negating_bools = TORCH_VERSION_MINOR >= 14 ? ErrorKind::kNotImplemented : ErrorKind::kRuntime,
    .integers_for_floats = TORCH_VERSION_MINOR >= 15 ? ErrorKind::kNotImplemented : ErrorKind::kRuntime,
};

// Whether `clamp` ignores a bound beyond an integer type's range that could not bind. Before, it wrapped or
// raised.
constexpr bool kClampIgnoresLooseBounds = TORCH_VERSION_MINOR >= 15;

constexpr bool kArangeMakesComplex = TORCH_VERSION_MINOR >= 16;

// A lowering that fits no overload is a mistake, unless this PyTorch is older than the operator.
constexpr bool is_newer_than_torch([[maybe_unused]] std::string_view operator_name) {
#if __has_include(<ATen/ops/_upsample_lanczos2d_aa.h>)
  return false;
#else
  return operator_name.starts_with("_upsample_lanczos2d_aa");
#endif
}

// A TensorIterator that leaves its outputs to `make_output`.
class IteratorWithOwnOutputs : public at::TensorIteratorBase {
 protected:
  virtual void make_output(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::TensorOptions options) = 0;

#if __has_include(<ATen/core/Dimname.h>)
  void set_output_raw_strided(int64_t /*index*/, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                              c10::TensorOptions options, at::DimnameList /*names*/) final {
    make_output(sizes, strides, options);
  }
#else
  void set_output_raw_strided(int64_t /*index*/, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                              c10::TensorOptions options) final {
    make_output(sizes, strides, options);
  }
#endif
};

// The registry of 2.11 constructs the hooks from an empty argument, and later ones from none.
struct XLAHooksBase : at::XLAHooksInterface {
  template <typename... Unused>
  explicit XLAHooksBase(const Unused&... /*arguments*/) {}
};

}  // namespace lazuli::aten
