// A plugin's own profiler, through PJRT's extension for that.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "pjrt/plugin.h"

namespace lazuli::pjrt {

// One run of an instruction of an optimized program. Times are nanoseconds since the epoch.
struct InstructionRun {
  std::string instruction;
  std::string place;  // The device, and its stream if it has several.
  int64_t start;
  int64_t length;
};

class Profiler {
 public:
  // Null if the plugin has none.
  static std::unique_ptr<Profiler> start(const Plugin& plugin);

  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;
  ~Profiler();

  // A serialized XSpace with the devices' planes.
  std::string finish();

  struct Api;

 private:
  Profiler(const Api& api, void* handle) : api_(api), handle_(handle) {}

  const Api& api_;
  void* handle_;
};

std::vector<InstructionRun> instruction_runs_in(std::string_view xspace);

}  // namespace lazuli::pjrt
