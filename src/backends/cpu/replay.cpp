#include "backends/cpu/replay.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <thread>

#include "aten/call_pattern.h"
#include "aten/dtype.h"
#include "aten/host_tensor.h"
#include "aten/lowered_op.h"
#include "aten/operator.h"
#include "backends/cpu/host_random.h"
#include "tape/access.h"

namespace lazuli::cpu {

using namespace aten;  // NOLINT(google-build-using-namespace): a replay is the recorder in reverse.

namespace {

using at::Tensor;
using tape::Access;
using tape::DatumRef;
using Tensors = std::vector<Tensor>;

Tensor empty_of(const hlo::Type& type) {
  return Tensor(at::detail::empty_cpu(type.dims, to_torch(type.dtype)));
}

const HostTensor* host_tensor_of(const DatumRef& datum) {
  return dynamic_cast<const HostTensor*>(datum->host.get());
}

bool has_value(const DatumRef& datum) {
  if (datum->host || !datum->buffer) return bool(datum->host);
  if (datum->padding || !datum->buffer.is_in_host_memory()) return false;
  // Whatever made the buffer has finished, but may not have said so yet.
  const auto ready = datum->buffer.ready();
  while (!ready->done()) std::this_thread::yield();
  return !ready->error();
}

class Replay {
 public:
  Replay(const tape::Tape& tape, const tape::Record& record, pjrt::Device& device)
      : op_(*record.op),
        operands_(tape.operands(record)),
        results_(tape.results(record)),
        scalars_(tape.scalars(record)),
        device_(device) {}

  bool run() {
    if (!std::ranges::all_of(operands_, has_value)) return false;
    Tensors values = compute();
    const auto fits = [](const Tensor& value, const hlo::Type& type) {
      return value.defined() && value.sizes() == type.dims && value.scalar_type() == to_torch(type.dtype);
    };
    if (!std::ranges::equal(values, op_.result_types, fits)) return false;
    std::vector<pjrt::Buffer*> buffers;
    for (size_t i = 0; i < values.size(); ++i) {
      const auto written =
          std::ranges::find(overwritten_buffers_, values[i].unsafeGetTensorImpl(),
                            [](const auto& each) { return each.first.unsafeGetTensorImpl(); });
      buffers.push_back(written != overwritten_buffers_.end() ? written->second : nullptr);
      if (buffers[i] == nullptr) values[i] = fit_to_keep(values[i], results_[i]->is_output);
    }
    for (size_t i = 0; i < values.size(); ++i) {
      if (buffers[i] != nullptr) {
        results_[i]->buffer = std::move(*buffers[i]);
        continue;
      }
      const bool is_passing_view = op_.role != tape::Op::Role::kOperator && !results_[i]->is_output;
      results_[i]->host = std::make_shared<const HostTensor>(
          device_, std::move(values[i]), is_passing_view ? 0 : op_.result_types[i].bytes());
    }
    return true;
  }

 private:
  // An output must not keep a buffer from being donated, or a much larger array from being freed.
  static Tensor fit_to_keep(const Tensor& value, bool is_output) {
    const Tensor plain = value.resolve_conj().resolve_neg();
    const c10::Storage& storage = plain.storage();
    return is_output && (!storage.resizable() || storage.nbytes() > 2 * plain.nbytes()) ? plain.clone()
                                                                                        : plain;
  }

  Tensor operand(size_t i) const {
    const DatumRef& datum = operands_[i];
    if (const HostTensor* const host = host_tensor_of(datum)) return host->tensor();
    if (op_.operand_types[i].numel() == 0) return empty_of(op_.operand_types[i]);
    return borrow(datum, datum->host ? datum->host->rows() : datum->buffer.contents(), op_.operand_types[i]);
  }

  bool may_overwrite(size_t i) const {
    const DatumRef& datum = operands_[i];
    if (datum.use_count() != 1) return false;
    if (!datum->host)
      return !datum->is_borrowed && datum->other_buffers.empty() && op_.operand_types[i].numel() != 0;
    const HostTensor* const host = host_tensor_of(datum);
    return host != nullptr && datum->host.use_count() == 1 && host->owns_memory() &&
           host->tensor().is_non_overlapping_and_dense();
  }

