// The part of the queue that runs a job on the host, record by record.
#include <algorithm>
#include <utility>

#include "base/attempt.h"
#include "base/metrics.h"
#include "base/process.h"
#include "base/timeline.h"
#include "runtime/graph_traits.h"
#include "runtime/profile.h"
#include "runtime/queue.h"
#include "tape/access.h"

namespace lazuli::runtime {
namespace {

// After so long, a replay lets other threads and Ctrl-C in.
constexpr double kReplayPauseNanoseconds = 50e6;

std::shared_ptr<const Completion> no_wait() {
  auto completion = std::make_shared<Completion>();
  completion->finish();
  return completion;
}

// The C library maps such an array afresh, on top of all the smaller ones that it keeps after they are freed.
bool makes_large_array(const tape::Op& op) {
  constexpr int64_t kLargeArrayBytes = int64_t{128} << 20;
  return op.role == tape::Op::Role::kOperator &&
         std::ranges::any_of(op.result_types,
                             [](const hlo::Type& type) { return type.bytes() >= kLargeArrayBytes; });
}

// The error that has taken one of these values, if any.
std::shared_ptr<const Error> failure_among(std::span<const tape::DatumRef> data) {
  for (const tape::DatumRef& datum : data) {
    if (datum->loss) return datum->loss;
    if (!datum->buffer) continue;
    const auto ready = datum->buffer.ready();
    if (const auto& error = ready->done() ? ready->error() : std::nullopt)
      return std::make_shared<const Error>(*error);
  }
  return nullptr;
}

}  // namespace

// Gives the record copies of the operands that the host cannot read as they lie. Returns what to wait for
// first.
std::shared_ptr<const Completion> Queue::fetch_operands(Job& job, const tape::Record& record) {
  const auto operands = job.tape.operands(record);
  for (size_t i = 0; i < operands.size(); ++i) {
    const tape::Datum& operand = *operands[i];
    if (!operand.buffer || (!operand.padding && fleet_.shares_host_memory)) continue;
    tape::DatumRef& copy = job.fetched[operands[i]];
    if (!copy) {
      if (auto obstacle = job.downloads.start(operand)) return obstacle;
      const hlo::Type& type = record.op->operand_types[i];
      const auto error = error_of([&] {
        const Rows rows = repadded(job.downloads.take(operand, type), type, operand.padding, nullptr);
        copy = copy_on_host(*fleet_.own.front(), operand, rows, type, nullptr);
      });
      if (error)
        copy = std::make_shared<tape::Datum>(tape::Datum{.loss = std::make_shared<const Error>(*error)});
    }
    job.tape.replace_operand(record, i, copy);
  }
  return nullptr;
}

// Makes jobs, ahead of the rest, of some records that a replay has declined. The host would round random
// numbers otherwise than the device, so there one program draws a vector that is long enough, and the host
// shapes it.
void Queue::hand_to_compiler(Job& job, size_t first, size_t end) {
  static const hlo::Dims kLengthsOfDraws{1 << 16, 1 << 20};
  Job alone{.tape = job.tape.take(first, end), .latitude = job.latitude, .flush = job.flush, .is_new = false};
  alone.latitude.may_replay = false;
  const tape::Record& record = alone.tape.records().front();
  const hlo::Type type = record.op->result_types.front();
  const bool may_share = end == first + 1 && job.latitude.buckets != Latitude::Buckets::kNever &&
                         type.numel() > 1 && type.numel() <= kLengthsOfDraws.back();
  if (const tape::OpRef flat = may_share ? record.op->as_flat_draw() : nullptr) {
    tape::Tape drawing, shaping;
    tape::DatumRef drawn = drawing.append(flat, {}, alone.tape.scalars(record)).front();
    drawn->buckets = {{0, kLengthsOfDraws}};
    const tape::Layout vector = tape::Layout::row_major(flat->result_types.front()),
                       shaped = tape::Layout::row_major(type);
    shaping.append(tape::Access::get(tape::Access::Kind::kRead, &vector, shaped.view()), {&drawn, 1});
    shaping.adopt_result(alone.tape.results(record).front());
    jobs_.push_front(
        {.tape = std::move(shaping), .latitude = job.latitude, .is_new = false, .next_to_replay = 0});
    alone.tape = std::move(drawing);
  }
  jobs_.push_front(std::move(alone));
}

// Returns null once the job is done, and otherwise what to wait for.
std::shared_ptr<const Completion> Queue::replay(Job& job) {
  static auto& time = metrics::metric("ReplayTime");
  const timeline::Span span("Replay");
  const metrics::Stopwatch stopwatch;
  const std::vector<tape::Record>& records = job.tape.records();
  size_t next = job.next_to_replay.value_or(0);
  std::shared_ptr<const Completion> obstacle;
  while (next < records.size() && stopwatch.nanoseconds() < kReplayPauseNanoseconds) {
    const tape::Record& record = records[next];
    obstacle = fetch_operands(job, record);
    if (obstacle) break;
    if (makes_large_array(*record.op)) process::release_free_memory();
    // Once an index has been out of range, kernels that trust an earlier check of it are not safe.
    const bool is_suspect = reports_.is_suspect(job.tape, record);
    const int64_t began = timeline::start();
    if (!is_suspect && backend_.replay(job.tape, record, *fleet_.own.front())) {
      profile::add_replayed(record, began);
      job.tape.release(next++);
    } else if (const auto loss = failure_among(job.tape.operands(record))) {
      for (const tape::DatumRef& result : job.tape.results(record)) result->loss = loss;
      job.tape.release(next++);
    } else {
      const size_t first = next++;
      while (next < records.size() && (is_suspect || needs_compiler(*records[next].op))) ++next;
      hand_to_compiler(job, first, next);
      break;
    }
  }
  job.next_to_replay = next;
  job.replay_nanoseconds += stopwatch.nanoseconds();
  if (next < records.size() || &job != &jobs_.front()) return obstacle ? obstacle : no_wait();
  time.add(job.replay_nanoseconds);
  return nullptr;
}

}  // namespace lazuli::runtime
