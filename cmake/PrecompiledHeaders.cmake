# Most of a file's build goes on parsing the same headers. Only other projects' are precompiled, so that a change to
# one of ours rebuilds no more than it must.
set(standard_headers
    <algorithm> <array> <atomic> <chrono> <deque> <functional> <map> <memory> <mutex> <optional> <ranges> <span>
    <string> <unordered_map> <unordered_set> <variant> <vector> <fmt/format.h> <fmt/ranges.h>)

# A precompiled header serves only files with the same flags.
target_precompile_headers(hlo PRIVATE ${standard_headers})
foreach(layer pjrt tape buckets compile runtime backends_cpu backends_cuda backends_tpu backends)
  target_precompile_headers(${layer} REUSE_FROM hlo)
endforeach()
set_property(SOURCE ${loops} PROPERTY SKIP_PRECOMPILE_HEADERS ON)

target_precompile_headers(lower PRIVATE ${standard_headers})
target_precompile_headers(aten PRIVATE ${standard_headers} <ATen/core/dispatch/Dispatcher.h> <torch/library.h>)
target_precompile_headers(bindings PRIVATE ${standard_headers} <torch/csrc/utils/pybind.h>)