  // The operand as a tensor that may be written to. A buffer that is overwritten passes to the result.
  Tensor writable(size_t i, bool is_sure, const tape::Layout* layout) {
    const bool is_free = is_sure && may_overwrite(i);
    const Tensor given = operand(i);
    Tensor placed = layout != nullptr ? laid_out(given, *layout) : given;
    if (!placed.is_same(given)) return placed;
    if (!is_free) return given.clone();
    if (!operands_[i]->host) overwritten_buffers_.emplace_back(given, &operands_[i]->buffer);
    return placed;
  }

  Tensors compute() {
    if (op_.role == tape::Op::Role::kAccess) return {access(static_cast<const Access&>(op_))};
    if (const auto* const lowered = dynamic_cast<const LoweredOp*>(&op_)) return call(*lowered);
    Tensors same;
    for (size_t i = 0; op_.passes_values_on() && i < results_.size(); ++i) same.push_back(operand(i));
    return same;
  }

  Tensor access(const Access& op) {
    if (op.kind() == Access::Kind::kZeros) return empty_of(op.result_types[0]).zero_();
    const tape::View view = op.view(scalars_);
    if (op.kind() == Access::Kind::kConvert) return convert_saturating(operand(0), view.dtype);
    if (op.kind() == Access::Kind::kWrite) {
      Tensor contents = writable(0, /*is_sure=*/true, &op.layout());
      seen_through(contents, view).copy_(operand(1));
      return contents;
    }
    const Tensor given = operand(0), dense = laid_out(given, op.layout());
    // The next view of this value will want the same layout.
    if (operands_[0]->host && !dense.is_same(given))
      operands_[0]->host = std::make_shared<const HostTensor>(device_, dense, op.layout().type.bytes());
    return seen_through(dense, view);
  }

  Tensors call(const LoweredOp& op) {
    const CallPattern& pattern = *op.pattern;
    const Operator& callee = pattern.op();
    // What the forward pass keeps for the backward one is not the same on the CPU.
    if (!pattern.is_whole() || callee.name.starts_with("_embedding_bag")) return {};

    // A call that is given up on must leave its operands as they were.
    const bool has_new_results = callee.destinations.empty() && !op.natural_results.empty();
    const bool is_sure = !op.can_fault && !has_new_results;
    const bool writes_first =
        !callee.destinations.empty() && !callee.has_out() && pattern.starts_with_operand();
    Tensors operands;
    operands.reserve(operands_.size());
    for (size_t i = 0; i < operands_.size(); ++i) {
      const bool is_written = (i == 0 && writes_first) || std::ranges::binary_search(op.changed_operands, i);
      const tape::Layout* const layout = pattern.layout_of_operand(i);
      if (is_written) {
        operands.push_back(writable(i, is_sure, layout));
      } else {
        operands.push_back(layout != nullptr ? laid_out(operand(i), *layout) : operand(i));
      }
    }
    torch::jit::Stack stack = pattern.fill(operands, scalars_);
    if (!op.seeds.empty())
      return run_random_op(op.lowering->name, stack, scalars_[op.seeds[0]], op.result_types[0]);

    for (size_t i = 0; stack.size() < callee.argument_count; ++i) {
      const auto& type = op.natural_results.at(i);
      stack.emplace_back(empty_of({op.destination_dtypes[i], type ? type->dims : hlo::Dims{0}}));
    }
    Tensors all;
    for (const size_t i : callee.destinations) all.push_back(stack[i].toTensor());
    callee.handle.callBoxed(stack);
    if (has_new_results) all = tensors_in(stack);

    Tensors values;
    for (size_t i = 0; i < op.natural_results.size(); ++i) {
      if (op.natural_results[i]) values.push_back(all.at(i));
    }
    for (const size_t i : op.changed_operands) values.push_back(operands[i]);
    return values;
  }

  static Tensors tensors_in(const torch::jit::Stack& returned) {
    if (returned.at(0).isTensorList()) return returned[0].toTensorVector();
    Tensors tensors;
    for (const c10::IValue& value : returned) tensors.push_back(value.toTensor());
    return tensors;
  }

  const tape::Op& op_;
  std::span<const DatumRef> operands_;
  std::span<const DatumRef> results_;
  std::span<const int64_t> scalars_;
  pjrt::Device& device_;
  std::vector<std::pair<Tensor, pjrt::Buffer*>> overwritten_buffers_;
};

}  // namespace

// What the CPU refuses goes to the compiler, whose program reports a fault in the data in the usual way.
bool replay_on_host(const tape::Tape& tape, const tape::Record& record, pjrt::Device& device) {
  const CpuKernelsOnly plainly;
  try {
    return Replay(tape, record, device).run();
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace lazuli::cpu
