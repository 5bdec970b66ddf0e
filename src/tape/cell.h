// The current value of one storage. Tensors are views of a cell, and a write gives the cell a new value.
//
// The value keeps the shape and layout of the last write that covered the storage, so a tensor that is read
// as it was written costs no operation. A cell that was never written reads as zeros.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "tape/recording.h"
#include "tape/view.h"

namespace lazuli::tape {

class Cell {
 public:
  struct Contents {
    DatumRef datum;  // Null before the first write.
    std::shared_ptr<const Layout> layout;
    // The datum's dtype, if it is not the layout's. See narrowing.h.
    std::optional<hlo::DType> narrowed;

    hlo::Type stored_type() const { return {narrowed.value_or(layout->type.dtype), layout->type.dims}; }
  };

  explicit Cell(int64_t bytes);
  Cell(const Cell&) = delete;
  Cell& operator=(const Cell&) = delete;
  ~Cell();

  // Distinct cells have disjoint ranges [address, address + bytes). Nothing is mapped there.
  uint64_t address() const { return address_; }

  // That of the next cell to be made. Those made before have lower ones.
  static uint64_t next_address();

  // Whether the view reaches every byte of the storage once.
  bool is_covered_by(const View& view) const;

  // Throws if the view reaches past the storage's end, as it may once the storage has been shrunk.
  void check_holds(const View& view) const;

  // The rest need the device's lock, which a Recording holds.
  const Contents& contents(Recording& recording) const;
  DatumRef read(Recording& recording, const View& view) const;
  // A layout that may well be the view's saves making one.
  void write(Recording& recording, const View& view, DatumRef value,
             const std::shared_ptr<const Layout>& likely = nullptr);

  // All three replace the whole value; where it is shorter than the storage, zeros follow. The first two keep
  // the storage's sharding and refuse to put a lost value over a good one, and the first also narrows the
  // value if the settings say so.
  void assign(Recording& recording, Contents contents);
  void store(Recording& recording, Contents contents);
  void replace(Recording& recording, Contents contents);

  // Takes as many of the other's bytes as fit.
  void copy_from(Recording& recording, const Cell& other);

  // Throws in a trace that is younger than the cell.
  void check_writable() const;

  // Forgets the value, and keeps the sharding.
  void become_placeholder(Recording& recording, const View& view);

  // A view of the whole storage gives it its layout and the sharding. For any other, the sharding holds for
  // reads through that very view. Marking is what the user asked for, and setting what a tensor inherits.
  void mark_sharding(Recording& recording, const View& view, const hlo::ShardingRef& sharding);
  void set_sharding(Recording& recording, const View& view, const hlo::ShardingRef& sharding);
  void clear_sharding(Recording& recording);
  hlo::ShardingRef sharding_of(Recording& recording, const View& view) const;
  bool is_marked(Recording& /*recording*/, const View& view) const { return is_marked_ || mark_of(view); }

 private:
  friend class History;
  friend class Watch;
  using MarkedView = std::pair<Hash, hlo::ShardingRef>;

  const std::shared_ptr<CellLink>& link() const;
  void keep_for_dry_run();
  void keep_in_history(Recording& recording);
  hlo::ShardingRef mark_of(const View& view) const;
  DatumRef read_unmarked(Recording& recording, const View& view) const;
  void write_bytes(Recording& recording, const View& view, DatumRef value);
  void write_part(Recording& recording, const View& view, DatumRef value);

  const int64_t bytes_;
  const uint64_t address_;
  const int64_t first_position_;  // The tape's, when the cell was made.
  Contents contents_;
  bool is_marked_ = false;
  std::vector<MarkedView> marked_views_;
  bool is_kept_ = false;                    // Whether a dry run has the state to put back.
  mutable std::shared_ptr<CellLink> link_;  // Made on demand, for what may outlive the cell.
};

}  // namespace lazuli::tape
