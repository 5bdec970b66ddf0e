// The values that cells had before the writes that have not run yet.
//
// A program that is refused has not touched its inputs, so the weights that it would have updated need not be
// lost with it. The history holds no value itself, which would keep that from being donated: an old value
// lasts as long as the records that read it.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "tape/datum.h"
#include "tape/view.h"

namespace lazuli::tape {

class Cell;

// A cell is destroyed without the device's lock, so this has one of its own.
struct CellLink {
  std::mutex mutex;
  Cell* cell = nullptr;
};

class History {
 public:
  struct Overwrite {
    std::shared_ptr<CellLink> link;
    int64_t position;  // The tape's, and so beyond that of the record whose result was written.
    uint32_t thread;
    std::weak_ptr<Datum> datum;
    std::shared_ptr<const Layout> layout;
    std::optional<hlo::DType> narrowed;
  };

  void add(Overwrite overwrite) { overwrites_.push_back(std::move(overwrite)); }

  // Makes it as if the record at `position` had raised its error at once, where that saves a value: the cells
  // that are older get their values back. Losses must have been spread. Returns those cells' addresses.
  std::vector<uint64_t> undo_from(int64_t position, uint32_t thread);

  void clear() { overwrites_.clear(); }
  void forget_expired();

 private:
  std::vector<Overwrite> overwrites_;
};

}  // namespace lazuli::tape
