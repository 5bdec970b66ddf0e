// A cell, and the device whose lock guards it.
#pragma once

#include "base/free_list.h"
#include "runtime/device.h"
#include "tape/cell.h"

namespace lazuli::runtime {

class DeviceCell final : public tape::Cell {
 public:
  DeviceCell(Device& device, int64_t bytes) : Cell(bytes), device_(device) {}

  static void* operator new(size_t /*bytes*/) { return FreeList<sizeof(DeviceCell)>::take(); }
  static void operator delete(void* cell) { FreeList<sizeof(DeviceCell)>::give(cell); }

  Device& device() const { return device_; }

 private:
  Device& device_;
};

}  // namespace lazuli::runtime
