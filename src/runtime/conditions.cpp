#include "runtime/conditions.h"

#include <algorithm>
#include <ranges>

#include "runtime/graph_traits.h"

namespace lazuli::runtime {
namespace {

constexpr size_t kRecordsSearched = 256;

int64_t references_on(const tape::Tape& tape, const tape::DatumRef& datum) {
  int64_t count = 0;
  for (const tape::Record& record : tape.records())
    count +=
        std::ranges::count(tape.operands(record), datum) + std::ranges::count(tape.results(record), datum);
  return count;
}

}  // namespace

bool ends_a_round(const tape::Tape& tape, const tape::TypedDatum& condition) {
  const auto latest = tape.records() | std::views::reverse | std::views::take(kRecordsSearched);
  const auto work = std::ranges::find_if(latest, [](const tape::Record& record) {
    return record.op->has_matmuls || record.op->role == tape::Op::Role::kCall;
  });
  if (work == latest.end()) return false;
  const tape::Slice since = tape::Slice::of(tape, {.results = {&condition, 1}, .start = work->position + 1});
  return std::ranges::any_of(since.inputs, [&](const tape::DatumRef& input) {
    return input.use_count() == references_on(tape, input) + 1;
  });
}

std::optional<tape::Slice> condition_apart(const tape::Tape& tape, const tape::TypedDatum& condition) {
  const std::vector<tape::Record>& records = tape.records();
  if (records.empty()) return std::nullopt;
  const int64_t start = records[records.size() - std::min(records.size(), kRecordsSearched)].position;
  tape::Slice slice = tape::Slice::of(tape, {.results = {&condition, 1}, .start = start});
  // A float could round otherwise than it will in the program.
  const auto is_exact = [](const tape::OpRef& op) {
    const auto is_inexact = [](const hlo::Type& type) { return hlo::is_inexact(type.dtype); };
    return op->seeds.empty() && std::ranges::none_of(op->operand_types, is_inexact) &&
           std::ranges::none_of(op->result_types, is_inexact);
  };
  const auto has_value = [](const tape::DatumRef& input) { return input->buffer || input->host; };
  const bool suits = is_small(slice.graph) && std::ranges::all_of(slice.graph.ops, is_exact) &&
                     std::ranges::all_of(slice.inputs, has_value);
  return suits ? std::optional(std::move(slice)) : std::nullopt;
}

tape::DatumRef replay_apart(const tape::Slice& slice, std::span<const tape::DatumRef> inputs,
                            const Backend& backend, pjrt::Device& device) {
  tape::Tape apart;
  std::vector<tape::DatumRef> results;
  const auto datum_of = [&](int32_t number) { return number < 0 ? inputs[~number] : results[number]; };
  auto next_operand = slice.graph.operands.begin();
  std::span scalars(slice.scalars);
  for (const tape::OpRef& op : slice.graph.ops) {
    std::vector<tape::DatumRef> operands(op->operand_types.size());
    for (tape::DatumRef& operand : operands) operand = datum_of(*next_operand++);
    std::ranges::copy(apart.append(op, operands, scalars.first(op->scalar_count)),
                      std::back_inserter(results));
    scalars = scalars.subspan(op->scalar_count);
    if (!backend.replay(apart, apart.records().back(), device)) return nullptr;
  }
  return datum_of(slice.graph.outputs.front().value);
}

}  // namespace lazuli::runtime
