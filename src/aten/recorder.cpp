#include "aten/recorder.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>
#include <c10/core/DefaultDtype.h>

#include <bit>
#include <mutex>

#include "aten/clamp_bounds.h"
#include "aten/device.h"
#include "aten/fallback.h"
#include "aten/generator.h"
#include "aten/indices.h"
#include "aten/plan.h"
#include "aten/precision.h"
#include "aten/tensor.h"
#include "aten/torch_versions.h"
#include "base/lru_cache.h"

namespace lazuli::aten {
namespace {

using lower::Kind;

constexpr size_t kPlansRemembered = 16384, kPlansOfEachThread = 2048;

// The words that decide a plan. Comparing them is quicker than a hash that could stand for them.
class Signature {
 public:
  Signature& add(uint64_t word) {
    words_.push_back(static_cast<int64_t>(word));
    digest_ = std::rotl(digest_, 7) + word;
    return *this;
  }

  Signature& add(const Hash& hash) { return add(hash.low).add(hash.high); }
  Signature& add(std::string_view text) { return add(Hasher().add(text).finish()); }

  Signature& add(c10::IntArrayRef words) {
    add(words.size());
    for (const int64_t word : words) add(word);
    return *this;
  }

  std::span<const int64_t> words() const { return {words_.data(), words_.size()}; }
  size_t slot() const { return Hasher().add(digest_).finish().low % kPlansOfEachThread; }

 private:
  c10::SmallVector<int64_t, 96> words_;
  uint64_t digest_ = 0;
};

// What differs from call to call, and the key of what does not.
class Call {
 public:
  Call(const Operator& op, Arguments arguments) : op_(op) {
    key_.add(op.identity).add(static_cast<uint64_t>(c10::get_default_dtype_as_scalartype()));
    if (op.lowering->matmuls == lower::Matmuls::kSome) key_.add(static_cast<uint64_t>(torch_precision()));
    visit_arguments(op, arguments, *this);
    for (const size_t i : op.destinations) {
      const at::Tensor& destination = arguments[i].toTensor();
      place(destination);
      tag(Tag::kDevice, destination.scalar_type());
    }
    if (stranger_ != nullptr || device_ == nullptr) [[unlikely]] {
      fail("Expected all tensors to be on the same device, but found at least two devices, {} and {}!",
           device_ != nullptr ? to_torch(*device_).str() : "xla",
           stranger_ != nullptr ? stranger_->device().str() : "cpu");
    }
  }

  void begin(const lower::Parameter& parameter) {
    kind_ = parameter.kind;
    if (op_.lowering->check != nullptr) numbers.emplace_back();
  }

  void none() { tag(Tag::kNone); }
  void list(size_t size) { key_.add(size); }

  void device(const at::Tensor& tensor) {
    if (!place(tensor)) return;
    tag(Tag::kDevice, tensor.scalar_type());
    key_.add(tensor.sizes()).add(tensor.strides());
    if (kind_ != Kind::kType) operands.push_back(&tensor);
  }

  void host(const c10::Scalar& number, c10::ScalarType dtype, HostKind kind) {
    tag(kind == HostKind::kNumber ? Tag::kNumber : Tag::kHostTensor, dtype);
    if (number.isComplex()) {
      words.push_back(std::bit_cast<int64_t>(number.toComplexDouble().real()));
      words.push_back(std::bit_cast<int64_t>(number.toComplexDouble().imag()));
    } else {
      words.push_back(word_of(number));
    }
    if (kind == HostKind::kNumber || kind_ != Kind::kValue) note_for_checks(number);
  }

  void constant(const c10::Scalar& number) {
    tag(Tag::kConstant, number.type());
    key_.add(word_of(number));
    note_for_checks(number);
  }

  void attribute(const c10::IValue& value) {
    tag(Tag::kAttribute);
    if (value.isString()) {
      key_.add(value.toStringView());
    } else if (value.isList()) {
      key_.add(value.toListRef().size());
      for (const c10::IValue& element : value.toListRef()) key_.add(word_of(element.toScalar()));
    } else {
      key_.add(kind_ == Kind::kFloat ? std::bit_cast<int64_t>(value.toScalar().toDouble())
                                     : word_of(value.toScalar()));
    }
  }

  // The CPU's kernel does use it, in a replay.
  void unused(const c10::IValue& value) {
    if (value.isTensor()) return tag(value.toTensor().defined() ? Tag::kDevice : Tag::kNone);
    value.isNone() ? none() : attribute(value);
  }

