#include "aten/collectives.h"

#include <ATen/EmptyTensor.h>

#include <memory>
#include <utility>

#include "aten/tensor.h"
#include "aten/values.h"
#include "base/metrics.h"
#include "graph/runtime.h"
#include "kernels/communicator.h"

namespace lazuli::aten {
namespace {

using hlo::Collective;
using Types = std::vector<hlo::Type>;

class CollectiveOp final : public graph::Op {
 public:
  CollectiveOp(const Collective& collective, Types operands, Types results, bool calls_out)
      : collective_(collective), calls_out_(calls_out) {
    name = collective.name();
    role = Role::kCollective;
    has_effect = true;
    Hasher hasher;
    hasher.add(name).add(collective.encode());
    for (const hlo::Type& type : operands) graph::add_type(hasher, type);
    fingerprint = hasher.finish();
    operand_types = std::move(operands);
    result_types = std::move(results);
    for (Types* types : {&operand_types, &result_types}) types->push_back({hlo::DType::kInt32, {}});
  }

  hlo::Values lower(const hlo::Values& operands, const hlo::Values& /*scalars*/) const override {
    return (calls_out_ ? hlo::collective_call : hlo::standard_collective)(collective_, operands);
  }

 private:
  Collective collective_;
  bool calls_out_;
};

Tensors record_on_device(const Collective& collective, const Tensors& tensors, const Types& given,
                         const Types& types) {
  graph::Device& device = cell_of(tensors[0]).device();
  // The CPU plugin has no transport between processes.
  const graph::Platform& platform = graph::Runtime::get().platform();
  const bool calls_out = platform.is_own_cpu;
  require(calls_out || platform.joins_ranks || platform.job.size == 1, ErrorKind::kNotImplemented,
          "{}: the PJRT plugin {} does not connect the devices of different processes", collective.name(),
          platform.library);
  const auto op = std::make_shared<const CollectiveOp>(collective, given, types, calls_out);
  return record_op(device, op, tensors);
}

// A program that is spread over a mesh is the only rank there is.
Tensors keep_on_this_rank(const Collective& collective, const Tensors& tensors, const Types& types) {
  using enum Collective::Kind;
  require(collective.kind != kSend && collective.kind != kReceive && collective.kind != kPermute,
          ErrorKind::kNotImplemented,
          "{}: in SPMD mode there is no other rank; use mark_sharding to move data", collective.name());
  Tensors results;
  for (size_t i = 0; i < tensors.size(); ++i)
    results.push_back(tensors[i].detach().reshape(types[i].dims).clone());
  return results;
}

void finish_recorded() {
  if (graph::Runtime::if_started() == nullptr) return;
  for (graph::Device& device : graph::Runtime::get().devices()) {
    if (device.has_pending_effects()) device.flush();
    device.wait();
  }
}

Tensors run_on_host(const Collective& collective, const Tensors& tensors, const Types& given,
                    const Types& types) {
  finish_recorded();
  kernels::Request request{collective};
  // Storages rather than tensors are kept for the other thread, which must not free a Python object.
  std::vector<c10::Storage> in_use;
  const auto add = [&](std::vector<kernels::Array>& arrays, const hlo::Type& type) {
    at::Tensor tensor(at::detail::empty_cpu(type.dims, to_torch(type.dtype)));
    arrays.push_back({type, static_cast<std::byte*>(tensor.mutable_data_ptr())});
    in_use.push_back(tensor.storage());
    return tensor;
  };
  for (size_t i = 0; i < tensors.size(); ++i) add(request.operands, given[i]).copy_(tensors[i].detach());
  Tensors results;
  for (const hlo::Type& type : types) results.push_back(add(request.results, type));

  const auto completion = std::make_shared<Completion>();
  kernels::Communicator::get().start(
      std::move(request), [completion, in_use = std::move(in_use)](std::optional<Error> error) mutable {
        in_use.clear();
        completion->finish(std::move(error));
      });
  completion->wait();
  if (const auto& error = completion->error()) throw Error(*error);
  return results;
}

}  // namespace

Tensors collective(const Collective& collective, const Tensors& tensors) {
  collective.group_of(kernels::Communicator::get().rank());
  Types given;
  for (const at::Tensor& tensor : tensors) {
    require(tensor.device() == tensors[0].device() && (tensor.is_xla() || tensor.is_cpu()) &&
                tensor.layout() == c10::kStrided,
            "{}: expected dense tensors that are all on one xla device or all on the CPU, but got {} on {} "
            "after {}",
            collective.name(), tensor.toString(), tensor.device().str(), tensors[0].device().str());
    given.push_back(view_of(tensor).type());
  }
  const Types types = collective.result_types(given);
  metrics::counter("xla::" + collective.name()).add();
  if (!tensors.empty() && tensors[0].is_xla() && graph::Runtime::get().is_spmd())
    return keep_on_this_rank(collective, tensors, types);
  return (!tensors.empty() && tensors[0].is_xla() ? record_on_device : run_on_host)(collective, tensors,
                                                                                    given, types);
}

void finish_collectives() {
  finish_recorded();
  kernels::Communicator::get().wait_for_sends();
}

}  // namespace lazuli::aten
