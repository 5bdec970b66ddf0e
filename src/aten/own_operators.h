// Operators of our own, in the namespace `lazuli`, which kernels use to reach a lowering that fits no ATen
// schema.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <utility>

namespace lazuli::aten {

class OwnOperator {
 public:
  explicit OwnOperator(const char* name)
      : handle_(c10::Dispatcher::singleton().findSchemaOrThrow(name, "")) {}

  // Straight to the recorder: the calling kernel has already been through autograd and the rest.
  template <typename... Args>
  void operator()(Args&&... args) const {
    torch::jit::Stack stack;
    stack.reserve(sizeof...(args));
    (stack.emplace_back(std::forward<Args>(args)), ...);
    handle_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::XLA), &stack);
  }

 private:
  c10::OperatorHandle handle_;
};

}  // namespace lazuli::aten