  void seed(const c10::IValue* generator) {
    seed_ = {words.size(), generator};
    words.push_back(0);
  }

  // Only once the call is known to be good, so that a refused call leaves the generator as it was.
  void draw_seed() {
    if (!seed_) return;
    const auto [position, generator] = *seed_;
    words[position] = next_key(generator != nullptr ? generator->toOptional<at::Generator>() : std::nullopt,
                               to_torch(*device_).index());
  }

  const Signature& signature() const { return key_; }
  runtime::Device& device() const { return *device_; }

  c10::SmallVector<const at::Tensor*, 8> operands;
  c10::SmallVector<int64_t, 8> words;
  c10::SmallVector<std::optional<double>, 6> numbers;
  std::optional<c10::Scalar> element;

 private:
  enum class Tag : uint8_t { kNone, kDevice, kNumber, kHostTensor, kConstant, kAttribute };

  static int64_t word_of(const c10::Scalar& number) {
    if (number.isFloatingPoint()) return std::bit_cast<int64_t>(number.toDouble());
    return number.isUnsigned() ? static_cast<int64_t>(number.toUInt64()) : number.toLong();
  }

  void tag(Tag tag, c10::ScalarType dtype = {}) {
    key_.add(static_cast<uint64_t>(tag) << 8 | static_cast<uint8_t>(dtype));
  }

  bool place(const at::Tensor& tensor) {
    runtime::Device* const device = tensor.is_xla() ? &cell_of(tensor).device() : nullptr;
    if (device_ == nullptr) device_ = device;
    if (device != nullptr && device == device_) return true;
    stranger_ = &tensor;
    return false;
  }

  void note_for_checks(const c10::Scalar& number) {
    if (kind_ == Kind::kElement) element = number;
    if (!numbers.empty()) numbers.back() = number.toComplexDouble().real();
  }

