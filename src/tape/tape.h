// Operations that have been recorded and not yet run, in program order.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "tape/datum.h"
#include "tape/diagnostics.h"
#include "tape/op.h"

namespace lazuli::tape {

// The `first_` fields are places in the tape's flat arrays; the op knows the counts.
struct Record {
  OpRef op;
  size_t first_operand;
  size_t first_result;
  size_t first_scalar;
  int64_t position;  // Among all that the process has recorded.
  uint32_t thread;
  OriginRef origin;
};

class Tape {
 public:
  // That of the next record on any tape.
  static int64_t position();

  // Moves from `operands`. The span of results lasts until the next append.
  std::span<const DatumRef> append(OpRef op, std::span<DatumRef> operands,
                                   std::span<const int64_t> scalars = {});

  // Drops the records whose results nobody holds, and those that need a lost value; their results are lost
  // too.
  void prune();

  // Loses the results of the records that need a lost value.
  void spread_losses();

  // The records that are not symbolic.
  bool has_runnable() const;
  Tape take_runnable();

  // Cuts the tape into pieces that the compiler can take in time proportional to their length.
  std::vector<Tape> split() &&;

  // For running a tape record by record. Both leave records without an op behind, which nothing else takes.
  Tape take(size_t first, size_t end);
  void release(size_t index);

  // With another datum of the same value.
  void replace_operand(const Record& record, size_t position, DatumRef datum) {
    operands_[record.first_operand + position] = std::move(datum);
  }

  // Has the last record make this pending datum, which no other record does any longer.
  void adopt_result(DatumRef datum) { results_.back() = std::move(datum); }

  // Gives some records, in order, other ops, which take one scalar where the old ones took none.
  struct Substitute {
    size_t index;
    OpRef op;
    int64_t scalar;
  };
  void substitute(std::span<const Substitute> substitutes);

  bool empty() const { return records_.empty(); }
  const std::vector<Record>& records() const { return records_; }
  std::span<const int64_t> scalars() const { return scalars_; }
  std::span<const int64_t> scalars(const Record& record) const {
    return scalars().subspan(record.first_scalar, record.op->scalar_count);
  }
  std::span<const DatumRef> operands(const Record& record) const {
    return std::span(operands_).subspan(record.first_operand, record.op->operand_types.size());
  }
  std::span<const DatumRef> results(const Record& record) const {
    return std::span(results_).subspan(record.first_result, record.op->result_types.size());
  }
  bool is_symbolic(const Record& record) const { return results(record).front()->is_symbolic; }

  // Of the records to come.
  OriginRef origin;

 private:
  Tape with_as_much_room() const;
  void move_to(Tape& other, Record& record);
  void drop(Record& record);
  std::vector<size_t> find_cuts() const;

  std::vector<Record> records_;
  std::vector<DatumRef> operands_;
  std::vector<DatumRef> results_;
  std::vector<int64_t> scalars_;
  bool may_have_symbolic_ = false;
};

}  // namespace lazuli::tape
