#include "base/metrics.h"

#include <pybind11/stl.h>

#include <string>

#include "bindings/topics.h"

namespace lazuli::bindings {
namespace {

py::dict metric_summaries() {
  py::dict summaries;
  for (const auto& [name, summary] : metrics::metric_summaries()) {
    py::list samples;
    for (const metrics::Sample& sample : summary.latest)
      samples.append(py::make_tuple(sample.time, sample.value));
    summaries[name.c_str()] = py::make_tuple(summary.count, summary.total, py::tuple(samples));
  }
  return summaries;
}

}  // namespace

void bind_metrics(py::module_& module) {
  module.def("count", [](const std::string& name) { metrics::counter(name).add(); });
  module.def("counter_values", metrics::counter_values);
  module.def("metric_summaries", metric_summaries);
  module.def("clear_counters", metrics::clear_counters);
  module.def("clear_metrics", metrics::clear_metrics);
}

}  // namespace lazuli::bindings
