#include "aten/tracing.h"

#include <unordered_map>

#include "aten/device.h"
#include "aten/generator.h"
#include "aten/tensor.h"
#include "tape/trace.h"

namespace lazuli::aten {
namespace {

using Recording = runtime::Device::Recording;

constexpr size_t kMaxKeys = size_t{1} << 20;

// The first key of each open trace.
thread_local std::vector<int64_t> first_keys;

std::vector<std::optional<size_t>> number_keys(const tape::Function& function) {
  if (first_keys.empty()) return {};
  std::unordered_map<int64_t, std::optional<size_t>> number_of;
  for (const size_t seed : function.seeds) number_of[function.scalars[seed]];
  int64_t key = first_keys.back();
  for (size_t number = 0, missing = number_of.size(); missing > 0 && number < kMaxKeys;
       ++number, key = key_after(key)) {
    const auto found = number_of.find(key);
    if (found == number_of.end()) continue;
    found->second = number;
    --missing;
  }
  std::vector<std::optional<size_t>> numbers;
  numbers.reserve(function.seeds.size());
  for (const size_t seed : function.seeds) numbers.push_back(number_of[function.scalars[seed]]);
  return numbers;
}

std::vector<int64_t> with_fresh_keys(const Function& function, const runtime::Device& device) {
  std::vector<int64_t> scalars = function.graph->scalars, keys;
  for (size_t i = 0; i < function.key_numbers.size(); ++i) {
    const std::optional<size_t> number = function.key_numbers[i];
    if (!number) continue;
    while (keys.size() <= *number) keys.push_back(next_key(std::nullopt, to_torch(device).index()));
    scalars[function.graph->seeds[i]] = keys[*number];
  }
  return scalars;
}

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
  return {{captured.function, number_keys(*captured.function)}, others};
}

Tensors call(const Function& function, const Tensors& arguments) {
  runtime::Device& device = common_device(arguments);
  const tape::OpRef op = call_op(function.graph, types_of(arguments));
  return record_call(device, op, arguments, with_fresh_keys(function, device));
}

Tensors while_loop(const Function& condition, const Function& body, const Tensors& carried,
                   const Tensors& condition_rest, const Tensors& body_rest) {
  const Tensors operands = joined({&carried, &condition_rest, &body_rest});
  runtime::Device& device = common_device(operands);
  const tape::OpRef op = while_op(condition.graph, body.graph, types_of(operands));
  // The body comes first, so that it gets the same keys when a gradient runs it again alone.
  const std::vector<int64_t> of_body = with_fresh_keys(body, device);
  std::vector<int64_t> scalars = with_fresh_keys(condition, device);
  scalars.insert(scalars.end(), of_body.begin(), of_body.end());
  return record_call(device, op, operands, scalars);
}

Tensors scan(const Function& body, const Tensors& carried, const Tensors& sliced, const Tensors& rest,
             int64_t length, bool reverse, size_t offloaded) {
  const Tensors operands = joined({&carried, &sliced, &rest});
  runtime::Device& device = common_device(operands);
  const tape::OpRef op =
      scan_op(body.graph, {carried.size(), sliced.size(), length, reverse, offloaded}, types_of(operands));
  return record_call(device, op, operands, with_fresh_keys(body, device));
}

}  // namespace lazuli::aten
