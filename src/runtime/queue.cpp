#include "runtime/queue.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/attempt.h"
#include "base/metrics.h"
#include "base/process.h"
#include "base/settings.h"
#include "base/timeline.h"
#include "compile/inspection.h"
#include "hlo/scalars.h"
#include "runtime/launch_terms.h"
#include "runtime/memory_blame.h"
#include "runtime/profile.h"

namespace lazuli::runtime {
namespace {

// One step runs while the next is recorded and queued. More would only hold more memory.
constexpr size_t kMaxInFlight = 2;
// A launch allocates at once. A program that takes this much runs for so long that launching it late costs
// nothing.
constexpr int64_t kLargeProgramBytes = int64_t{64} << 20;

// How often a job is tried again without the ops that were blamed, before all of it is lost.
constexpr int kMaxRetries = 3;

// By the device's position among this process's.
pjrt::Buffer& buffer_on(tape::Datum& datum, int64_t device) {
  return device == 0 ? datum.buffer : datum.other_buffers[device - 1];
}

pjrt::Buffer upload_scalars(pjrt::Device& device, std::span<const int64_t> words, const hlo::Target& target) {
  if (target.has.wide_scalars)
    return device.upload(std::as_bytes(words), PJRT_Buffer_Type_S64, hlo::Dims{std::ssize(words)});
  const std::vector<uint32_t> rows = hlo::narrow_scalars(words);
  return device.upload(std::as_bytes(std::span(rows)), PJRT_Buffer_Type_U32, hlo::Dims{std::ssize(rows)});
}

void count_launch(const compile::Program& program, const buckets::PaddedGraph* padded) {
  static auto& hits = metrics::counter("CachedCompile");
  if (program.has_run.exchange(true)) hits.add();
  if (padded == nullptr) return;
  metrics::counter("PaddedLaunch").add();
  metrics::metric("PaddedFlops").add(padded->flops);
  metrics::metric("UnpaddedFlops").add(padded->true_flops);
}

void save_graph(const tape::Graph& graph, std::span<const int64_t> scalars,
                const compile::Compiler& compiler) {
  tape::diagnostics::post(tape::diagnostics::Topic::kGraph,
                          [graph, words = std::vector(scalars.begin(), scalars.end()), &compiler] {
                            return print_graph(graph, words, settings::choice("XLA_SAVE_TENSORS_FMT"),
                                               compiler);
                          });
}

}  // namespace

void Queue::spread_over(Fleet fleet, Lockstep* lockstep) {
  fleet_ = std::move(fleet);
  lockstep_ = lockstep;
}

void Queue::add(tape::Tape tape, const Latitude& latitude) {
  ++flushes_;
  for (tape::Tape& piece : std::move(tape).split()) {
    moving_views_.generalize(piece);
    jobs_.push_back({std::move(piece), latitude, flushes_});
  }
}

std::shared_ptr<const Completion> Queue::advance() {
  while (!jobs_.empty()) {
    Job& job = jobs_.front();
    if (!job.program && !job.next_to_replay) {
      job.tape.prune();
      if (job.tape.empty()) {
        jobs_.pop_front();
        continue;
      }
      plan(job);
      continue;
    }
    retire_finished();
    if (job.next_to_replay) {
      if (!in_flight_.empty()) return in_flight_.front().awaited();
      if (auto obstacle = replay(job)) return obstacle;
      jobs_.pop_front();
      continue;
    }
    const Completion& compiled = job.program->compiled;
    if (!compiled.done()) {
      if (!std::exchange(job.has_looked_ahead, true)) look_ahead();
      return {job.program, &compiled};
    }
    if (lockstep_ != nullptr && !job.agreed_scalars) {
      if (auto obstacle = agree_on(job)) return obstacle;
      continue;
    }
    if (const auto& error = compiled.error()) {
      give_up_on(job, *error);
      continue;
    }
    job.profiled = timeline::enabled ? compiler_.profiled(job.program) : nullptr;
    if (job.profiled && !job.profiled->compiled.done()) return {job.profiled, &job.profiled->compiled};
    if (in_flight_.size() >= most_in_flight(*job.program)) return in_flight_.front().awaited();
    try {
      if (auto obstacle = restage(job)) return obstacle;
      launch(job);
      jobs_.pop_front();
    } catch (const Error& error) {
      give_up_on(job, error);
    }
  }
  open_.has_runnable() ? history_.forget_expired() : history_.clear();
  return nullptr;
}

void Queue::plan(Job& job) {
  static auto& replays = metrics::counter("Replay");
  job.bound = bind(job.tape, fleet_.size);
  job.agreed_scalars.reset();
  tape::Graph& graph = job.bound.graph;
  graph.target = job.latitude.target;
  job.key = graph.key();
  const bool is_new = std::exchange(job.is_new, false);
  Way way = chooser_.choose({job.tape, job.bound, job.key, job.latitude, job.flush, is_new});
  if (!way.cuts.empty()) return cut_up(way.cuts);
  if (is_new && tape::diagnostics::saves_graphs()) save_graph(graph, job.tape.scalars(), compiler_);
  job.program = std::move(way.program);
  job.padded = std::move(way.padded);
  if (job.program) return;
  replays.add();
  has_replayed_ = true;
  job.next_to_replay = 0;
}

// Replaces the first job by these ops of it, and the runs between them.
void Queue::cut_up(std::span<const size_t> ops) {
  Job whole = std::move(jobs_.front());
  jobs_.pop_front();
  size_t end = whole.tape.records().size();
  const auto take_from = [&](size_t first) {
    if (first < end) jobs_.push_front({whole.tape.take(first, end), whole.latitude, whole.flush});
    end = first;
  };
  for (const size_t op : std::views::reverse(ops)) {
    take_from(op + 1);
    take_from(op);
  }
  take_from(0);
}

// Has the next jobs compiled while the first is. Under SPMD a graph depends on how the one before shards its
// results.
void Queue::look_ahead() {
  constexpr size_t kMostJobs = 4;
  std::vector<const tape::Tape*> earlier{&jobs_.front().tape};
  for (Job& job : jobs_ | std::views::drop(1) | std::views::take(fleet_.size == 1 ? kMostJobs : 0)) {
    if (!job.is_new || (job.latitude.may_replay && backend_.shares_host_memory())) return;
    tape::Graph graph = tape::bind(job.tape, 1, earlier).graph;
    graph.target = job.latitude.target;
    chooser_.prepare(graph);
    earlier.push_back(&job.tape);
  }
}

// Sees to it that each input has the padding that the program wants, or a copy that has. Returns what to wait
// for first.
std::shared_ptr<const Completion> Queue::restage(Job& job) {
  const auto wanted = [&](size_t i) { return job.padded ? job.padded->inputs[i] : nullptr; };
  std::vector<size_t> misfits;
  std::shared_ptr<const Completion> obstacle;
  for (size_t i = 0; i < job.bound.inputs.size(); ++i) {
    tape::Datum& input = *job.bound.inputs[i];
    if ((!job.padded && !input.padding) || with_padding(input, wanted(i)) != nullptr) continue;
    misfits.push_back(i);
    if (auto copying = job.downloads.start(input)) obstacle = std::move(copying);
  }
  if (obstacle) return obstacle;
  for (const size_t i : misfits) {
    tape::Datum& input = *job.bound.inputs[i];
    const hlo::Type& type = job.bound.graph.inputs[i].type;
    if (input.execution == 0) padded_uploads_.emplace(type.dtype, type.rank());
    const Rows rows = repadded(job.downloads.take(input, type), type, input.padding, wanted(i));
    keep_copy(input, copy_on_host(*fleet_.own.front(), input, rows, type, wanted(i)));
  }
  return nullptr;
}

// After the compile, so that no device waits in a collective for a process that is still compiling, or that
// failed to. Returns what to wait for, or null once the job has moved on.
std::shared_ptr<const Completion> Queue::agree_on(Job& job) {
  const tape::Graph& graph = job.bound.graph;
  if (!job.meeting)
    job.meeting = lockstep_->propose(propose_launch(job.tape, graph, *job.program, compiler_.overrides()));
  if (!job.meeting->ended.done()) return {job.meeting, &job.meeting->ended};
  const auto meeting = std::exchange(job.meeting, nullptr);
  Settlement settlement;
  auto error = meeting->ended.error();
  if (!error) error = error_of([&] { settlement = settle_launch(job.tape, graph, *meeting); });
  if (error) {
    job.failures = kMaxRetries;  // No part of it can run alone.
    give_up_on(job, *error);
  } else if (settlement.kept.empty()) {
    job.agreed_scalars = std::move(settlement.scalars);
  } else {
    job.kept_for_peers = std::move(settlement.kept);
    job.program = nullptr;
  }
  return nullptr;
}

size_t Queue::most_in_flight(const compile::Program& program) const {
  // A back end's own transport could not tell two programs' messages apart.
  const bool uses_transport = fleet_.spans_processes() && backend_.has_transport();
  return program.allocated_bytes >= kLargeProgramBytes || uses_transport ? 1 : kMaxInFlight;
}

void Queue::launch(Job& job) {
  static auto& time = metrics::metric("ExecuteTime");
  const compile::Program& program = *job.program;
  // A program takes its memory in one piece, and so cannot use the many that replays have left free.
  if (!program.has_run && program.allocated_bytes >= kLargeProgramBytes / 4 &&
      std::exchange(has_replayed_, false))
    process::release_free_memory();
  // One that was queued before SPMD began is for the first device.
  const Fleet fleet = program.partitions > 1 ? fleet_
                                             : Fleet{.own = {fleet_.own.front()},
                                                     .shares_host_memory = fleet_.shares_host_memory};
  const hlo::Dims order = fleet.own_in(program.device_order);
  std::vector<pjrt::Device*> devices;
  devices.reserve(order.size());
  for (const int64_t own : order) devices.push_back(fleet.own[own]);
  std::span<const int64_t> scalars = job.agreed_scalars ? *job.agreed_scalars : job.tape.scalars();
  const std::vector<int64_t> with_sizes = job.padded ? job.padded->scalars(scalars) : std::vector<int64_t>();
  if (job.padded) scalars = with_sizes;
  for (size_t i = 0; i < job.bound.inputs.size(); ++i) {
    tape::Datum*& input = job.bound.inputs[i];
    if (job.padded || input->padding)
      input = with_padding(*input, job.padded ? job.padded->inputs[i] : nullptr);
    place(*input, program.inputs[i].type, fleet);
  }

  std::vector<PJRT_Buffer*> arguments;
  std::vector<pjrt::Buffer> packed;
  arguments.reserve((job.bound.inputs.size() + 1) * devices.size());
  for (const int64_t device : order) {
    for (const int32_t i : program.input_of_parameter)
      arguments.push_back(buffer_on(*job.bound.inputs[i], device).handle());
    if (!scalars.empty()) {
      packed.push_back(upload_scalars(*fleet.own[device], scalars, job.latitude.target));
      arguments.push_back(packed.back().handle());
    }
  }
  const bool is_timed = job.profiled && job.profiled->executable;
  const auto end =
      job.profiled ? profile::note_launch(devices[0]->plugin(), job.profiled, job.tape) : nullptr;
  auto execution =
      (is_timed ? job.profiled->executable : program.executable)
          ->execute(devices, arguments, program.result_sizes,
                    [this, end, sample = time.add(0), stopwatch = metrics::Stopwatch(),
                     began = timeline::start(), is_large = program.allocated_bytes >= kLargeProgramBytes] {
                      if (is_large) backend_.note_large_program_ended();
                      time.amend(sample, stopwatch.nanoseconds());
                      if (end) *end = timeline::now();
                      timeline::add("Execute", began, timeline::kNoThread);
                    });

  const size_t result_count = program.result_sizes.size();
  Run& run = in_flight_.emplace_back(Run{++executions_, job.program, std::move(execution.completion)});
  for (size_t i = 0; i < job.bound.inputs.size(); ++i) {
    if (program.inputs[i].donation == tape::Graph::kKept) continue;
    run.donated.push_back(std::move(job.bound.inputs[i]->buffer));
    std::ranges::move(job.bound.inputs[i]->other_buffers, std::back_inserter(run.donated));
  }
  for (pjrt::Buffer& buffer : run.donated) buffer.stop_counting();
  if (!program.faults.empty()) run.fault = std::move(execution.outputs[result_count - 1]);
  chooser_.note_launch(run.number, job.bound, job.key);
  watch_faults(run, job);
  for (size_t i = 0; i < job.bound.outputs.size(); ++i) {
    tape::Datum& output = *job.bound.outputs[i];
    output.other_buffers.resize(order.size() - 1);
    for (size_t position = 0; const int64_t device : order)
      buffer_on(output, device) = std::move(execution.outputs[position++ * result_count + i]);
    // Of two ways to write one sharding, the user's is kept.
    if (fleet.size > 1 &&
        (!output.sharding || key_of(output.sharding) != key_of(program.result_shardings[i])))
      output.sharding = program.result_shardings[i];
    if (job.padded) output.padding = job.padded->outputs[i];
    output.execution = run.number;
    output.output = static_cast<int32_t>(i);
  }
  launched = Hasher().add(launched.value_or(Hash{})).add(job.padded ? job.key : program.key).finish();
  count_launch(program, job.padded.get());
}

void Queue::watch_faults(Run& run, Job& job) const {
  if (run.fault && !run.fault.is_in_host_memory()) run.fault_copy = run.fault.start_copy_to_host();
  for (const compile::FaultSite& site : run.program->faults)
    run.fault_threads.push_back(job.tape.records()[site.op].thread);
  if (!reports_.has_untold_fault() &&
      std::ranges::none_of(in_flight_, [](const Run& other) { return bool(other.fault); }))
    return;
  run.graph = std::move(job.bound.graph);
  run.inputs.reserve(job.bound.inputs.size());
  for (const tape::Datum* const input : job.bound.inputs) run.inputs.push_back(Reports::Source::of(*input));
}

// Loses the results of the records to blame. The next round prunes what depends on them, and runs the rest.
void Queue::give_up_on(Job& job, const Error& error) {
  const auto program = std::exchange(job.program, nullptr);
  job.kept_for_peers.clear();
  if (std::exchange(job.padded, nullptr)) {
    // It may fit, or compile, at its true sizes.
    if (error.kind() != ErrorKind::kOutOfMemory) metrics::counter("PaddingRefused").add();
    compile::Explainer::note_refusal(error);
    job.latitude.buckets = Latitude::Buckets::kNever;
    return;
  }
  std::optional<MemoryBlame> memory;
  if (error.kind() == ErrorKind::kOutOfMemory)
    memory = blame_for_memory(job.tape, job.bound, compiler_.memory_limit(), error);
  const auto loss = std::make_shared<const Error>(memory ? memory->error : error);
  const bool loses_all = (!memory && program->culprits.empty()) || ++job.failures > kMaxRetries;
  const tape::Record* first = nullptr;
  for (const tape::Record& record : job.tape.records()) {
    const bool is_guilty = memory ? std::ranges::binary_search(memory->positions, record.position)
                                  : program->culprits.contains(record.op->fingerprint);
    if (!loses_all && !is_guilty) continue;
    for (const tape::DatumRef& result : job.tape.results(record)) result->loss = loss;
    reports_.add_failure(loss, record.thread);
    if (first == nullptr) first = &record;
  }
  if (first != nullptr) undo_from(*first, loss);
}

void Queue::undo_from(const tape::Record& record, const std::shared_ptr<const Error>& loss) {
  for (Job& job : jobs_) job.tape.spread_losses();
  open_.spread_losses();
  std::vector<uint64_t> addresses = history_.undo_from(record.position, record.thread);
  // Old values raise nothing when they are read, so the thread that flushes must hear of this too.
  if (!addresses.empty()) reports_.add_failure(loss, process::thread_number());
  undone_.push_back({record.position, std::move(addresses)});
}

void Queue::retire_finished() {
  while (!in_flight_.empty() && in_flight_.front().has_finished()) {
    const Run run = std::move(in_flight_.front());
    in_flight_.pop_front();
    const auto& error = run.completion->error() ? run.completion->error() : run.awaited()->error();
    if (error) {
      reports_.add_failure(std::make_shared<const Error>(*error), Reports::kAnyThread);
      has_broken_down_ |= run.completion->error().has_value();
      continue;
    }
    std::vector<Reports::Found> faults;
    if (run.fault) {
      const Rows flags = run.fault_copy.rows ? run.fault_copy.rows : run.fault.contents();
      for (size_t i = 0; i < run.fault_threads.size(); ++i) {
        if (static_cast<const int32_t*>(flags.get())[i] != 0)
          faults.push_back({&run.program->faults[i], run.fault_threads[i]});
      }
    }
    // Without its graph, it was launched when there was no fault to follow.
    if (!run.graph.ops.empty()) reports_.add_execution(run.number, run.graph, run.inputs, faults);
  }
}

std::shared_ptr<const Completion> Queue::unfinished_through(int64_t execution) {
  retire_finished();
  return !in_flight_.empty() && in_flight_.front().number <= execution ? in_flight_.front().awaited()
                                                                       : nullptr;
}

}  // namespace lazuli::runtime
