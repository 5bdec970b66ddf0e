// The current value of one storage. Tensors are views of a cell, and a write gives the cell a new value.
//
// The value keeps the shape and layout of the last write that covered the storage, so a tensor that is read
// as it was written costs no operation. A cell that was never written reads as zeros.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "graph/device.h"
#include "graph/view.h"

namespace lazuli::graph {

class Cell {
 public:
  struct Contents {
    DatumRef datum;  // Null before the first write.
    std::shared_ptr<const Layout> layout;
    // The datum's dtype, if it is not the layout's. See narrowing.h.
    std::optional<hlo::DType> narrowed;

    hlo::Type stored_type() const { return {narrowed.value_or(layout->type.dtype), layout->type.dims}; }
  };

  Cell(Device& device, int64_t bytes);

  Device& device() const { return device_; }

  // Distinct cells have disjoint ranges [address, address + bytes). Nothing is mapped there.
  uint64_t address() const { return address_; }

  // Whether the view reaches every byte of the storage once.
  bool is_covered_by(const View& view) const;

  // Throws if the view reaches past the storage's end, as it may once the storage has been shrunk.
  void check_holds(const View& view) const;

  // The rest need the device's lock, which a Recording holds.
  const Contents& contents(Device::Recording& /*recording*/) const { return contents_; }
  DatumRef read(Device::Recording& recording, const View& view) const;
  void write(Device::Recording& recording, const View& view, DatumRef value);

  // Both replace the whole value; where it is shorter than the storage, zeros follow. The first narrows the
  // value if the settings say so.
  void assign(Device::Recording& recording, Contents contents);
  void replace(Device::Recording& recording, Contents contents);

  // Takes as many of the other's bytes as fit.
  void copy_from(Device::Recording& recording, const Cell& other);

 private:
  void write_bytes(Device::Recording& recording, const View& view, DatumRef value);
  void write_part(Device::Recording& recording, const View& view, DatumRef value);

  Device& device_;
  const int64_t bytes_;
  const uint64_t address_;
  Contents contents_;
};

}  // namespace lazuli::graph
