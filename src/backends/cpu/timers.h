// The CPU plugin has no profiler. So a program that is profiled is compiled once more from its optimized
// form, with a call before and after each instruction. Its fusions and kernels stay as they were.
#pragma once

#include <string>
#include <string_view>

namespace lazuli::cpu {

// The first gives the time. The second takes that, and has the instruction's name as its attribute `name`.
constexpr std::string_view kStartTimerTarget = "lazuli_start_timer", kStopTimerTarget = "lazuli_stop_timer";

// Of a serialized xla.HloModuleProto.
std::string with_timers(std::string_view module);

}  // namespace lazuli::cpu
