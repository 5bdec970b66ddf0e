#include "aten/collectives.h"

#include <torch/csrc/utils/pybind.h>

#include <chrono>
#include <utility>
#include <vector>

#include "bindings/topics.h"
#include "kernels/communicator.h"

namespace lazuli::bindings {
namespace {

using hlo::Collective;

// Python has the two enums as integers.
std::vector<at::Tensor> collective(int kind, const std::vector<at::Tensor>& tensors,
                                   std::vector<hlo::Dims> groups, int reduction, int64_t root,
                                   std::vector<hlo::Dims> pairs, int64_t channel) {
  return aten::collective({static_cast<Collective::Kind>(kind), static_cast<Collective::Reduction>(reduction),
                           std::move(groups), std::move(pairs), root, channel},
                          tensors);
}

}  // namespace

void bind_collectives(py::module_& module) {
  module.def("collective", collective, WithoutGil());
  module.def("finish_collectives", aten::finish_collectives, WithoutGil());
  module.def("set_collective_timeout", [](int64_t milliseconds) {
    kernels::Communicator::get().set_timeout(std::chrono::milliseconds(milliseconds));
  });
}

}  // namespace lazuli::bindings
