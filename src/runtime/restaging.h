// Changes a value's padding by way of the host. Doing it on the device would take a compile for each size.
#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "runtime/transfer.h"

namespace lazuli::runtime {

// The new padding holds NaN, or -1, so that a result that depended on it could not pass for right.
Rows repadded(Rows rows, const hlo::Type& type, const tape::PaddingRef& from, const tape::PaddingRef& to);

// The datum itself, or an earlier copy of it, if that has this padding. Otherwise null.
tape::Datum* with_padding(tape::Datum& datum, const tape::PaddingRef& padding);

// A copy with the datum's origin and sharding, on the host. `rows` have this padding.
tape::DatumRef copy_on_host(pjrt::Device& owner, const tape::Datum& datum, const Rows& rows,
                            const hlo::Type& type, const tape::PaddingRef& padding);

// The datum keeps the copy, so that a value that many steps read travels once.
tape::Datum& keep_copy(tape::Datum& datum, tape::DatumRef copy);

// Copies from the device, which nothing waits for under the device's lock.
class Downloads {
 public:
  // Begins the copy if it has not. Returns what to wait for, or null.
  std::shared_ptr<const Completion> start(const tape::Datum& datum);

  // Once nothing is to be waited for. The rows have the datum's own padding. It throws what a copy failed
  // with.
  Rows take(const tape::Datum& datum, const hlo::Type& type);

 private:
  std::unordered_map<const tape::Datum*, std::vector<pjrt::HostCopy>> copies_;
};

}  // namespace lazuli::runtime
