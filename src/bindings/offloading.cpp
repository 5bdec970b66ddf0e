// Keeping tensors in the host's memory.
#include "tape/offloading.h"

#include <torch/csrc/utils/pybind.h>

#include "aten/tensor.h"
#include "aten/values.h"
#include "bindings/topics.h"
#include "runtime/runtime.h"

namespace lazuli::bindings {
namespace {

// The tensor's whole storage moves, in the layout that it has.
template <tape::DatumRef (*kMove)(tape::Tape&, tape::TypedDatum)>
void move_storage(const at::Tensor& tensor) {
  runtime::Device::Recording recording(aten::common_device({tensor}));
  tape::Cell& cell = aten::cell_of(tensor);
  tape::Cell::Contents contents = cell.contents(recording);
  if (!contents.datum || contents.datum->loss) return;
  contents.datum = kMove(recording.tape(), {contents.datum, contents.stored_type()});
  cell.replace(recording, std::move(contents));
}

}  // namespace

void bind_offloading(py::module_& module) {
  module.def("offload", move_storage<tape::record_offload>);
  module.def("fetch", move_storage<tape::record_fetch>);
  module.def("is_offloaded", [](const at::Tensor& tensor) {
    const tape::DatumRef datum = aten::contents_of(tensor).datum;
    return datum && datum->is_offloaded;
  });
  module.def("has_host_memory",
             [] { return runtime::Runtime::get().compiler().codegen().target().has.host_memory; });
}

}  // namespace lazuli::bindings