  const Operator& op_;
  Signature key_;
  Kind kind_ = Kind::kUnused;
  runtime::Device* device_ = nullptr;
  const at::Tensor* stranger_ = nullptr;
  std::optional<std::pair<size_t, const c10::IValue*>> seed_;
};

std::shared_ptr<const Plan> shared_plan_for(const Operator& op, Arguments arguments, const Hash& key) {
  static std::mutex mutex;
  static auto& plans = *new LruCache<std::shared_ptr<const Plan>>(kPlansRemembered);
  {
    const std::scoped_lock lock(mutex);
    if (const auto* plan = plans.find(key)) return *plan;
  }
  auto plan = std::make_shared<const Plan>(make_plan(op, arguments, key));
  const std::scoped_lock lock(mutex);
  plans.insert(key, plan);
  return plan;
}

// A thread finds most plans among its own latest, without the lock.
std::shared_ptr<const Plan> plan_for(const Operator& op, Arguments arguments, const Signature& signature) {
  thread_local std::vector<std::pair<std::vector<int64_t>, std::shared_ptr<const Plan>>> latest(
      kPlansOfEachThread);
  const std::span<const int64_t> words = signature.words();
  auto& entry = latest[signature.slot()];
  if (!std::ranges::equal(entry.first, words))
    entry = {{words.begin(), words.end()}, shared_plan_for(op, arguments, Hasher().add(words).finish())};
  return entry.second;
}

// An out= tensor may also be an input, which resizing it must not change.
void detach_inputs_from_out(const Operator& op, Arguments arguments) {
  if (!op.has_out()) return;
  const auto is_out = [&](const c10::IValue& input) {
    return input.isTensor() &&
           std::ranges::any_of(op.destinations, [&](size_t i) { return input.isSameIdentity(arguments[i]); });
  };
  for (c10::IValue& input : arguments.first(op.input_count)) {
    if (is_out(input)) input = input.toTensor().tensor_data();
  }
}

void check_fits(const c10::Scalar& number, c10::ScalarType dtype) {
  switch (dtype) {
#define LAZULI_CHECKED_CONVERSION(Type, name) \
  case c10::ScalarType::name:                 \
    return static_cast<void>(number.to<Type>());
    AT_FORALL_SCALAR_TYPES_WITH_COMPLEX(LAZULI_CHECKED_CONVERSION)
#undef LAZULI_CHECKED_CONVERSION
    default:
      return;
  }
}

void prepare_destination(const Operator& op, const Call& call, const at::Tensor& destination,
                         const tape::Layout& layout) {
  if (op.lowering->overlap > lower::Overlap::kRefused) at::assert_no_internal_overlap(destination);
  if (op.has_out() && at::native::resize_output(destination, layout.type.dims)) {
    destination.unsafeGetTensorImpl()->set_sizes_and_strides(layout.type.dims, layout.strides);
  }
  if (op.lowering->overlap == lower::Overlap::kAllowed) return;
  at::assert_no_internal_overlap(destination);
  if (op.lowering->overlap > lower::Overlap::kRefused) {
    const size_t spared = op.lowering->overlap == lower::Overlap::kRefusedWithOthers ? 1 : 0;
    for (size_t i = spared; i < call.operands.size(); ++i)
      at::assert_no_overlap(destination, *call.operands[i]);
  }
  if (op.lowering->strides != lower::Strides::kElementwise) return;
  for (const at::Tensor* operand : call.operands) at::assert_no_partial_overlap(destination, *operand);
}

using Results = c10::SmallVector<at::Tensor, 4>;

Results result_tensors(const Operator& op, Arguments arguments, const Call& call, const Plan& plan) {
  Results results;
  for (const auto& layout : plan.layouts) {
    if (!op.destinations.empty()) {
      results.push_back(arguments[op.destinations[results.size()]].toTensor());
      if (layout) prepare_destination(op, call, results.back(), *layout);
    } else if (layout) {
      results.emplace_back(make_tensor(make_storage(call.device(), layout->type.bytes()),
                                       to_torch(layout->type.dtype), layout->type.dims, layout->strides));
    } else {
      results.emplace_back();
    }
  }
  return results;
}

void append(const Operator& op, const Call& call, const Plan& plan, const Results& results) {
  using Data = c10::SmallVector<tape::DatumRef, 8>;
  runtime::Device::Recording recording(call.device());
  Data operands;
  for (const at::Tensor* tensor : call.operands)
    operands.push_back(cell_of(*tensor).read(recording, view_of(*tensor)));
  const auto appended = recording.tape().append(plan.op, operands, call.words);
  Data values(appended.begin(), appended.end());
  auto* value = values.begin();
  for (size_t i = 0; i < results.size(); ++i) {
    if (!plan.layouts[i]) continue;
    if (!op.destinations.empty()) {
      cell_of(results[i]).write(recording, view_of(results[i]), std::move(*value), plan.layouts[i]);
    } else if (results[i].numel() != 0) {
      cell_of(results[i]).assign(recording, {std::move(*value), plan.layouts[i]});
    }
    ++value;
  }
  for (const size_t i : plan.op->changed_operands) {
    cell_of(*call.operands[i]).write(recording, view_of(*call.operands[i]), std::move(*value++));
  }
}

void push_results(const Operator& op, Results& results, torch::jit::Stack& stack) {
  const auto& returns = op.handle.schema().returns();
  // An operator that only mutates may still return its first argument.
  if (results.empty() && returns.size() == 1 && returns[0].alias_info() != nullptr) {
    results.push_back(stack[stack.size() - op.argument_count].toTensor());
  }
  torch::jit::drop(stack, op.argument_count);
  if (returns.size() == 1 && returns[0].type()->kind() == c10::TypeKind::ListType) {
    stack.emplace_back(c10::ArrayRef<at::Tensor>(results));
  } else {
    for (size_t i = 0; i < returns.size(); ++i) stack.emplace_back(std::move(results[i]));
  }
}

}  // namespace

void record(const Operator& op, torch::jit::Stack& stack) {
  const Arguments arguments = std::span(stack).last(op.argument_count);
  place_indices(op, arguments);
  detach_inputs_from_out(op, arguments);
  if (kClampIgnoresLooseBounds && op.lowering->bounds == lower::Bounds::kSome)
    fit_clamp_bounds(op, arguments);
  Call call(op, arguments);
  const auto plan = plan_for(op, arguments, call.signature());
  if (!plan->op) return run_without_lowering(op.handle, stack);
  if (op.lowering->check != nullptr) op.lowering->check(call.numbers, plan->op->result_types[0].dtype);
  if (call.element) check_fits(*call.element, to_torch(plan->op->result_types[0].dtype));

  call.device().flush_if_step_ended();
  Results results = result_tensors(op, arguments, call, *plan);
  call.draw_seed();
  append(op, call, *plan, results);
  op.counter->add();
  push_results(op, results, stack);
  call.device().flush_if_due();
}

}  // namespace lazuli::aten
