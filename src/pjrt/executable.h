// A compiled program.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "pjrt/device.h"

namespace lazuli::pjrt {

struct Execution {
  std::vector<Buffer> outputs;  // Of each device in turn.
  std::shared_ptr<const Completion> completion;
};

// Of a program's result, on one device.
struct ResultSize {
  int64_t bytes;
  bool is_on_host = false;
};

// In bytes on one device.
struct MemoryNeeds {
  int64_t arguments = 0;
  int64_t outputs = 0;
  int64_t temporaries = 0;
  int64_t aliased = 0;  // Of the outputs, what takes an argument's memory.
  int64_t on_host = 0;  // Beside all those.

  int64_t allocated() const { return temporaries + outputs - aliased; }
};

// What the methods of these names give, for a program that may be loaded on no device.
std::optional<MemoryNeeds> memory_needs(const Plugin& plugin, PJRT_Executable* executable);
std::string optimized_module(const Plugin& plugin, PJRT_Executable* executable);

class Executable {
 public:
  Executable(const Plugin& plugin, PJRT_LoadedExecutable* handle) : plugin_(plugin), handle_(handle) {}
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;
  ~Executable();

  // Not every plugin tells.
  std::optional<MemoryNeeds> memory_needs() const;

  // What `Client::load` takes.
  std::string serialize() const;

  // A serialized xla.HloModuleProto, after partitioning and all other passes.
  std::string optimized_module() const;

  // Starts a run, and returns without waiting for it. `devices` are those that it was compiled for, or else
  // any one. `inputs` are those of each device in turn.
  Execution execute(std::span<Device* const> devices, std::span<PJRT_Buffer* const> inputs,
                    std::span<const ResultSize> results, std::function<void()> on_finish) const;

 private:
  std::shared_ptr<PJRT_Executable> unloaded() const;

  const Plugin& plugin_;
  PJRT_LoadedExecutable* handle_;
};

}  // namespace lazuli::pjrt
