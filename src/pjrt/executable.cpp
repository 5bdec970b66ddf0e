#include "pjrt/executable.h"

#include <utility>

namespace lazuli::pjrt {

Executable::~Executable() { LAZULI_PJRT_RELEASE(plugin_, LoadedExecutable_Destroy, .executable = handle_); }

std::optional<int64_t> Executable::allocated_bytes() const {
  try {
    const std::shared_ptr<PJRT_Executable> executable(
        LAZULI_PJRT_CALL(plugin_, LoadedExecutable_GetExecutable, .loaded_executable = handle_).executable,
        [this](PJRT_Executable* owned) {
          LAZULI_PJRT_RELEASE(plugin_, Executable_Destroy, .executable = owned);
        });
    const auto stats =
        LAZULI_PJRT_CALL(plugin_, Executable_GetCompiledMemoryStats, .executable = executable.get());
    return stats.temp_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes;
  } catch (const Error&) {
    return std::nullopt;
  }
}

Execution Executable::execute(Device& device, std::span<PJRT_Buffer* const> inputs,
                              std::span<const int64_t> output_bytes, std::function<void()> on_finish) const {
  std::vector<PJRT_Buffer*> outputs(output_bytes.size());
  PJRT_Buffer* const* input_list = inputs.data();
  PJRT_Buffer** output_list = outputs.data();
  PJRT_Event* finished = nullptr;
  PJRT_ExecuteOptions options{.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE};
  LAZULI_PJRT_CALL(plugin_, LoadedExecutable_Execute, .executable = handle_, .options = &options,
                   .argument_lists = &input_list, .num_devices = 1, .num_args = inputs.size(),
                   .output_lists = &output_list, .device_complete_events = &finished,
                   .execute_device = device.handle());
  Execution execution{.completion = plugin_.watch(finished, std::move(on_finish))};
  execution.outputs.reserve(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i)
    execution.outputs.emplace_back(device, outputs[i], output_bytes[i]);
  return execution;
}

}  // namespace lazuli::pjrt
