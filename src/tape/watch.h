// Notes what a step does to a device's cells, so that it can be done again without the step's code. The
// device's lock guards it.
#pragma once

#include <unordered_set>
#include <vector>

#include "tape/cell.h"

namespace lazuli::tape {

class Watch {
 public:
  struct Touched {
    std::shared_ptr<CellLink> link;
    uint64_t address;
    Cell::Contents before;
  };

  static void note(Recording& recording, const Cell& cell) {
    if (Watch* const watch = recording.watch()) [[unlikely]] {
      if (watch->seen_.insert(cell.address()).second)
        watch->touched.push_back({cell.link(), cell.address(), cell.contents_});
    }
  }

  bool is_older(const Touched& cell) const { return cell.address < first_address_; }

  void refuse(const char* why) { refusal = refusal != nullptr ? refusal : why; }

  const int64_t start = Tape::position();
  std::vector<Touched> touched;  // In the order in which they were first read or written.
  Hasher uploads;
  const char* refusal = nullptr;  // Why the step cannot be done again so.

 private:
  const uint64_t first_address_ = Cell::next_address();
  std::unordered_set<uint64_t> seen_;
};

}  // namespace lazuli::tape
