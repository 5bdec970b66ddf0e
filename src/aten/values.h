// Between tensors and data, for the ops that do not come through the dispatcher.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "graph/cell.h"

namespace lazuli::aten {

using Tensors = std::vector<at::Tensor>;

// The one device of them all, or the current one if there are none.
graph::Device& common_device(const Tensors& tensors);

graph::TypedDatum value_of(graph::Device::Recording& recording, const at::Tensor& tensor);
std::vector<graph::TypedDatum> values_of(graph::Device::Recording& recording, const Tensors& tensors);

// A new contiguous tensor.
at::Tensor tensor_of(graph::Device& device, graph::Device::Recording& recording, graph::TypedDatum value);

// Gives the results as new tensors.
Tensors record_op(graph::Device& device, const graph::OpRef& op, const Tensors& operands,
                  std::span<const int64_t> scalars = {});

graph::Cell::Contents contents_of(const at::Tensor& tensor);

}  // namespace lazuli::aten
