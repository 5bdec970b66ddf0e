#include "runtime/reports.h"

#include <algorithm>
#include <utility>

#include "base/process.h"

namespace lazuli::runtime {
namespace {

// A fault that nobody ever reads would otherwise be followed through the weights for ever.
constexpr size_t kMaxExecutionsFollowed = 1024;

}  // namespace

void Reports::add_failure(const std::shared_ptr<const Error>& error, uint32_t thread) {
  failures_.try_emplace(thread, error);
}

void Reports::add_execution(int64_t execution, const tape::Graph& graph, std::span<const Source> inputs,
                            std::span<const Found> faults) {
  if (faults.empty() && untold_.empty()) [[likely]] {
    return;
  }
  std::vector<FaultRef> at_op(graph.ops.size()), behind_results;
  for (const Found& found : faults) at_op.at(found.site->op) = note(found);
  const auto behind = [&](int32_t number) {
    if (number >= 0) return behind_results[number];
    const FaultRef fault = fault_behind(inputs[~number]);
    return fault && fault->told.empty() ? fault : nullptr;
  };
  auto next_operand = graph.operands.begin();
  for (size_t i = 0; i < graph.ops.size(); ++i) {
    for (size_t operand = 0; operand < graph.ops[i]->operand_types.size(); ++operand) {
      FaultRef fault = behind(*next_operand++);
      if (!at_op[i]) at_op[i] = std::move(fault);
    }
    behind_results.insert(behind_results.end(), graph.ops[i]->result_types.size(), at_op[i]);
  }
  std::vector<FaultRef> outputs;
  outputs.reserve(graph.outputs.size());
  for (const tape::Graph::Output& output : graph.outputs) outputs.push_back(behind(output.value));
  if (std::ranges::all_of(outputs, std::logical_not())) return;
  behind_outputs_.emplace(execution, std::move(outputs));
  if (behind_outputs_.size() > kMaxExecutionsFollowed) behind_outputs_.erase(behind_outputs_.begin());
}

bool Reports::is_suspect(const tape::Tape& tape, const tape::Record& record) const {
  if (untold_.empty()) [[likely]] {
    return false;
  }
  return untold_of(record.thread) || std::ranges::any_of(tape.operands(record), [&](const auto& operand) {
           const FaultRef fault = fault_behind(Source::of(*operand));
           return fault && fault->told.empty();
         });
}

void Reports::raise_failure() {
  if (failures_.empty()) [[likely]] {
    return;
  }
  for (const uint32_t thread : {process::thread_number(), kAnyThread}) {
    if (const auto failure = failures_.extract(thread)) throw Error(*failure.mapped());
  }
}

void Reports::raise_fault() {
  if (const FaultRef fault = untold_of(process::thread_number())) tell(fault);
}

void Reports::raise_for(const tape::Datum& datum) {
  if (datum.loss) {
    std::erase_if(failures_, [&](const auto& failure) { return failure.second == datum.loss; });
    tape::raise_loss(datum);
  }
  raise_failure();
  const uint32_t thread = process::thread_number();
  if (const FaultRef fault = fault_behind(Source::of(datum)); fault && !fault->is_settled) {
    fault->is_settled = fault->thread == thread;
    if (std::ranges::count(fault->told, thread) == 0) tell(fault);
  }
  raise_fault();
}

Reports::FaultRef Reports::fault_behind(const Source& source) const {
  const auto found = behind_outputs_.find(source.execution);
  return found == behind_outputs_.end() ? nullptr : found->second.at(source.output);
}

Reports::FaultRef Reports::untold_of(uint32_t thread) const {
  const auto found = std::ranges::find(untold_, thread, &Fault::thread);
  return found == untold_.end() ? nullptr : *found;
}

// A thread's first fault stands for those that follow it.
Reports::FaultRef Reports::note(const Found& found) {
  if (FaultRef earlier = untold_of(found.thread)) return earlier;
  return untold_.emplace_back(std::make_shared<Fault>(Fault{found.site->error, found.thread}));
}

void Reports::tell(const FaultRef& fault) {
  fault->told.push_back(process::thread_number());
  std::erase(untold_, fault);
  throw Error(fault->error);
}

}  // namespace lazuli::runtime
