// Operations that have been recorded and not yet run, in program order.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "graph/op.h"

namespace lazuli::graph {

// Positions are in the tape's flat arrays; the op knows the counts.
struct Record {
  std::shared_ptr<const Op> op;
  size_t first_operand;
  size_t first_result;
  size_t first_scalar;
};

class Tape {
 public:
  // Moves from `operands`. The span of results lasts until the next append.
  std::span<const DatumRef> append(std::shared_ptr<const Op> op, std::span<DatumRef> operands,
                                   std::span<const int64_t> scalars = {});

  // Drops the records whose results nobody holds, and those that need a lost value; their results are lost
  // too.
  void prune();

  // Loses the results of the records that `failed` picks.
  void lose(const std::function<bool(const Op&)>& failed, const std::shared_ptr<const Error>& loss);

  // Cuts the tape into pieces that the compiler can take in time proportional to their length.
  std::vector<Tape> split() &&;

  bool empty() const { return records_.empty(); }
  const std::vector<Record>& records() const { return records_; }
  std::span<const int64_t> scalars() const { return scalars_; }
  std::span<const DatumRef> operands(const Record& record) const {
    return std::span(operands_).subspan(record.first_operand, record.op->operand_types.size());
  }
  std::span<const DatumRef> results(const Record& record) const {
    return std::span(results_).subspan(record.first_result, record.op->result_types.size());
  }

 private:
  void move_to(Tape& other, Record& record);
  void drop(Record& record);
  std::vector<size_t> find_cuts() const;

  std::vector<Record> records_;
  std::vector<DatumRef> operands_;
  std::vector<DatumRef> results_;
  std::vector<int64_t> scalars_;
};

}  // namespace lazuli::graph
