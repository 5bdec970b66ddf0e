#include "tape/barrier.h"

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "hlo/barrier.h"

namespace lazuli::tape {
namespace {

// It may be lowered with more operands than it was recorded with, and then has more results.
class Barrier final : public Op {
 public:
  explicit Barrier(const std::vector<hlo::Type>& types) {
    name = "optimization_barrier";
    role = Role::kBarrier;
    takes_host_operands = takes_any_sizes = true;
    Hasher hasher;
    hasher.add(name);
    for (const hlo::Type& type : types) add_type(hasher, type);
    fingerprint = hasher.finish();
    operand_types = result_types = types;
  }

  hlo::Values lower(const hlo::Values& operands, const hlo::Values& /*scalars*/) const override {
    return hlo::behind_barrier(operands);
  }
};

}  // namespace

void record_barrier(Recording& recording, std::span<Cell* const> cells) {
  std::vector<Cell*> written;
  std::vector<DatumRef> operands;
  std::vector<hlo::Type> types;
  const bool is_symbolic = std::ranges::any_of(cells, [&](const Cell* cell) {
    const DatumRef& datum = cell->contents(recording).datum;
    return datum && datum->is_symbolic;
  });
  for (Cell* const cell : cells) {
    const Cell::Contents& contents = cell->contents(recording);
    // A lost or symbolic value would take the others with it.
    if (!contents.datum || contents.datum->loss || contents.datum->is_symbolic != is_symbolic) continue;
    written.push_back(cell);
    operands.push_back(contents.datum);
    types.push_back(contents.stored_type());
  }
  if (written.empty()) return;

  Tape& tape = recording.tape();
  if (!tape.empty() && tape.is_symbolic(tape.records().back()) == is_symbolic) {
    operands.push_back(tape.results(tape.records().back()).front());
    types.push_back(tape.records().back().op->result_types.front());
  }
  const auto results = tape.append(std::make_shared<const Barrier>(types), operands);
  for (size_t i = 0; i < written.size(); ++i) {
    Cell::Contents contents = written[i]->contents(recording);
    results[i]->sharding = contents.datum->sharding;
    results[i]->is_offloaded = contents.datum->is_offloaded;
    contents.datum = results[i];
    written[i]->replace(recording, std::move(contents));
  }
}

}  // namespace lazuli::tape
