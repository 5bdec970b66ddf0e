#include "aten/registration.h"

#include <torch/library.h>

#include <limits>
#include <map>
#include <memory>
#include <set>
#include <utility>

#include "aten/errors.h"
#include "aten/recorder.h"
#include "aten/torch_versions.h"
#include "hlo/float8.h"

namespace lazuli::aten {
namespace {

using c10::DispatchKey;

class RecordingKernel final : public c10::OperatorKernel {
 public:
  explicit RecordingKernel(Operator op) : op_(std::move(op)) {}

  void operator()(const c10::OperatorHandle& /*handle*/, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) {
    with_torch_errors([&] { record(op_, *stack); }, op_.name);
  }

 private:
  Operator op_;
};

// Autograd sees only the parts of a composite, so a kernel for the whole would lose its gradient. Overloads
// without any kernel exist only for TorchScript.
bool takes_backend_kernels(const c10::OperatorHandle& handle) {
  if (handle.operator_name().getNamespace() != "aten" || handle.hasKernelForDispatchKey(DispatchKey::CPU))
    return true;
  return !handle.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
         (handle.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
          handle.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional));
}

using Overloads = std::multimap<std::string, c10::OperatorHandle>;

Overloads all_overloads() {
  Overloads overloads;
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto handle = c10::Dispatcher::singleton().findSchema(name);
    if (handle && takes_backend_kernels(*handle)) overloads.emplace(name.name, *handle);
  }
  return overloads;
}

std::vector<Operator> served_by(const lower::Lowering& lowering, const Overloads& overloads) {
  const bool has_namespace = lowering.name.find("::") != std::string_view::npos;
  const std::string functional = fmt::format("{}{}", has_namespace ? "" : "aten::", lowering.name);
  std::vector<Operator> served;
  for (const std::string& name : {functional, functional + "_"}) {
    for (auto [at, end] = overloads.equal_range(name); at != end; ++at) {
      if (auto op = Operator::match(at->second, lowering)) served.push_back(*std::move(op));
    }
  }
  require(!served.empty() || is_newer_than_torch(lowering.name),
          "the lowering of {} fits none of that operator's overloads", lowering.name);
  return served;
}

std::vector<std::string>& registered() {
  static std::vector<std::string> names;
  return names;
}

// x, and a ValueError if any of `is_bad` is true. On the device that is a fault, which reads nothing back.
at::Tensor checked_on_cpu(const at::Tensor& x, const at::Tensor& is_bad, std::string_view message) {
  TORCH_CHECK_VALUE(!is_bad.any().item<bool>(), message);
  return x.clone(c10::MemoryFormat::Contiguous);
}

// Python's kernels call these. The other operators of our own are defined beside their callers.
TORCH_LIBRARY_FRAGMENT(lazuli, library) {
  library.def("checked(Tensor x, Tensor is_bad, str message) -> Tensor",
              torch::dispatch(DispatchKey::CPU, checked_on_cpu));
  library.def(
      "grouped_rows(Tensor x, Tensor matrices, Tensor ends, Tensor? start, ScalarType dtype) -> Tensor");
  library.def("grouped_sums(Tensor x, Tensor y, Tensor ends, Tensor? start, ScalarType dtype) -> Tensor");
}

}  // namespace

void register_lowerings() {
  // Never destroyed, since that would take the kernels away.
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", DispatchKey::XLA, __FILE__, __LINE__);
  static auto& own_library =
      *new torch::Library(torch::Library::IMPL, "lazuli", DispatchKey::XLA, __FILE__, __LINE__);
  lower::torch_behaviour() = kTorchBehaviour;
  hlo::set_float8_saturates(!c10::Float8_e4m3fn(std::numeric_limits<float>::max()).isnan());
  const Overloads overloads = all_overloads();
  std::set<std::string> names;
  for (const lower::Lowering& lowering : lower::lowerings()) {
    for (Operator& op : served_by(lowering, overloads)) {
      const std::string name = toString(op.handle.operator_name());
      require(names.insert(name).second, "{} has two lowerings", name);
      (name.starts_with("aten::") ? library : own_library)
          .impl(name.c_str(),
                torch::CppFunction::makeFromBoxedFunctor(std::make_unique<RecordingKernel>(std::move(op))));
    }
  }
  registered().assign(names.begin(), names.end());
}

const std::vector<std::string>& lowered_overloads() { return registered(); }

}  // namespace lazuli::aten
