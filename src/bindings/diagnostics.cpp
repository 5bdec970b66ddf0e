// Notices for the user, and the timeline.
#include "tape/diagnostics.h"

#include <pybind11/stl.h>

#include <tuple>

#include "base/timeline.h"
#include "bindings/topics.h"
#include "runtime/profile.h"

namespace lazuli::bindings {
namespace {

namespace diagnostics = tape::diagnostics;

// Never released, since the interpreter may be gone by then.
py::handle python_hear, python_locate, python_name_module;

void hear(diagnostics::Topic topic, const std::string& text) {
  const py::gil_scoped_acquire gil;
  python_hear(static_cast<int>(topic), py::bytes(text));
}

tape::Origin locate() {
  const py::gil_scoped_acquire gil;
  const auto [scope, function, file, line] =
      python_locate().cast<std::tuple<std::string, std::string, std::string, int64_t>>();
  return {scope, function, file, line};
}

std::string name_module() {
  const py::gil_scoped_acquire gil;
  return python_name_module().cast<std::string>();
}

py::tuple take_device_work(bool stops_plugin) {
  runtime::profile::Taken taken;
  {
    const py::gil_scoped_release unlocked;
    taken = runtime::profile::take(stops_plugin);
  }
  diagnostics::deliver();
  py::list work;
  for (const auto& [run, op, origin] : taken.work) {
    const tape::Origin from = origin ? *origin : tape::Origin{};
    work.append(py::make_tuple(op, run.instruction, from.module, run.place, run.start, run.length,
                               from.thread, from.time));
  }
  return py::make_tuple(work, taken.dropped, py::bytes(taken.xspace));
}

auto take_timeline() {
  const auto [events, dropped] = timeline::take();
  std::vector<std::tuple<std::string, int64_t, int64_t, int64_t>> spans;
  for (const timeline::Event& event : events)
    spans.emplace_back(event.name, event.thread, event.start, event.length);
  return std::pair(spans, dropped);
}

}  // namespace

void bind_diagnostics(py::module_& module) {
  module.def("set_listener", [](py::function on_notice, py::function find_origin, py::function find_module) {
    python_name_module = find_module.release();
    python_hear = on_notice.release();
    python_locate = find_origin.release();
    diagnostics::set_listener({hear, locate, name_module});
  });
  module.def("set_timeline", [](bool enabled) { timeline::enabled = enabled; });
  module.def("take_timeline", take_timeline);
  module.def("take_device_work", take_device_work);
}

}  // namespace lazuli::bindings
