// All that differs in C++ between the versions of PyTorch that Lazuli builds on, 2.11 to 2.14.
#pragma once

#include <ATen/TensorIterator.h>

namespace lazuli::aten {

// A TensorIterator that leaves its outputs to `make_output`.
class IteratorWithOwnOutputs : public at::TensorIteratorBase {
 protected:
  virtual void make_output(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::TensorOptions options) = 0;

  void set_output_raw_strided(int64_t /*index*/, c10::IntArrayRef sizes, c10::IntArrayRef strides,
#if __has_include(<ATen/core/Dimname.h>)
                              c10::TensorOptions options, at::DimnameList /*names*/) final{
#else
                              c10::TensorOptions options) final {
#endif
      make_output(sizes, strides, options);
}
};  // namespace lazuli::aten

}  // namespace lazuli::aten
