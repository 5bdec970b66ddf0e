// Placeholders, and traced code as functions of tensors. `_XLAC.pyi` says what these promise.
#pragma once

#include <utility>

#include "aten/function.h"
#include "aten/values.h"

namespace lazuli::aten {

void make_placeholder(const at::Tensor& tensor);
bool depends_on_placeholder(const at::Tensor& tensor);

void begin_trace();
void end_trace();

std::pair<Function, Tensors> capture(const Tensors& parameters, const Tensors& results, int64_t start,
                                     int64_t stop);

Tensors call(const Function& function, const Tensors& arguments);
Tensors while_loop(const Function& condition, const Function& body, const Tensors& carried,
                   const Tensors& condition_rest, const Tensors& body_rest);
Tensors scan(const Function& body, const Tensors& carried, const Tensors& sliced, const Tensors& rest,
             int64_t length, bool reverse, size_t offloaded);

}  // namespace lazuli::aten
