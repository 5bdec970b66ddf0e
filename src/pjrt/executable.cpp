#include "pjrt/executable.h"

#include <mutex>
#include <string_view>
#include <utility>

#include "base/protobuf.h"

namespace lazuli::pjrt {
namespace {

// Finishes once all the events have, with the first error among them.
std::shared_ptr<const Completion> watch_all(const Plugin& plugin, std::span<PJRT_Event* const> events,
                                            std::function<void()> on_finish) {
  struct Join {
    std::function<void()> on_finish;
    size_t waiting;
    std::mutex mutex;
    std::optional<Error> error;
    Completion completion;
  };
  const auto join = std::make_shared<Join>(std::move(on_finish), events.size());
  for (PJRT_Event* const event : events) {
    plugin.when_ready(event, [join](std::optional<Error> error) {
      if (const std::scoped_lock lock(join->mutex); --join->waiting > 0) {
        if (!join->error) join->error = std::move(error);
        return;
      }
      if (join->on_finish) join->on_finish();
      join->completion.finish(join->error ? join->error : error);
    });
  }
  return {join, &join->completion};
}

}  // namespace

Executable::~Executable() { LAZULI_PJRT_RELEASE(plugin_, LoadedExecutable_Destroy, .executable = handle_); }

std::shared_ptr<PJRT_Executable> Executable::unloaded() const {
  return {LAZULI_PJRT_CALL(plugin_, LoadedExecutable_GetExecutable, .loaded_executable = handle_).executable,
          [this](PJRT_Executable* owned) {
            LAZULI_PJRT_RELEASE(plugin_, Executable_Destroy, .executable = owned);
          }};
}

std::optional<MemoryNeeds> Executable::memory_needs() const {
  try {
    return pjrt::memory_needs(plugin_, unloaded().get());
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::optional<MemoryNeeds> memory_needs(const Plugin& plugin, PJRT_Executable* executable) {
  try {
    const auto stats = LAZULI_PJRT_CALL(plugin, Executable_GetCompiledMemoryStats, .executable = executable);
    return MemoryNeeds{stats.argument_size_in_bytes, stats.output_size_in_bytes, stats.temp_size_in_bytes,
                       stats.alias_size_in_bytes,
                       stats.host_argument_size_in_bytes + stats.host_output_size_in_bytes +
                           stats.host_temp_size_in_bytes - stats.host_alias_size_in_bytes};
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::string Executable::serialize() const {
  const auto executable = unloaded();
  const auto made = LAZULI_PJRT_CALL(plugin_, Executable_Serialize, .executable = executable.get());
  const std::shared_ptr<PJRT_SerializedExecutable> owner(made.serialized_executable,
                                                         made.serialized_executable_deleter);
  return {made.serialized_bytes, made.serialized_bytes_size};
}

std::string Executable::optimized_module() const { return pjrt::optimized_module(plugin_, unloaded().get()); }

std::string optimized_module(const Plugin& plugin, PJRT_Executable* executable) {
  // The first call gives the size.
  Padded<PJRT_Program> padded{{.struct_size = PJRT_Program_STRUCT_SIZE}};
  PJRT_Program& program = padded.fields;
  LAZULI_PJRT_CALL(plugin, Executable_OptimizedProgram, .executable = executable, .program = &program);
  std::string code(program.code_size, '\0');
  program.code = code.data();
  LAZULI_PJRT_CALL(plugin, Executable_OptimizedProgram, .executable = executable, .program = &program);
  const std::string_view format(program.format, program.format_size);
  if (format == "hlo") return code;
  require(format == "hlo_with_config", "the PJRT plugin describes its programs in the unknown format '{}'",
          format);
  constexpr int kModule = 1;  // Of xla.HloModuleProtoWithConfig.
  return std::string(protobuf::Message(code).text(kModule));
}

Execution Executable::execute(std::span<Device* const> devices, std::span<PJRT_Buffer* const> inputs,
                              std::span<const ResultSize> results, std::function<void()> on_finish) const {
  const size_t input_count = inputs.size() / devices.size(), output_count = results.size();
  std::vector<PJRT_Buffer*> outputs(output_count * devices.size());
  std::vector<PJRT_Buffer* const*> input_lists;
  std::vector<PJRT_Buffer**> output_lists;
  for (size_t i = 0; i < devices.size(); ++i) {
    input_lists.push_back(inputs.data() + i * input_count);
    output_lists.push_back(outputs.data() + i * output_count);
  }
  std::vector<PJRT_Event*> finished(devices.size());
  Padded<PJRT_ExecuteOptions> options{{.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE}};
  LAZULI_PJRT_CALL(plugin_, LoadedExecutable_Execute, .executable = handle_, .options = &options.fields,
                   .argument_lists = input_lists.data(), .num_devices = devices.size(),
                   .num_args = input_count, .output_lists = output_lists.data(),
                   .device_complete_events = finished.data(),
                   .execute_device = devices.size() == 1 ? devices[0]->handle() : nullptr);
  Execution execution{.completion = watch_all(plugin_, finished, std::move(on_finish))};
  execution.outputs.reserve(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    const auto [bytes, is_on_host] = results[i % output_count];
    execution.outputs.emplace_back(*devices[i / output_count], outputs[i], bytes, /*is_counted=*/!is_on_host);
  }
  return execution;
}

}  // namespace lazuli::pjrt
