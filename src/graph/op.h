// What a tape records: operations, and the immutable data that flows between them.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/hash.h"
#include "hlo/builder.h"
#include "pjrt/device.h"

namespace lazuli::graph {

// An operator together with its attributes and its operands' types. Many records share one.
class Op {
 public:
  virtual ~Op() = default;

  // `scalars` are 0-d int64 values: host numbers that may change without changing the program. May be
  // called on any thread.
  virtual hlo::Values lower(const hlo::Values& operands, const hlo::Values& scalars) const = 0;

  std::string name;
  // Two ops with one fingerprint must lower alike.
  Hash fingerprint;
  std::vector<hlo::Type> operand_types;
  std::vector<hlo::Type> result_types;
  size_t scalar_count = 0;
};

// An array's value: pending on a tape, then either in a buffer or lost.
//
// Reference counts are the liveness analysis. A result that only its tape holds is not an output, and an
// input that only the tape holds can be donated. Data never point to one another, so freeing never recurses.
// All fields belong to the device's lock.
struct Datum {
  pjrt::Buffer buffer;
  std::shared_ptr<const Error> loss;

  // The number of the execution that makes the buffer; 0 for an upload.
  int64_t execution = 0;
  // The cell in which it last replaced a value or was replaced. An output takes the memory of the input with
  // its lineage, which makes an in-place write in-place for XLA too.
  uint64_t lineage = 0;

  // Identifies a pending value that follows from constants and host scalars alone.
  std::optional<Hash> recipe;

  // Scratch space for numbering a tape.
  int32_t number = -1;
  int32_t uses = 0;

  bool pending() const { return !buffer && !loss; }
};

using DatumRef = std::shared_ptr<Datum>;

}  // namespace lazuli::graph
