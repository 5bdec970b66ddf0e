#include "aten/inspection.h"

#include "graph/hlo_proto.h"
#include "graph/inspection.h"
#include "graph/runtime.h"

namespace lazuli::aten {
namespace {

graph::Slice pending_work(const std::optional<Tensors>& tensors, bool donates) {
  graph::Device::Recording recording(common_device(tensors.value_or(Tensors())));
  graph::Tape& tape = recording.tape();
  const int64_t partitions = std::ssize(recording.hardware());
  tape.prune();
  if (!tensors)
    return {.graph = bind(tape, partitions).graph, .scalars = {tape.scalars().begin(), tape.scalars().end()}};
  const auto results = values_of(recording, *tensors);
  return graph::Slice::of(tape, {.results = results, .partitions = partitions, .donates = donates});
}

}  // namespace

std::string print_pending(const std::optional<Tensors>& tensors, std::string_view format) {
  const graph::Slice slice = pending_work(tensors, /*donates=*/format == "stablehlo");
  return print_graph(slice.graph, slice.scalars, format, graph::Runtime::get().compiler());
}

Analysis analyze(const Tensors& tensors) {
  const auto executable =
      graph::Runtime::get().compiler().compile_aside(pending_work(tensors, /*donates=*/true).graph);
  const std::optional<pjrt::MemoryNeeds> memory = executable->memory_needs();
  if (!memory)
    fail(ErrorKind::kNotImplemented, "this PJRT plugin does not tell how much memory a program needs");
  return {*memory, graph::collectives_in(executable->optimized_module())};
}

}  // namespace lazuli::aten
