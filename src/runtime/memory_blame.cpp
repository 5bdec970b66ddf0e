#include "runtime/memory_blame.h"

#include <algorithm>
#include <numeric>

namespace lazuli::runtime {
namespace {

// Temporaries that are a smaller part of the peak than one in this many are not its cause.
constexpr double kLeastShare = 16;

struct Result {
  const tape::Record* record;
  const hlo::Type* type;
  const tape::Datum* datum;
  size_t first;  // The steps at which it is alive.
  size_t last;

  // Sums of sizes that no machine has may pass an int64.
  double bytes() const { return static_cast<double>(type->bytes()); }
  bool is_temporary() const { return !datum->is_output && datum->lineage == 0; }
};

std::vector<Result> lifetimes(const tape::Tape& tape, const tape::Graph& graph) {
  const auto& records = tape.records();
  std::vector<Result> results;
  auto next_operand = graph.operands.begin();
  for (size_t step = 0; step < records.size(); ++step) {
    const tape::Op& op = *records[step].op;
    for (size_t i = 0; i < op.operand_types.size(); ++i) {
      if (const int32_t number = *next_operand++; number >= 0) results[number].last = step;
    }
    for (size_t i = 0; const tape::DatumRef& datum : tape.results(records[step]))
      results.push_back({&records[step], &op.result_types[i++], datum.get(), step, step});
  }
  for (const tape::Graph::Output& output : graph.outputs) results[output.value].last = records.size() - 1;
  return results;
}

size_t peak_step(const std::vector<Result>& results, size_t steps) {
  std::vector<double> bytes(steps + 1);
  for (const Result& result : results) {
    bytes[result.first] += result.bytes();
    bytes[result.last + 1] -= result.bytes();
  }
  std::partial_sum(bytes.begin(), bytes.end(), bytes.begin());
  return std::max_element(bytes.begin(), bytes.end() - 1) - bytes.begin();
}

std::vector<Result> suspects(std::vector<Result> results, size_t steps) {
  const size_t peak = peak_step(results, steps);
  std::erase_if(results, [&](const Result& result) { return peak < result.first || result.last < peak; });
  double all = 0, temporary = 0;
  for (const Result& result : results) {
    all += result.bytes();
    temporary += result.is_temporary() ? result.bytes() : 0;
  }
  if (temporary > 0 && temporary * kLeastShare >= all)
    std::erase_if(results, std::not_fn(&Result::is_temporary));
  const double largest = std::ranges::max(results, {}, &Result::bytes).bytes();
  std::erase_if(results, [&](const Result& result) { return result.bytes() < largest; });
  return results;
}

}  // namespace

MemoryBlame blame_for_memory(const tape::Tape& tape, const tape::BoundGraph& bound, int64_t memory_limit,
                             const Error& cause) {
  const std::vector<Result> results = lifetimes(tape, bound.graph);
  std::vector<Result> guilty;
  std::ranges::copy_if(results, std::back_inserter(guilty), [&](const Result& result) {
    return result.type->bytes() / bound.graph.partitions >= memory_limit;
  });
  if (guilty.empty()) guilty = suspects(results, tape.records().size());
  std::vector<int64_t> positions;
  positions.reserve(guilty.size());
  for (const Result& result : guilty) positions.push_back(result.record->position);
  const Result largest = std::ranges::max(guilty, {}, &Result::bytes);
  return {
      std::move(positions),
      {cause.kind(), fmt::format("{} (at its peak it holds a {} result of shape {}, from {})", cause.what(),
                                 largest.type->dtype, largest.type->dims, largest.record->op->name)}};
}

}  // namespace lazuli::runtime
