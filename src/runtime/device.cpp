#include "runtime/device.h"

#include <array>
#include <complex>
#include <utility>
#include <vector>

#include "base/metrics.h"
#include "base/process.h"
#include "base/settings.h"
#include "base/timeline.h"
#include "runtime/conditions.h"
#include "runtime/remote_shards.h"
#include "tape/dry_run.h"
#include "tape/placeholder_error.h"
#include "tape/sharding_ops.h"
#include "tape/trace.h"
#include "tape/watch.h"

namespace lazuli::runtime {
namespace {

// What a loop that never reads or syncs may pile up. The records are some tens of megabytes, and a whole
// number of the pieces into which so long a tape is split.
constexpr size_t kMaxRecords = size_t{12} * 10080;
constexpr int64_t kMaxUploadedBytes = int64_t{256} << 20;

// A batch waits on the host for its padding. A weight that only has its dtype and rank should not.
constexpr int64_t kMostBytesHeld = int64_t{16} << 20;

constexpr const char* kReads = "it reads a tensor's value, or has an operator that runs on the CPU";

thread_local std::optional<std::string> why_not_flush;

void refuse_in_forked_child() {
  require(!process::forked(),
          "the XLA runtime was started before this process was forked, and cannot be used in it; start "
          "processes with the 'spawn' method, or fork before the first use of the device");
}

bool may_flush_unasked() { return !Device::in_step && !why_not_flush && tape::Trace::current() == nullptr; }

Latitude latitude_for(Cause cause, const Backend& backend) {
  using enum Latitude::Buckets;
  const bool is_free = settings::choice("LAZULI_COMPILE") == "auto";
  const std::string_view buckets = settings::choice("LAZULI_BUCKETS");
  return {
      .target = backend.target(),
      .is_for_read = cause == Cause::kRead,
      .may_replay = is_free && !Device::in_step && cause != Cause::kAskedForProgram && buckets != "always",
      .may_compile_in_background = is_free && settings::flag("LAZULI_BACKGROUND_COMPILE") &&
                                   (Device::must_repeat == nullptr || !Device::must_repeat()),
      .buckets = buckets == "auto"     ? kWhenSizesVary
                 : buckets == "always" ? kAlways
                                       : kNever};
}

void explain_flush(Cause cause, size_t records) {
  std::string why;
  if (cause == Cause::kRead) {
    const std::string* const name = tape::diagnostics::FallingBack::current();
    why = name != nullptr ? *name + " runs on the CPU" : "a value is read";
  }
  if (cause == Cause::kUnmarkedStep) why = "a training step ends, and the loop has no step marker";
  if (cause == Cause::kLimit) why = "too much has been recorded without a step marker";
  if (!why.empty())
    tape::diagnostics::post(tape::diagnostics::Topic::kExplanation,
                            fmt::format("unplanned flush of {} operators, because {}", records, why));
}

// One sample stands for a tensor, however many devices hold a part of it.
template <typename Fetch>
auto counted_download(int64_t size, Fetch fetch) {
  static auto& time = metrics::metric("TransferFromDeviceTime");
  static auto& bytes = metrics::metric("InboundData");
  const timeline::Span span("TransferFromDevice");
  const metrics::Stopwatch stopwatch;
  auto fetched = fetch();
  time.add(stopwatch.nanoseconds());
  bytes.add(static_cast<double>(size));
  return fetched;
}

std::vector<Rows> download_each(const tape::Datum& datum) {
  std::vector<Rows> shards{download(datum.buffer)};
  for (const pjrt::Buffer& buffer : datum.other_buffers) shards.push_back(download(buffer));
  return shards;
}

}  // namespace

Device::Recording::Recording(Device& device)
    : tape::Recording(device.tape_, device.queue_.history()),
      origin_(tape::diagnostics::current_origin()),
      lock_(device.lock()),
      device_(device) {
  watch_ = device.watch_;
  tape().origin.swap(origin_);
  if (timeline::enabled.load(std::memory_order_relaxed) && tape().empty()) [[unlikely]] {
    device.recording_since_ = timeline::start();
  }
}

Device::Recording::~Recording() {
  const bool is_long = tape().records().size() >= device_.records_at_last_check_ + kMaxRecords;
  device_.is_due_.store(is_long || is_eager.load(std::memory_order_relaxed), std::memory_order_relaxed);
}

tape::DatumRef& Device::Recording::effect_token() {
  if (tape::Trace* const trace = tape::Trace::current()) return trace->effect_token;
  if (tape::DryRun* const dry_run = tape::DryRun::current()) return dry_run->effect_token;
  tape::DatumRef& token = device_.effect_token_;
  // One that a failed execution made would pass the error on for ever.
  if (device_.queue_.take_breakdown() || !token || token->loss) {
    constexpr int32_t kZero = 0;
    token =
        std::make_shared<tape::Datum>(runtime::upload(device_.hardware_, &kZero, {hlo::DType::kInt32, {}}));
  }
  return token;
}

std::vector<tape::DatumRef> Device::Recording::append(const tape::OpRef& op,
                                                      std::vector<tape::DatumRef> operands,
                                                      std::span<const int64_t> scalars) {
  if (op->has_effect) {
    const bool may_run = tape::Trace::current() == nullptr && tape::DryRun::current() == nullptr;
    if (may_run && std::ranges::any_of(operands, &tape::Datum::is_symbolic))
      throw tape::PlaceholderError("{}: this tensor depends on a placeholder, so it has no value to send",
                                   op->name);
    operands.push_back(effect_token());
  }
  const auto appended = tape().append(op, operands, scalars);
  std::vector results(appended.begin(), appended.end());
  if (op->has_effect) {
    effect_token() = std::move(results.back());
    results.pop_back();
  }
  return results;
}

tape::DatumRef Device::Recording::shard(tape::TypedDatum value, const hlo::ShardingRef& sharding) {
  tape::Datum& datum = *value.datum;
  if (datum.is_placeholder && !datum.sharding && tape::Trace::current() == nullptr) datum.sharding = sharding;
  const bool is_so_already = datum.sharding && datum.sharding->text() == sharding->text();
  // A traced function does not know how its arguments will be sharded.
  if (is_so_already && !(datum.is_placeholder && tape::Trace::current() != nullptr)) return value.datum;
  if (!datum.host) return record_constraint(tape(), std::move(value), sharding);
  auto placed = std::make_shared<tape::Datum>(tape::Datum{.host = datum.host, .sharding = sharding});
  place(*placed, value.type, fleet());
  return placed;
}

void Device::spread_over(Fleet fleet, Lockstep* lockstep) {
  const auto held = lock();
  queue_.spread_over(std::move(fleet), lockstep);
}

tape::DatumRef Device::upload(std::span<const std::byte> data, const hlo::Type& type) {
  auto held = lock();
  if (watch_ != nullptr)
    watch_->uploads.add(std::string_view(reinterpret_cast<const char*>(data.data()), data.size()));
  const bool is_too_much = uploaded_bytes_ > kMaxUploadedBytes;
  const bool waits =
      queue_.fleet().size > 1 || (std::ssize(data) <= kMostBytesHeld && queue_.expects_to_pad(type));
  if (!tape_.empty()) uploaded_bytes_ += std::ssize(data);
  held.unlock();
  if (is_too_much && may_flush_unasked()) flush(Cause::kLimit);
  if (waits) return std::make_shared<tape::Datum>(tape::Datum{.host = hold_on_host(hardware_, data)});
  return std::make_shared<tape::Datum>(runtime::upload(hardware_, data.data(), type));
}

// Afterwards only a launch changes the datum, by moving it from the host into buffers.
void Device::compute(const tape::DatumRef& datum) {
  auto held = lock();
  if (watch_ != nullptr) watch_->refuse(kReads);
  if (datum->is_symbolic)
    throw tape::PlaceholderError("this tensor depends on a placeholder, so it has no value to read");
  if (datum->pending()) {
    held.unlock();
    flush(Cause::kRead);
    held.lock();
  }
  settle_through(held, datum->execution);
  queue_.reports().raise_for(*datum);
}

Rows Device::download(const tape::DatumRef& datum, const hlo::Type& type) {
  static auto& known_condition = metrics::counter("KnownCondition");
  auto held = lock();
  const bool may_spare_flush = datum->pending() && type.bytes() == 1 && !ends_a_round(tape_, {datum, type});
  const std::optional<Hash> recipe = may_spare_flush ? datum->recipe : std::nullopt;
  if (const std::byte* known = recipe ? known_conditions_.find(*recipe) : nullptr) {
    known_condition.add();
    return std::make_shared<const std::byte>(*known);
  }
  if (watch_ != nullptr) watch_->refuse(kReads);
  const tape::DryRun* const dry_run = tape::DryRun::current();
  const bool reads_zero = dry_run != nullptr && dry_run->reads_zero_for(*datum, type);
  held.unlock();
  if (reads_zero) {
    flush();
    return std::make_shared<const std::complex<double>>();  // The widest dtype.
  }
  if (const tape::DatumRef condition = may_spare_flush ? work_out_apart({datum, type}) : nullptr) {
    const Rows rows = condition->host->rows();
    held.lock();
    if (recipe) known_conditions_.insert(*recipe, *static_cast<const std::byte*>(rows.get()));
    return std::make_shared<const std::byte>(*static_cast<const std::byte*>(rows.get()));
  }
  compute(datum);
  held.lock();
  const std::shared_ptr<const tape::HostArray> host = datum->host;
  const hlo::ShardingRef sharding = datum->sharding;
  const hlo::Type stored = padded_type(type, datum->padding);
  held.unlock();
  Rows rows = counted_download(type.bytes(), [&] {
    if (host) return host->rows();
    if (!is_split(sharding)) return runtime::download(datum->buffer);
    require(!sharding->is_manual(),
            "a manually sharded tensor has a different value on each device; read its local shards, or call "
            "disable_manual_sharding");
    return join_shards(
        with_remote_shards(download_each(*datum), *datum, stored, queue_.fleet(), queue_.lockstep()), stored,
        *sharding);
  });
  rows = repadded(std::move(rows), type, datum->padding, nullptr);
  held.lock();
  if (recipe) known_conditions_.insert(*recipe, *static_cast<const std::byte*>(rows.get()));
  return rows;
}

std::pair<std::vector<Rows>, hlo::ShardingRef> Device::download_shards(const tape::DatumRef& datum,
                                                                       const hlo::Type& type) {
  const tape::Datum& plain = place_unpadded(datum, type);
  return {counted_download(type.bytes(), [&] { return download_each(plain); }), plain.sharding};
}

Rows Device::pin(const tape::DatumRef& datum, const hlo::Type& type) {
  const pjrt::Buffer& buffer = place_unpadded(datum, type).buffer;
  const auto ready = buffer.ready();
  ready->wait();
  if (const auto& error = ready->error()) throw Error(*error);
  return buffer.pin();
}

const tape::Datum& Device::place_unpadded(const tape::DatumRef& datum, const hlo::Type& type) {
  compute(datum);
  auto held = lock();
  tape::Datum* plain = with_padding(*datum, nullptr);
  if (plain == nullptr) {
    held.unlock();
    const Rows rows = download(datum, type);
    held.lock();
    plain = &keep_copy(*datum, copy_on_host(hardware_, *datum, rows, type, nullptr));
  }
  place(*plain, type, queue_.fleet());
  return *plain;
}

// Null unless that can be done. See conditions.h.
tape::DatumRef Device::work_out_apart(const tape::TypedDatum& condition) {
  if (backend_.replay == nullptr || why_not_flush || tape::Trace::current() != nullptr ||
      tape::DryRun::current() != nullptr || settings::choice("LAZULI_COMPILE") != "auto")
    return nullptr;
  auto held = lock();
  // Another rank may be waiting for a collective that is on the tape.
  const bool must_flush = queue_.fleet().spans_processes() || (effect_token_ && effect_token_->pending());
  if (!condition.datum->pending() || must_flush) return nullptr;
  const std::optional<tape::Slice> slice = condition_apart(tape_, condition);
  // One that is all of the tape splits no step. But a library that tests in one place tests in others too,
  // and those would be compiled only when nothing else happens to be pending.
  if (!slice || (slice->graph.ops.size() == tape_.records().size() && !has_worked_apart_)) return nullptr;
  has_worked_apart_ = true;
  held.unlock();
  std::vector<tape::DatumRef> inputs;
  for (size_t i = 0; i < slice->inputs.size(); ++i) {
    const hlo::Type& type = slice->graph.inputs[i].type;
    inputs.push_back(copy_on_host(hardware_, {}, download(slice->inputs[i], type), type, nullptr));
  }
  tape::DatumRef result = replay_apart(*slice, inputs, backend_, hardware_);
  if (result) metrics::counter("ReplayedCondition").add();
  return result;
}

bool Device::has_pending_effects() {
  const auto held = lock();
  return effect_token_ && effect_token_->pending();
}

void Device::launch_pending_effects() {
  if (!why_not_flush && tape::Trace::current() == nullptr && has_pending_effects()) flush();
}

void Device::flush_unasked() {
  if (!may_flush_unasked()) return;
  if (is_eager) return flush();
  auto held = lock();
  // Much of it may be dead.
  tape_.prune();
  queue_.history().forget_expired();
  const bool is_long = tape_.records().size() >= records_at_last_check_ + kMaxRecords / 2;
  held.unlock();
  if (is_long) flush(Cause::kLimit);
}

void Device::end_unmarked_step() {
  has_unmarked_step_ended = false;
  if (may_flush_unasked()) flush(Cause::kUnmarkedStep);
}

void Device::flush(Cause cause) {
  has_unmarked_step_ended = false;
  tape::diagnostics::read_settings();
  const Latitude latitude = latitude_for(cause, backend_);
  auto held = lock();
  queue_.launched.reset();
  tape_.prune();
  std::vector<tape::Tape> conditions;
  tape::DryRun* const dry_run = tape::DryRun::current();
  // An open trace still needs its records.
  if (dry_run != nullptr && tape::Trace::current() == nullptr)
    dry_run->flush(tape_, queue_.fleet().size, cause == Cause::kRead ? &conditions : nullptr);
  int64_t began = 0;
  if (tape_.has_runnable() && (dry_run == nullptr || cause == Cause::kRead)) {
    if (why_not_flush)
      fail("{}, but this line needs its pending work to run, which would split it", *why_not_flush);
    if (watch_ != nullptr) watch_->refuse("it launches a part of its work before it ends");
    if (cause == Cause::kUnmarkedStep || cause == Cause::kLimit) metrics::counter("AutomaticFlush").add();
    timeline::add("Record", std::exchange(recording_since_, 0));
    began = timeline::start();
    tape::Tape runnable = tape_.take_runnable();
    if (tape::diagnostics::explains()) explain_flush(cause, runnable.records().size());
    queue_.add(std::move(runnable), latitude);
  }
  for (tape::Tape& piece : conditions) queue_.add(std::move(piece), latitude);
  records_at_last_check_ = tape_.records().size();
  uploaded_bytes_ = 0;
  while (const auto obstacle = queue_.advance()) {
    held.unlock();
    tape::diagnostics::deliver();
    obstacle->done() ? allow_interruption() : obstacle->wait();
    held.lock();
  }
  const std::vector<Undone> undone = queue_.take_undone();
  held.unlock();
  timeline::add("Flush", began);
  if (undo_listener != nullptr) std::ranges::for_each(undone, undo_listener);
  tape::diagnostics::deliver();
  held.lock();
  queue_.reports().raise_failure();
}

void Device::forbid_flush(std::optional<std::string> reason) { why_not_flush = std::move(reason); }

void Device::wait() {
  auto held = lock();
  settle_through(held, queue_.executions());
  queue_.reports().raise_failure();
  queue_.reports().raise_fault();
}

void Device::settle() {
  auto held = lock();
  settle_through(held, queue_.executions());
}

void Device::settle_through(std::unique_lock<std::mutex>& held, int64_t execution) {
  while (const auto completion = queue_.unfinished_through(execution)) {
    held.unlock();
    completion->wait();
    held.lock();
  }
}

std::optional<Hash> Device::last_flushed() {
  const auto held = lock();
  return queue_.launched;
}

std::unique_lock<std::mutex> Device::lock() {
  refuse_in_forked_child();
  return std::unique_lock(mutex_);
}

}  // namespace lazuli::runtime
