#include "aten/strides.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/TensorIterator.h>
#include <c10/util/strides.h>

#include "aten/tensor.h"
#include "aten/torch_versions.h"

namespace lazuli::aten {
namespace {

using c10::MemoryFormat;

// Asks TensorIterator what it would allocate, without the dispatcher, whose meta kernels may be Python.
class ElementwiseProbe final : public IteratorWithOwnOutputs {
 public:
  ElementwiseProbe(std::span<const at::Tensor> tensors, Arguments inputs) {
    at::TensorIteratorConfig config;
    config.check_all_same_dtype(false).declare_static_dtype(c10::kFloat).set_check_mem_overlap(false);
    config.add_owned_output(at::Tensor());
    for (const at::Tensor& tensor : tensors) config.add_const_input(tensor);
    // A number among the operands changes the strides that dimensions of size 0 and 1 get.
    for (const c10::IValue& input : inputs) {
      if (input.isTensor() && input.toTensor().defined() && input.toTensor().is_cpu()) {
        config.add_owned_const_input(make_tensor(tensors[0].storage(), c10::kFloat, {}, {}));
      }
    }
    build(config);
  }

  void make_output(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::TensorOptions options) override {
    output_ =
        at::Tensor(strides.empty() ? at::detail::empty_meta(sizes, c10::kFloat, options.memory_format_opt())
                                   : at::detail::empty_strided_meta(sizes, strides, c10::kFloat));
    operands_[0].tensor(c10::MaybeOwned<at::TensorBase>::borrowed(output_));
  }

  const at::Tensor& maybe_get_output(int64_t /*index*/) override { return output_; }

 private:
  at::Tensor output_;
};

c10::IValue on_meta(const c10::IValue& value) {
  if (value.isGenerator()) return {};
  if (value.isTensor() && value.toTensor().is_xla()) {
    const at::Tensor& tensor = value.toTensor();
    return at::Tensor(at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type()));
  }
  if (!value.isList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, on_meta(list.get(i)));
  return list;
}

std::vector<at::TensorBase> ask_meta(const Operator& op, Arguments arguments) {
  torch::jit::Stack stack;
  for (size_t i = 0; i < arguments.size(); ++i) {
    // An out= tensor starts empty, so that the kernel shapes it as it would a new result.
    stack.push_back(i < op.input_count
                        ? on_meta(arguments[i])
                        : at::Tensor(at::detail::empty_meta({0}, arguments[i].toTensor().scalar_type())));
  }
  // PyTorch 2.11 drops a kernel's arguments before it copies a tuple of references to them.
  const torch::jit::Stack kept_alive = stack;  // NOLINT(performance-unnecessary-copy-initialization)
  op.handle.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &stack);
  std::vector<at::TensorBase> results;
  for (const c10::IValue& result : stack) {
    if (result.isTensorList()) {
      for (const c10::IValue& element : result.toListRef()) results.push_back(element.toTensor());
    } else {
      results.push_back(result.isTensor() ? result.toTensor() : at::Tensor());
    }
  }
  return results;
}

at::TensorBase dense_like(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return tensor;
  return at::detail::empty_strided_meta(
      tensor.sizes(), at::infer_dense_strides(tensor.sizes(), tensor.strides()), c10::kFloat);
}

MemoryFormat format_of(std::span<const at::Tensor> tensors, bool must_be_shared) {
  MemoryFormat found = MemoryFormat::Contiguous;
  for (const at::Tensor& tensor : tensors) {
    const MemoryFormat format = tensor.suggest_memory_format();
    if (format != MemoryFormat::Contiguous) {
      found = format;
    } else if (must_be_shared) {
      return format;
    }
  }
  return found;
}

}  // namespace

StrideRule::StrideRule(const Operator& op, Arguments arguments, std::span<const at::Tensor> tensors) {
  using enum lower::Strides;
  const lower::Strides rule = op.lowering->strides;
  if (rule == kColumnMajor && !tensors.empty()) rank_of_column_major_ = tensors[0].dim();
  if (rule == kFromMeta) models_ = ask_meta(op, arguments);
  if (rule == kElementwise && !tensors.empty())
    models_ = {ElementwiseProbe(tensors, arguments.first(op.input_count)).maybe_get_output(0)};
  if (rule == kLikeFirst && !tensors.empty()) models_ = {dense_like(tensors[0])};
  if (rule == kAnyInputFormat || rule == kSharedInputFormat)
    format_ = format_of(tensors, rule == kSharedInputFormat);
}

hlo::Dims StrideRule::strides(size_t result, const hlo::Type& type) const {
  if (!models_.empty()) {
    const at::TensorBase& model = models_[std::min(result, models_.size() - 1)];
    if (model.defined() && model.sizes() == type.dims && model.is_non_overlapping_and_dense()) {
      return model.strides().vec();
    }
  }
  if (format_ == MemoryFormat::ChannelsLast && type.rank() == 4)
    return c10::get_channels_last_strides_2d(type.dims);
  if (format_ == MemoryFormat::ChannelsLast3d && type.rank() == 5)
    return c10::get_channels_last_strides_3d(type.dims);
  c10::DimVector strides = c10::contiguous_strides(type.dims);
  if (rank_of_column_major_ == type.rank()) {
    strides[type.rank() - 2] = 1;
    strides[type.rank() - 1] = std::max<int64_t>(type.dims[type.rank() - 2], 1);
  }
  return {strides.begin(), strides.end()};
}

}  // namespace lazuli::aten
