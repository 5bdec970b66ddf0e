#include "tape/history.h"

#include <algorithm>
#include <unordered_set>

#include "tape/cell.h"

namespace lazuli::tape {

std::vector<uint64_t> History::undo_from(int64_t position, uint32_t thread) {
  struct Candidate {
    const Overwrite* overwrite;
    DatumRef datum;
    bool is_lost;
  };
  std::vector<Candidate> candidates;
  std::unordered_set<const CellLink*> found;
  for (const Overwrite& overwrite : overwrites_) {
    DatumRef datum = overwrite.datum.lock();
    if (overwrite.position <= position || !datum || datum->loss || !found.insert(overwrite.link.get()).second)
      continue;
    const std::scoped_lock lock(overwrite.link->mutex);
    const Cell* const cell = overwrite.link->cell;
    if (cell == nullptr || cell->first_position_ > position || !cell->contents_.datum) continue;
    const Datum& now = *cell->contents_.datum;
    if (now.loss || (now.pending() && overwrite.thread == thread))
      candidates.push_back({&overwrite, std::move(datum), bool(now.loss)});
  }
  // Once one write of a step is undone, those that could still run go too, lest half an update be applied.
  if (std::ranges::none_of(candidates, &Candidate::is_lost)) return {};
  std::vector<uint64_t> addresses;
  for (auto& [overwrite, datum, is_lost] : candidates) {
    const std::scoped_lock lock(overwrite->link->mutex);
    if (Cell* const cell = overwrite->link->cell) {
      cell->contents_ = {std::move(datum), overwrite->layout, overwrite->narrowed};
      addresses.push_back(cell->address());
    }
  }
  return addresses;
}

void History::forget_expired() {
  std::erase_if(overwrites_, [](const Overwrite& overwrite) { return overwrite.datum.expired(); });
}

}  // namespace lazuli::tape
