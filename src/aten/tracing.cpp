#include "aten/tracing.h"

#include "aten/device.h"
#include "aten/generator.h"
#include "aten/tensor.h"
#include "tape/trace.h"

namespace lazuli::aten {
namespace {

using Recording = runtime::Device::Recording;

// The first key of each open trace.
thread_local std::vector<int64_t> first_keys;

Tensors joined(std::initializer_list<const Tensors*> lists) {
  Tensors all;
  for (const Tensors* const list : lists) all.insert(all.end(), list->begin(), list->end());
  return all;
}

std::vector<hlo::Type> types_of(const Tensors& tensors) {
  std::vector<hlo::Type> types;
  for (const at::Tensor& tensor : tensors) types.push_back(view_of(tensor).type());
  return types;
}

Tensors record_call(runtime::Device& device, const tape::OpRef& op, const Tensors& operands,
                    std::span<const int64_t> scalars) {
  return op->result_types.empty() ? Tensors() : record_op(device, op, operands, scalars);
}

}  // namespace

void make_placeholder(const at::Tensor& tensor) {
  Recording recording(common_device({tensor}));
  cell_of(tensor).become_placeholder(recording, view_of(tensor));
}

bool depends_on_placeholder(const at::Tensor& tensor) {
  const tape::DatumRef datum = has_cell(tensor) ? contents_of(tensor).datum : nullptr;
  return datum && datum->is_symbolic;
}

void begin_trace() {
  first_keys.push_back(state_of(default_generator(current_device_index())));
  tape::Trace::begin();
}

void end_trace() {
  tape::Trace::end();
  first_keys.pop_back();
}

std::pair<Function, Tensors> capture(const Tensors& parameters, const Tensors& results, int64_t start,
                                     int64_t stop) {
  runtime::Device& device = common_device(joined({&parameters, &results}));
  Tensors others;
  Recording recording(device);
  const int64_t resume = tape::Tape::position();
  const auto given = values_of(recording, parameters), wanted = values_of(recording, results);
  auto captured = tape::Function::capture(recording.tape(), given, wanted, start, stop, resume);
  for (tape::TypedDatum& other : captured.others)
    others.push_back(tensor_of(device, recording, std::move(other)));
  return {first_keys.empty() ? Function{captured.function}
                             : Function::with_keys_from(first_keys.back(), captured.function),
          others};
}

Tensors call(const Function& function, const Tensors& arguments) {
  runtime::Device& device = common_device(arguments);
  const tape::OpRef op = call_op(function.graph, types_of(arguments));
  return record_call(device, op, arguments, function.fresh_scalars(device));
}

Tensors while_loop(const Function& condition, const Function& body, const Tensors& carried,
                   const Tensors& condition_rest, const Tensors& body_rest) {
  const Tensors operands = joined({&carried, &condition_rest, &body_rest});
  runtime::Device& device = common_device(operands);
  const tape::OpRef op = while_op(condition.graph, body.graph, types_of(operands));
  // The body comes first, so that it gets the same keys when a gradient runs it again alone.
  const std::vector<int64_t> of_body = body.fresh_scalars(device);
  std::vector<int64_t> scalars = condition.fresh_scalars(device);
  scalars.insert(scalars.end(), of_body.begin(), of_body.end());
  return record_call(device, op, operands, scalars);
}

Tensors scan(const Function& body, const Tensors& carried, const Tensors& sliced, const Tensors& rest,
             int64_t length, bool reverse, size_t offloaded) {
  const Tensors operands = joined({&carried, &sliced, &rest});
  runtime::Device& device = common_device(operands);
  const tape::OpRef op =
      scan_op(body.graph, {carried.size(), sliced.size(), length, reverse, offloaded}, types_of(operands));
  return record_call(device, op, operands, body.fresh_scalars(device));
}

}  // namespace lazuli::aten
