// A compiled program.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "pjrt/device.h"

namespace lazuli::pjrt {

struct Execution {
  std::vector<Buffer> outputs;
  std::shared_ptr<const Completion> completion;
};

class Executable {
 public:
  Executable(const Plugin& plugin, PJRT_LoadedExecutable* handle) : plugin_(plugin), handle_(handle) {}
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;
  ~Executable();

  // What a run allocates: its temporaries, and the outputs that do not reuse an input. Not every plugin
  // tells.
  std::optional<int64_t> allocated_bytes() const;

  // Starts a run, and returns without waiting for it. `output_bytes` has the size of each output.
  Execution execute(Device& device, std::span<PJRT_Buffer* const> inputs,
                    std::span<const int64_t> output_bytes, std::function<void()> on_finish) const;

 private:
  const Plugin& plugin_;
  PJRT_LoadedExecutable* handle_;
};

}  // namespace lazuli::pjrt
