// Dry runs, compiling for devices that are absent, and reading the result.
#include <pybind11/stl.h>

#include <deque>
#include <memory>
#include <numeric>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "backends/selection.h"
#include "base/background.h"
#include "base/protobuf.h"
#include "bindings/topics.h"
#include "compile/program_text.h"
#include "pjrt/topology.h"
#include "runtime/runtime.h"
#include "tape/dry_run.h"

namespace lazuli::bindings {
namespace {

using runtime::Runtime;
using tape::DryRun;

DryRun& running_dry_run() {
  require(DryRun::current() != nullptr, "this thread is in no dry run");
  return *DryRun::current();
}

void end_dry_run() {
  std::unique_ptr<DryRun> ended;
  std::deque<runtime::Device::Recording> locks;
  if (Runtime* const started = Runtime::if_started()) {
    for (runtime::Device& device : started->devices()) locks.emplace_back(device);
  }
  // What an exception left on the tapes must never run.
  for (auto& recording : locks) {
    recording.tape().prune();
    running_dry_run().flush(recording.tape(), recording.fleet().size);
  }
  ended = DryRun::end();
}

auto lower_for(DryRun::Program program, const std::string& platform, const std::string& model) {
  const auto backend = backends::backend_for(platform, model);
  program.graph.target = backend->target();
  const compile::Lowered lowered = compile::lower(program.graph, *backend);
  pjrt::Options options = compile::with_defaults(Runtime::get().compiler().overrides(),
                                                 compile::fitted_to_xla_flags(backend->compile_options()));
  lowered.rewrites->fit_options(options);
  std::vector<bool> open_results;
  open_results.reserve(lowered.result_shardings.size());
  for (const hlo::ShardingRef& sharding : lowered.result_shardings) open_results.push_back(!sharding);
  return std::tuple(lowered.text, open_results, options);
}

pjrt::Compiled compile_here(DryRun::Program program) {
  const compile::Compiler& compiler = Runtime::get().compiler();
  program.graph.target = compiler.codegen().target();
  const auto executable = compiler.compile_aside(program.graph);
  return {executable->memory_needs(), executable->optimized_module()};
}

void bind_dry_runs(py::module_& module) {
  module.def("begin_dry_run", DryRun::begin);
  module.def("end_dry_run", end_dry_run);
  module.def("in_dry_run", [] { return DryRun::current() != nullptr; });
  module.def("dry_programs", [] { return running_dry_run().programs(); });
  py::class_<DryRun::Program>(module, "DryProgram", py::module_local())
      .def_property_readonly("key",
                             [](const DryRun::Program& program) {
                               const Hash key = program.graph.key();
                               return std::pair(key.high, key.low);
                             })
      .def_readonly("idle_bytes", &DryRun::Program::idle_bytes)
      .def("lower_for", lower_for, WithoutGil())
      .def("compile", compile_here, WithoutGil());
}

// None for one device, whose program names no device.
std::vector<int64_t> device_ids(int64_t count) {
  std::vector<int64_t> ids(count > 1 ? count : 0);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

pjrt::Compiled compile_for(const pjrt::Topology& topology, const std::string& text,
                           const pjrt::Options& options, int64_t replicas, int64_t partitions,
                           const std::vector<bool>& open_results) {
  return in_background([=] {
    return topology.compile(text, options, {device_ids(partitions), open_results}, device_ids(replicas));
  });
}

auto memory_of(const pjrt::Compiled& compiled) {
  if (!compiled.memory)
    fail(ErrorKind::kNotImplemented, "this PJRT plugin does not tell how much memory a program needs");
  const auto [arguments, outputs, temporaries, aliased, on_host] = *compiled.memory;
  return std::tuple(arguments, outputs, temporaries, aliased);
}

// Its fields, and theirs, point into the one copy of the bytes.
struct SharedMessage {
  std::shared_ptr<const std::string> bytes;
  protobuf::Message fields;

  static SharedMessage of(std::string serialized) {
    const auto bytes = std::make_shared<const std::string>(std::move(serialized));
    return {bytes, protobuf::Message(*bytes)};
  }

  std::vector<SharedMessage> messages(uint64_t field) const {
    std::vector<SharedMessage> parts;
    for (protobuf::Message& part : fields.messages(field)) parts.push_back({bytes, std::move(part)});
    return parts;
  }
};

void bind_messages(py::module_& module) {
  using Self = const SharedMessage&;
  py::class_<SharedMessage>(module, "Message", py::module_local())
      .def(py::init(&SharedMessage::of))
      .def("number", [](Self self, uint64_t field) { return self.fields.number(field); })
      .def("numbers", [](Self self, uint64_t field) { return self.fields.numbers(field); })
      .def("data", [](Self self, uint64_t field) { return py::bytes(std::string(self.fields.text(field))); })
      .def("all_data",
           [](Self self, uint64_t field) {
             const std::vector<std::string_view> texts = self.fields.texts(field);
             return std::vector<py::bytes>(texts.begin(), texts.end());
           })
      .def("message",
           [](Self self, uint64_t field) { return SharedMessage{self.bytes, self.fields.message(field)}; })
      .def("messages", &SharedMessage::messages);
}

}  // namespace

void bind_planning(py::module_& module) {
  bind_dry_runs(module);
  bind_messages(module);

  py::class_<pjrt::Compiled>(module, "Compiled", py::module_local())
      .def_property_readonly("memory", memory_of)
      .def_property_readonly("host_bytes",
                             [](const pjrt::Compiled& compiled) {
                               return compiled.memory.value_or(pjrt::MemoryNeeds{}).on_host;
                             })
      .def_property_readonly("module", [](const pjrt::Compiled& compiled) {
        return SharedMessage::of(compiled.optimized_module);
      });

  py::class_<pjrt::Topology>(module, "Topology", py::module_local())
      .def(py::init(
               [](const std::string& library, const pjrt::NamedValues& options, const std::string& platform) {
                 const py::gil_scoped_release without_gil;
                 const pjrt::Plugin& plugin = pjrt::Plugin::load(library);
                 backends::backend_for(platform)->start(plugin, library);
                 return pjrt::Topology(plugin, options);
               }),
           py::arg("library"), py::arg("options"), py::arg("platform") = "generic")
      .def("compile", compile_for, WithoutGil());
}

}  // namespace lazuli::bindings
