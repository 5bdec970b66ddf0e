// A PJRT plugin that computes with the CPU's, and forgives as little as an accelerator's does. Each `wrap_`
// function replaces some entries of the CPU plugin's table.
#pragma once

#include <pjrt_c_api.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// For GetPjrtApi, and for the controls that tests reach through ctypes.
#define STRICT_EXPORT extern "C" [[gnu::visibility("default")]]

// Calls the CPU plugin's entry PJRT_<name>, which must succeed, and returns its argument struct.
#define STRICT_ASK(name, ...)            \
  strict::ask(strict::cpu().PJRT_##name, \
              PJRT_##name##_Args{.struct_size = PJRT_##name##_Args_STRUCT_SIZE, __VA_ARGS__})

namespace strict {

// The client's options of the same names. Any other goes to the CPU plugin.
struct Options {
  std::string platform_name = "strict";
  int64_t memory_limit = int64_t{4} << 30;  // Of each device, in bytes.
  int64_t event_delay_microseconds = 100;
  bool tpu_types = false;
};

const PJRT_Api& cpu();
const Options& options();

// errors.cpp

struct Failure {
  PJRT_Error_Code code;
  std::string message;
};

PJRT_Error* make_error(const std::optional<Failure>& failure);
std::optional<Failure> take_cpu_error(PJRT_Error* error);
// For a breach at which a real plugin would crash or corrupt memory.
[[noreturn]] void abort_because(std::string_view reason);
void wrap_errors(PJRT_Api& api);

template <typename Args>
Args ask(PJRT_Error* (*entry)(Args*), Args args) {
  if (const auto failure = take_cpu_error(entry(&args))) abort_because(failure->message);
  return args;
}

// events.cpp

// Takes over the CPU plugin's event, and gives one that completes later, on the plugin's own thread. A
// download's data arrives only then, by `deliver`.
PJRT_Event* late_event(PJRT_Event* cpu_event, std::function<void()> deliver = {});
void wrap_events(PJRT_Api& api);

// buffers.cpp

std::optional<Failure> lack_of_memory(PJRT_Device* device, int64_t bytes);
void note_new_buffer(PJRT_Buffer* buffer);
void note_if_donated(PJRT_Buffer* buffer);
void wrap_buffers(PJRT_Api& api);

// memory_kinds.cpp

// Whether each lies in the host's memory.
struct MemoryKinds {
  std::vector<bool> parameters, results;
};

// Leaves a text that the CPU's compiler takes.
MemoryKinds take_memory_kinds(std::string& program);
// Those of a program that was loaded from a cache are not known.
void note_memory_kinds(PJRT_LoadedExecutable* program, std::optional<MemoryKinds> kinds);
// After a run on one device.
void check_memory_kinds(PJRT_LoadedExecutable* program, std::span<PJRT_Buffer* const> arguments,
                        std::span<PJRT_Buffer* const> results);
void forget_memory_kind(PJRT_Buffer* buffer);

// profiler.cpp

// The only extension. With STRICT_PROFILER_FROM, it is that of the plugin at that path.
void wrap_profiler(PJRT_Api& api);

// programs.cpp

void wrap_programs(PJRT_Api& api);

// tpu_types.cpp

// The first operation of this StableHLO text whose types a TPU does not support.
std::optional<std::string> first_unfit_for_tpu(std::string_view program);

}  // namespace strict
