// Devices, step markers and the compiler.
#include "runtime/runtime.h"

#include <ATen/Context.h>
#include <pybind11/stl.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "aten/device.h"
#include "bindings/topics.h"

namespace lazuli::bindings {
namespace {

using runtime::Runtime;

// Every device is served even if one fails, and then the first failure is raised.
void for_each_device(const std::function<void(runtime::Device&)>& action) {
  if (Runtime::if_started() == nullptr) return;
  std::optional<Error> first_error;
  for (runtime::Device& device : Runtime::get().devices()) {
    try {
      action(device);
    } catch (const Error& error) {
      if (!first_error) first_error = error;
    }
  }
  if (first_error) throw Error(*first_error);
}

void flush(runtime::Cause cause) {
  for_each_device([cause](runtime::Device& device) { device.flush(cause); });
}

std::optional<std::string> last_flushed() {
  if (Runtime::if_started() == nullptr) return std::nullopt;
  std::string keys;
  for (runtime::Device& device : Runtime::get().devices()) {
    if (const auto key = device.last_flushed()) keys += fmt::format("{:016x}{:016x}", key->high, key->low);
  }
  return keys.empty() ? std::nullopt : std::optional(keys);
}

std::tuple<int64_t, int64_t, int64_t> memory_use(int64_t index) {
  const pjrt::MemoryUse use = Runtime::get().device(index).hardware().memory_use();
  return {use.bytes, use.peak_bytes, Runtime::get().memory_limit()};
}

}  // namespace

void bind_runtime(py::module_& module) {
  runtime::Device::must_repeat = [] { return at::globalContext().deterministicAlgorithms(); };
  module.def("started_device_type", []() -> std::optional<std::string> {
    if (const Runtime* runtime = Runtime::if_started()) return runtime->platform().device_type;
    return std::nullopt;
  });
  module.def("device_count", [] { return Runtime::get().device_count(); }, WithoutGil());
  module.def("check_device", [](int64_t index) { Runtime::get().device(index); }, WithoutGil());
  module.def(
      "device_kind", [](int64_t index) { return Runtime::get().device(index).hardware().kind(); },
      WithoutGil());
  module.def("memory_use", memory_use, WithoutGil());
  module.def("current_device", [] { return int64_t{aten::current_device_index()}; });
  module.def("set_default_device", aten::set_default_device, WithoutGil());

  module.def("flush", [] { flush(runtime::Cause::kAsked); }, WithoutGil());
  module.def("flush_compiled", [] { flush(runtime::Cause::kAskedForProgram); }, WithoutGil());
  module.def("end_unmarked_step",
             [](bool has_ended) { runtime::Device::has_unmarked_step_ended = has_ended; });
  module.def("in_step", [] { return runtime::Device::in_step; });
  module.def("set_in_step", [](bool is_inside) { runtime::Device::in_step = is_inside; });
  module.def("is_eager", [] { return runtime::Device::is_eager.load(); });
  module.def("set_eager", [](bool enabled) { runtime::Device::is_eager = enabled; });
  module.def("settle", [] { for_each_device(&runtime::Device::settle); }, WithoutGil());
  module.def("forbid_flush", runtime::Device::forbid_flush);
  module.def("wait", [] { for_each_device(&runtime::Device::wait); }, WithoutGil());
  module.def("wait_for_device", [](int64_t index) { Runtime::get().device(index).wait(); }, WithoutGil());
  module.def("last_flushed", last_flushed, WithoutGil());

  module.def(
      "set_compile_options",
      [](const pjrt::Options& options) { Runtime::get().compiler().set_options(options); }, WithoutGil());
  module.def(
      "open_disk_cache",
      [] {
        if (Runtime::if_started() != nullptr) Runtime::get().compiler().open_disk_cache();
      },
      WithoutGil());
  module.def(
      "cached_programs",
      [] { return Runtime::if_started() != nullptr ? Runtime::get().compiler().cached_programs() : 0; },
      WithoutGil());
}

}  // namespace lazuli::bindings
