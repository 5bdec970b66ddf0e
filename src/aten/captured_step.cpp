#include "aten/captured_step.h"

#include <algorithm>
#include <unordered_map>

#include "aten/device.h"
#include "aten/generator.h"
#include "aten/tensor.h"
#include "base/process.h"

namespace lazuli::aten {
namespace {

using tape::DatumRef;

int64_t next_key_of(const runtime::Device& device) {
  return state_of(default_generator(to_torch(device).index()));
}

// Whether the cell is still there, and `use` holds of it.
bool with_cell(tape::CellLink& link, const auto& use) {
  const std::scoped_lock lock(link.mutex);
  return link.cell != nullptr && use(*link.cell);
}

bool is_alive(tape::CellLink& link) {
  return with_cell(link, [](const tape::Cell& /*cell*/) { return true; });
}

const char* fault_in(const tape::Tape& tape, const tape::Watch& watch) {
  const auto is_manual = [](const DatumRef& datum) {
    return datum->sharding && datum->sharding->is_manual();
  };
  for (const auto& [link, address, before] : watch.touched) {
    if (before.datum && (before.datum->is_symbolic || before.datum->loss || is_manual(before.datum)))
      return "it uses a tensor that is being traced, is sharded manually, or has lost its value";
  }
  const auto is_others = [&](const tape::Record& record) {
    return record.position >= watch.start && record.thread != process::thread_number();
  };
  return std::ranges::any_of(tape.records(), is_others) ? "another thread uses the device meanwhile"
                                                        : watch.refusal;
}

}  // namespace

bool CapturedStep::Form::fits(const Contents& contents) const {
  if (!layout || !contents.datum) return !layout && !contents.datum;
  return narrowed == contents.narrowed &&
         (layout == contents.layout || layout->view().same_as(contents.layout->view()));
}

CapturedStep::CapturedStep(const Tensors& arguments)
    : device_(common_device(arguments)),
      argument_count_(arguments.size()),
      first_key_(next_key_of(device_)),
      watch_(std::make_unique<tape::Watch>()) {
  Recording recording(device_);
  if (recording.watch() != nullptr) {
    recording.watch()->refuse("another thread uses the device meanwhile");
    watch_->refuse("another thread uses the device meanwhile");
    return;
  }
  recording.set_watch(watch_.get());
  for (const at::Tensor& argument : arguments) tape::Watch::note(recording, cell_of(argument));
}

CapturedStep::~CapturedStep() { abandon(); }

void CapturedStep::abandon() {
  if (!watch_ || process::forked()) return;
  Recording recording(device_);
  if (recording.watch() == watch_.get()) recording.set_watch(nullptr);
  watch_.reset();
}

std::optional<std::string> CapturedStep::finish(const Tensors& results) {
  require(watch_ != nullptr, "this step has ended");
  if (!results.empty() && &common_device(results) != &device_)
    watch_->refuse("it runs on another device than its arguments'");
  const int64_t last_key = next_key_of(device_);
  for (int64_t key = first_key_; key != last_key && key_count_ < kMaxKeys; key = key_after(key)) ++key_count_;
  Recording recording(device_);
  const std::unique_ptr<tape::Watch> watch = std::move(watch_);
  if (recording.watch() == watch.get()) recording.set_watch(nullptr);
  if (key_count_ == kMaxKeys) return "it seeds the device's generator";
  if (const char* const fault = fault_in(recording.tape(), *watch)) return fault;

  const std::vector<tape::TypedDatum> values = find_writes(recording, *watch, results);
  if (!std::ranges::all_of(values,
                           [](const tape::TypedDatum& value) { return value.datum && !value.datum->loss; }))
    return "it empties a tensor's storage, or loses its value";
  const int64_t end = tape::Tape::position();
  const auto captured =
      tape::Function::capture(recording.tape(), {}, values, watch->start, end, end, /*is_step=*/true);
  if (captured.function->graph.outputs.empty()) return "it computes nothing on the device";
  function_ = Function::with_keys_from(first_key_, captured.function);
  op_ = inline_op(captured.function);
  std::vector<DatumRef> operands = find_reads(*watch, captured.others);

  std::vector<int64_t> fixed = captured.function->scalars;
  for (size_t i = 0; i < function_.key_numbers.size(); ++i) {
    if (const auto number = function_.key_numbers[i])
      fixed[captured.function->seeds[i]] = static_cast<int64_t>(*number);
  }
  numbers_ = watch->uploads.add(fixed).add(key_count_).finish();

  // This run becomes the op too, so that it has the program of the replays. Its own records are then dead.
  const auto& records = recording.tape().records();
  const auto effect = std::ranges::find_if(records, [&](const tape::Record& each) {
    return each.position >= watch->start && each.op->has_effect;
  });
  if (effect != records.end()) recording.effect_token() = recording.tape().operands(*effect).back();
  std::vector<Contents> made = record(recording, std::move(operands), captured.function->scalars);
  for (size_t i = 0; i < results.size(); ++i) {
    if (const auto result = returned_[i].result)
      cell_of(results[i]).replace(recording, std::move(made[*result]));
  }
  return std::nullopt;
}

std::vector<tape::TypedDatum> CapturedStep::find_writes(Recording& recording, const tape::Watch& watch,
                                                        const Tensors& results) {
  std::vector<tape::TypedDatum> values;
  const auto add = [&](const Contents& contents, std::shared_ptr<tape::CellLink> link, bool is_new) {
    values.push_back({contents.datum, contents.datum ? contents.stored_type() : hlo::Type{}});
    writes_.push_back({std::move(link), Form(contents), is_new});
  };
  std::unordered_set<uint64_t> of_results;
  for (const at::Tensor& result : results) {
    const Contents& contents = cell_of(result).contents(recording);
    of_results.insert(cell_of(result).address());
    returned_.push_back({contents.datum ? std::optional(values.size()) : std::nullopt,
                         static_cast<int64_t>(result.storage().nbytes()), tape::Layout::of(view_of(result))});
    if (contents.datum) add(contents, nullptr, true);
  }
  for (const tape::Watch::Touched& touched : watch.touched) {
    with_cell(*touched.link, [&](const tape::Cell& cell) {
      const Contents& now = cell.contents(recording);
      if (now.datum != touched.before.datum && !of_results.contains(touched.address))
        add(now, touched.link, !watch.is_older(touched));
      return true;
    });
  }
  return values;
}

std::vector<DatumRef> CapturedStep::find_reads(const tape::Watch& watch,
                                               const std::vector<tape::TypedDatum>& inputs) {
  std::unordered_map<const tape::Datum*, size_t> positions;
  std::vector<DatumRef> operands;
  for (const tape::TypedDatum& input : inputs) {
    positions.emplace(input.datum.get(), operands.size());
    operands.push_back(input.datum);
  }
  constants_ = operands;
  Hasher cells;
  for (const tape::Watch::Touched& touched : watch.touched) {
    if (!watch.is_older(touched)) continue;
    // Each run has its own copies of the arguments.
    cells.add(reads_.size() < argument_count_ ? 0 : touched.address);
    const auto found = positions.find(touched.before.datum.get());
    reads_.push_back({touched.link, Form(touched.before),
                      found != positions.end() ? std::optional(found->second) : std::nullopt});
    if (found != positions.end()) constants_[found->second] = nullptr;
  }
  cells_ = cells.finish();
  return operands;
}

std::vector<CapturedStep::Contents> CapturedStep::record(Recording& recording, std::vector<DatumRef> operands,
                                                         std::span<const int64_t> scalars) const {
  std::vector<DatumRef> results = recording.append(op_, std::move(operands), scalars);
  const auto outputs = std::span(function_.graph->graph.outputs).last(results.size());
  std::vector<Contents> returned;
  for (size_t i = 0; i < results.size(); ++i) {
    results[i]->sharding = outputs[i].sharding;
    Contents contents{std::move(results[i]), writes_[i].form.layout, writes_[i].form.narrowed};
    if (!writes_[i].link) {
      returned.push_back(std::move(contents));
      continue;
    }
    with_cell(*writes_[i].link, [&](tape::Cell& cell) {
      cell.replace(recording, std::move(contents));
      return true;
    });
  }
  return returned;
}

std::optional<std::string> CapturedStep::difference_from(const CapturedStep& earlier) const {
  require(op_ && earlier.op_, "a step has not been captured");
  if (op_->fingerprint != earlier.op_->fingerprint)
    return "its operators or their shapes differ from call to call";
  if (cells_ != earlier.cells_) return "it uses other tensors in each call; update its state in place";
  if (numbers_ != earlier.numbers_)
    return "numbers from the host differ from call to call; an optimizer that counts steps needs "
           "capturable=True or fused=True";
  const auto is_kept = [](const Written& written) {
    return written.link && written.is_new && is_alive(*written.link);
  };
  if (std::ranges::any_of(earlier.writes_, is_kept))
    return "something keeps a tensor from each call; return it instead";
  return std::nullopt;
}

std::optional<std::vector<DatumRef>> CapturedStep::current_operands(Recording& recording) const {
  std::vector<DatumRef> operands = constants_;
  for (const Read& read : reads_) {
    const bool is_as_it_was = with_cell(*read.link, [&](const tape::Cell& cell) {
      const Contents& contents = cell.contents(recording);
      if (!read.form.fits(contents)) return false;
      if (!read.operand) return true;
      DatumRef& operand = operands[*read.operand];
      if (!operand) operand = contents.datum;
      return operand == contents.datum && !operand->is_symbolic;
    });
    if (!is_as_it_was) return std::nullopt;
  }
  const auto is_gone = [](const Written& written) {
    return written.link && written.is_new && !is_alive(*written.link);
  };
  return std::ranges::any_of(writes_, is_gone) ? std::nullopt : std::optional(std::move(operands));
}

std::optional<Tensors> CapturedStep::replay() const {
  require(op_ != nullptr, "this step has not been captured");
  Recording recording(device_);
  auto operands = current_operands(recording);
  if (!operands) return std::nullopt;
  std::vector<Contents> made =
      record(recording, *std::move(operands), function_.fresh_scalars(device_, key_count_));
  Tensors tensors;
  for (const auto& [result, bytes, layout] : returned_) {
    tensors.emplace_back(make_tensor(make_storage(device_, bytes), to_torch(layout.type.dtype),
                                     layout.type.dims, layout.strides));
    if (result) cell_of(tensors.back()).replace(recording, std::move(made[*result]));
  }
  return tensors;
}

}  // namespace lazuli::aten
