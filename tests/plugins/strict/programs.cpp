// Compiling and running.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <span>
#include <utility>

#include "strict.h"

namespace strict {
namespace {

std::atomic<bool> fails_compiles = false;
std::mutex latest_mutex;
std::string latest_program;

PJRT_Error* compile(PJRT_Client_Compile_Args* args) {
  if (fails_compiles)
    return make_error(Failure{PJRT_Error_Code_UNAVAILABLE, "the compiler is out of service"});
  if (options().tpu_types) {
    if (const auto unfit = first_unfit_for_tpu({args->program->code, args->program->code_size}))
      return make_error(Failure{PJRT_Error_Code_UNIMPLEMENTED, "a TPU does not support " + *unfit});
  }
  std::string code(args->program->code, args->program->code_size);
  {
    const std::scoped_lock lock(latest_mutex);
    latest_program = code;
  }
  MemoryKinds kinds = take_memory_kinds(code);
  PJRT_Program program = *args->program;
  program.code = code.data();
  program.code_size = code.size();
  const PJRT_Program* const given = std::exchange(args->program, &program);
  PJRT_Error* const error = cpu().PJRT_Client_Compile(args);
  args->program = given;
  if (error == nullptr) note_memory_kinds(args->executable, std::move(kinds));
  return error;
}

PJRT_Error* destroy(PJRT_LoadedExecutable_Destroy_Args* args) {
  note_memory_kinds(args->executable, std::nullopt);
  return cpu().PJRT_LoadedExecutable_Destroy(args);
}

// A plugin that was built with a later header may use that header's fields, whatever `struct_size` says. So
// what follows a struct must be spare, and zero. That is the most that can be seen from here.
template <typename Args>
std::span<char> later_fields(Args* args) {
  constexpr size_t kLaterBytes = 32;
  const std::span fields(reinterpret_cast<char*>(args + 1), kLaterBytes);
  if (std::ranges::any_of(fields, [](char byte) { return byte != 0; }))
    abort_because("the caller left no room after a struct for the fields of later versions");
  return fields;
}

PJRT_Error* compiled_memory_stats(PJRT_Executable_GetCompiledMemoryStats_Args* args) {
  std::ranges::fill(later_fields(args), '\xff');
  return cpu().PJRT_Executable_GetCompiledMemoryStats(args);
}

struct Needs {
  int64_t bytes;  // On each device, beyond the arguments.
  size_t outputs;
};

Needs needs_of(PJRT_LoadedExecutable* loaded) {
  PJRT_Executable* const program =
      STRICT_ASK(LoadedExecutable_GetExecutable, .loaded_executable = loaded).executable;
  const auto stats = STRICT_ASK(Executable_GetCompiledMemoryStats, .executable = program);
  const size_t outputs = STRICT_ASK(Executable_NumOutputs, .executable = program).num_outputs;
  STRICT_ASK(Executable_Destroy, .executable = program);
  return {stats.temp_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes, outputs};
}

std::span<PJRT_Device* const> devices_of(const PJRT_LoadedExecutable_Execute_Args& args) {
  if (args.execute_device != nullptr) return {&args.execute_device, 1};
  const auto found = STRICT_ASK(LoadedExecutable_AddressableDevices, .executable = args.executable);
  return {found.addressable_devices, found.num_addressable_devices};
}

PJRT_Error* execute(PJRT_LoadedExecutable_Execute_Args* args) {
  later_fields(args->options);
  const Needs needs = needs_of(args->executable);
  for (PJRT_Device* const device : devices_of(*args)) {
    if (const auto lack = lack_of_memory(device, needs.bytes)) return make_error(lack);
  }
  if (PJRT_Error* const error = cpu().PJRT_LoadedExecutable_Execute(args)) return error;
  for (size_t device = 0; device < args->num_devices; ++device) {
    const std::span arguments(args->argument_lists[device], args->num_args);
    const std::span results(args->output_lists[device], needs.outputs);
    check_memory_kinds(args->executable, arguments, results);
    std::ranges::for_each(arguments, note_if_donated);
    std::ranges::for_each(results, note_new_buffer);
    if (args->device_complete_events != nullptr)
      args->device_complete_events[device] = late_event(args->device_complete_events[device]);
  }
  return nullptr;
}

}  // namespace

void wrap_programs(PJRT_Api& api) {
  api.PJRT_Client_Compile = compile;
  api.PJRT_Executable_GetCompiledMemoryStats = compiled_memory_stats;
  api.PJRT_LoadedExecutable_Destroy = destroy;
  api.PJRT_LoadedExecutable_Execute = execute;
}

// While this is set, every compile fails, as on a full disk.
STRICT_EXPORT void strict_fail_compiles(bool fails) { fails_compiles = fails; }

// The text that was compiled last. It lasts until the next compile.
STRICT_EXPORT const char* strict_latest_program() { return latest_program.c_str(); }

}  // namespace strict
