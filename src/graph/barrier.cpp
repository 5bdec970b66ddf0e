#include "graph/barrier.h"

#include <memory>
#include <utility>
#include <vector>

namespace lazuli::graph {
namespace {

class Barrier final : public Op {
 public:
  explicit Barrier(const std::vector<hlo::Type>& types) {
    name = "optimization_barrier";
    Hasher hasher;
    hasher.add(name);
    for (const hlo::Type& type : types) hasher.add(static_cast<uint64_t>(type.dtype)).add(type.dims);
    fingerprint = hasher.finish();
    operand_types = result_types = types;
  }

  hlo::Values lower(const hlo::Values& operands, const hlo::Values& /*scalars*/) const override {
    hlo::Node node{.op = "stablehlo.optimization_barrier", .operands = operands};
    for (const hlo::Value operand : operands) node.types.push_back(operand.type());
    return results_of(hlo::Builder::current().add(std::move(node)));
  }
};

}  // namespace

void record_barrier(Device::Recording& recording, std::span<Cell* const> cells) {
  std::vector<Cell*> written;
  std::vector<DatumRef> operands;
  std::vector<hlo::Type> types;
  for (Cell* const cell : cells) {
    const Cell::Contents& contents = cell->contents(recording);
    // A lost value would take the others with it.
    if (!contents.datum || contents.datum->loss) continue;
    written.push_back(cell);
    operands.push_back(contents.datum);
    types.push_back(contents.stored_type());
  }
  if (written.empty()) return;

  Tape& tape = recording.tape();
  if (!tape.empty() && !tape.results(tape.records().back()).empty()) {
    operands.push_back(tape.results(tape.records().back()).front());
    types.push_back(tape.records().back().op->result_types.front());
  }
  const auto results = tape.append(std::make_shared<const Barrier>(types), operands);
  for (size_t i = 0; i < written.size(); ++i) {
    Cell::Contents contents = written[i]->contents(recording);
    contents.datum = results[i];
    written[i]->replace(recording, std::move(contents));
  }
}

bool is_barrier(const Op& op) { return dynamic_cast<const Barrier*>(&op) != nullptr; }

}  // namespace lazuli::graph
