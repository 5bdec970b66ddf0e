// The immutable data that flows between operations.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "base/error.h"
#include "base/hash.h"
#include "hlo/sharding.h"
#include "pjrt/device.h"
#include "tape/padding.h"

namespace lazuli::tape {

// A value in host memory that no buffer holds yet. It counts as the device's memory.
class HostArray {
 public:
  HostArray(pjrt::Device& owner, int64_t bytes) : owner_(owner), bytes_(bytes) { owner.count(bytes); }
  HostArray(const HostArray&) = delete;
  HostArray& operator=(const HostArray&) = delete;
  virtual ~HostArray() { owner_.count(-bytes_); }

  // The elements in row-major order, in place if they lie so.
  virtual std::shared_ptr<const void> rows() const = 0;

  // Whether nothing else reads the memory, so that it may be overwritten once this is gone.
  virtual bool owns_memory() const = 0;

 private:
  pjrt::Device& owner_;
  int64_t bytes_;
};

// An array's value: pending on a tape, then in buffers, on the host or lost.
//
// Reference counts are the liveness analysis. A result that only its tape holds is not an output, and an
// input that only the tape holds can be donated. Data do not point to those that they come from, so freeing a
// chain does not recurse. All fields belong to the device's lock, but a buffer, once it is there, never
// changes.
struct Datum {
  pjrt::Buffer buffer;
  std::vector<pjrt::Buffer> other_buffers;  // Under SPMD, those of the devices after the first.
  std::shared_ptr<const HostArray> host;
  std::shared_ptr<const Error> loss;

  // How the buffers share the value. Of a pending datum, how they must.
  hlo::ShardingRef sharding;

  // That of the buffers, taken together. A program that wants another gets one of the copies.
  PaddingRef padding;
  std::vector<std::shared_ptr<Datum>> copies;
  // The axes that the user has said will vary.
  std::vector<Buckets> buckets;

  // The number of the execution that makes the buffer; 0 for an upload.
  int64_t execution = 0;
  int32_t output = 0;  // Its position among that one's.
  // The cell in which it last replaced a value or was replaced. An output takes the memory of the input with
  // its lineage, which makes an in-place write in-place for XLA too.
  uint64_t lineage = 0;

  // Identifies a pending value that follows from constants and host scalars alone.
  std::optional<Hash> recipe;

  // Scratch space for numbering a tape.
  int32_t number = -1;
  int32_t uses = 0;
  bool is_output = false;

  // Its buffer is another library's memory, and so is never donated.
  bool is_borrowed = false;

  // Its buffers are, or will be, in the host's memory, if the target has such. See offloading.h.
  bool is_offloaded = false;

  // A placeholder has a type and no value. What depends on one is symbolic too, and stays pending for ever.
  bool is_placeholder = false;
  bool is_symbolic = false;

  bool pending() const { return !buffer && !host && !loss; }
};

using DatumRef = std::shared_ptr<Datum>;

[[noreturn]] inline void raise_loss(const Datum& datum) {
  fail(datum.loss->kind(), "this tensor's value was lost to an earlier error: {}", datum.loss->what());
}

inline DatumRef make_placeholder() {
  auto datum = std::make_shared<Datum>();
  datum->is_placeholder = datum->is_symbolic = true;
  return datum;
}

// A datum does not know its type.
struct TypedDatum {
  DatumRef datum;
  hlo::Type type;
};

}  // namespace lazuli::tape
