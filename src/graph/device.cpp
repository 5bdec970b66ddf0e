#include "graph/device.h"

#include <array>
#include <limits>
#include <utility>
#include <vector>

#include "base/metrics.h"
#include "base/process.h"

namespace lazuli::graph {
namespace {

// One step runs while the next is recorded and queued. More would only hold more memory.
constexpr size_t kMaxInFlight = 2;

// How often a job is tried again without the ops that were blamed, before all of it is lost.
constexpr int kMaxRetries = 3;

thread_local std::optional<std::string> why_not_flush;

PJRT_Buffer_Type pjrt_type(hlo::DType dtype) {
  switch (dtype) {
    using enum hlo::DType;
      // clang-format off
    case kBool: return PJRT_Buffer_Type_PRED;
    case kUInt8: return PJRT_Buffer_Type_U8;
    case kUInt16: return PJRT_Buffer_Type_U16;
    case kUInt32: return PJRT_Buffer_Type_U32;
    case kUInt64: return PJRT_Buffer_Type_U64;
    case kInt8: return PJRT_Buffer_Type_S8;
    case kInt16: return PJRT_Buffer_Type_S16;
    case kInt32: return PJRT_Buffer_Type_S32;
    case kInt64: return PJRT_Buffer_Type_S64;
    case kFloat8E4M3FN: return PJRT_Buffer_Type_F8E4M3FN;
    case kFloat8E5M2: return PJRT_Buffer_Type_F8E5M2;
    case kFloat16: return PJRT_Buffer_Type_F16;
    case kBFloat16: return PJRT_Buffer_Type_BF16;
    case kFloat32: return PJRT_Buffer_Type_F32;
    case kFloat64: return PJRT_Buffer_Type_F64;
    case kComplex64: return PJRT_Buffer_Type_C64;
    case kComplex128: return PJRT_Buffer_Type_C128;
      // clang-format on
  }
  return PJRT_Buffer_Type_INVALID;
}

void refuse_in_forked_child() {
  require(!process::forked(),
          "the XLA runtime was started before this process was forked, and cannot be used in it; start "
          "processes with the 'spawn' method, or fork before the first use of the device");
}

void raise_once(std::optional<Error>& error) {
  if (const auto taken = std::exchange(error, std::nullopt)) throw Error(*taken);
}

}  // namespace

DatumRef Device::upload(std::span<const std::byte> data, const hlo::Type& type) {
  static auto& time = metrics::metric("TransferToDeviceTime");
  static auto& bytes = metrics::metric("OutboundData");
  refuse_in_forked_child();
  const metrics::Stopwatch stopwatch;
  auto datum = std::make_shared<Datum>();
  datum->buffer = hardware_.upload(data, pjrt_type(type.dtype), type.dims);
  time.add(stopwatch.nanoseconds());
  bytes.add(static_cast<double>(data.size()));
  return datum;
}

std::shared_ptr<const void> Device::download(const DatumRef& datum) {
  static auto& time = metrics::metric("TransferFromDeviceTime");
  static auto& bytes = metrics::metric("InboundData");
  static auto& known_condition = metrics::counter("KnownCondition");
  std::optional<Hash> recipe;
  if (auto held = lock(); datum->pending()) {
    recipe = datum->recipe;
    if (const std::byte* known = recipe ? known_conditions_.find(*recipe) : nullptr) {
      known_condition.add();
      return std::make_shared<const std::byte>(*known);
    }
    held.unlock();
    flush();
  }
  // The datum is settled now, so its fields no longer change.
  if (datum->loss)
    fail(datum->loss->kind(), "this tensor's value was lost to an earlier error: {}", datum->loss->what());
  const metrics::Stopwatch stopwatch;
  wait_through(datum->execution);
  const auto ready = datum->buffer.ready();
  ready->wait();
  if (const auto& error = ready->error()) throw Error(*error);
  auto contents = datum->buffer.contents();
  time.add(stopwatch.nanoseconds());
  bytes.add(static_cast<double>(datum->buffer.bytes()));
  if (recipe && datum->buffer.bytes() == 1) {
    const auto held = lock();
    known_conditions_.insert(*recipe, *static_cast<const std::byte*>(contents.get()));
  }
  return contents;
}

DatumRef& Device::Recording::effect_token() {
  DatumRef& token = device_.effect_token_;
  if (!token || token->loss) {
    constexpr std::array<int32_t, 1> kZero{};
    token = device_.upload(std::as_bytes(std::span(kZero)), {hlo::DType::kInt32, {}});
  }
  return token;
}

bool Device::has_pending_effects() {
  const auto held = lock();
  return effect_token_ && effect_token_->pending();
}

void Device::flush() {
  auto held = lock();
  last_flushed_.reset();
  tape_.prune();
  if (!tape_.empty()) {
    if (why_not_flush)
      fail("{}, but this line needs its pending work to run, which would split it", *why_not_flush);
    for (Tape& piece : std::exchange(tape_, {}).split()) queue_.push_back({std::move(piece)});
  }
  while (const auto obstacle = advance()) {
    held.unlock();
    obstacle->wait();
    held.lock();
  }
  raise_once(failure_);
}

void Device::forbid_flush(std::optional<std::string> reason) { why_not_flush = std::move(reason); }

void Device::wait() { wait_through(std::numeric_limits<int64_t>::max()); }

std::optional<Hash> Device::last_flushed() {
  const auto held = lock();
  return last_flushed_;
}

std::unique_lock<std::mutex> Device::lock() {
  refuse_in_forked_child();
  return std::unique_lock(mutex_);
}

// Launches queued jobs until none is left, or returns what the next one has to wait for.
std::shared_ptr<const Completion> Device::advance() {
  while (!queue_.empty()) {
    Job& job = queue_.front();
    if (!job.program) {
      job.tape.prune();
      if (job.tape.empty()) {
        queue_.pop_front();
        continue;
      }
      job.bound = bind(job.tape);
      job.program = compiler_.program_for(std::move(job.bound.graph));
    }
    const Completion& compiled = job.program->compiled;
    if (!compiled.done()) return {job.program, &compiled};
    if (const auto& error = compiled.error()) {
      give_up_on(job, *error);
      continue;
    }
    retire_finished();
    if (in_flight_.size() >= kMaxInFlight) return in_flight_.front().completion;
    try {
      launch(job);
      queue_.pop_front();
    } catch (const Error& error) {
      give_up_on(job, error);
    }
  }
  return nullptr;
}

void Device::launch(Job& job) {
  static auto& time = metrics::metric("ExecuteTime");
  std::vector<PJRT_Buffer*> arguments;
  arguments.reserve(job.bound.inputs.size() + 1);
  for (const Datum* input : job.bound.inputs) arguments.push_back(input->buffer.handle());
  pjrt::Buffer packed;
  if (const auto scalars = job.tape.scalars(); !scalars.empty()) {
    packed = hardware_.upload(std::as_bytes(scalars), PJRT_Buffer_Type_S64, hlo::Dims{std::ssize(scalars)});
    arguments.push_back(packed.handle());
  }
  const Program& program = *job.program;
  auto execution = program.executable->execute(std::array{&hardware_}, arguments, program.result_bytes,
                                               [sample = time.add(0), stopwatch = metrics::Stopwatch()] {
                                                 time.amend(sample, stopwatch.nanoseconds());
                                               });

  Run& run = in_flight_.emplace_back(Run{++executions_, job.program, std::move(execution.completion)});
  if (!program.faults.empty()) run.fault = std::move(execution.outputs.back());
  for (size_t i = 0; Datum* output : job.bound.outputs) {
    output->buffer = std::move(execution.outputs[i++]);
    output->execution = run.number;
  }
  last_flushed_ = Hasher().add(last_flushed_.value_or(Hash{})).add(program.key).finish();
}

// Loses the results of the ops to blame. The next round prunes what depends on them, and runs the rest.
void Device::give_up_on(Job& job, const Error& error) {
  if (!failure_) failure_ = error;
  const auto program = std::exchange(job.program, nullptr);
  const bool lose_all = program->culprits.empty() || ++job.failures > kMaxRetries;
  job.tape.lose([&](const Op& op) { return lose_all || program->culprits.contains(op.fingerprint); },
                std::make_shared<const Error>(error));
}

void Device::retire_finished() {
  while (!in_flight_.empty() && in_flight_.front().completion->done()) {
    const Run run = std::move(in_flight_.front());
    in_flight_.pop_front();
    if (const auto& error = run.completion->error()) {
      if (!failure_) failure_ = error;
      effect_token_.reset();  // It has failed too, and would pass the error on for ever.
      continue;
    }
    if (fault_ || !run.fault) continue;
    const int32_t code = *static_cast<const int32_t*>(run.fault.contents().get());
    if (code != 0) fault_ = run.program->faults.at(code - 1);
  }
}

void Device::wait_through(int64_t execution) {
  auto held = lock();
  execution = std::min(execution, executions_);
  for (retire_finished(); !in_flight_.empty() && in_flight_.front().number <= execution; retire_finished()) {
    const auto completion = in_flight_.front().completion;
    held.unlock();
    completion->wait();
    held.lock();
  }
  raise_once(failure_);
  raise_once(fault_);
}

}  // namespace lazuli::graph
