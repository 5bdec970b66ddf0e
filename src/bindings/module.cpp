#include "bindings/topics.h"

PYBIND11_MODULE(_XLAC, module) {
  using namespace lazuli::bindings;
  bind_interpreter(module);
  bind_settings(module);
  bind_plugins(module);
  bind_runtime(module);
  bind_metrics(module);
  bind_tensors(module);
  bind_tracing(module);
  bind_sharding(module);
  bind_manual(module);
  bind_diagnostics(module);
  bind_interchange(module);
  bind_operators(module);
  bind_collectives(module);
  bind_offloading(module);
  bind_planning(module);
  bind_recovery(module);
}
