#include "graph/compiler.h"

#include <algorithm>
#include <utility>

#include "base/attempt.h"
#include "base/metrics.h"
#include "base/process.h"
#include "base/settings.h"

namespace lazuli::graph {
namespace {

constexpr int64_t kDefaultCacheSize = 512;
constexpr size_t kLargeProgramOps = 200;

Hash hash_of(const pjrt::Options& options) {
  return Hasher().add(pjrt::serialize_compile_options(options)).finish();
}

// XNNPACK fails at run time beyond six dimensions, and XLA may move a reduction ahead of reshapes.
pjrt::Options suited_to(const Module& module, pjrt::Options options) {
  constexpr int64_t kHighestXnnpackRank = 6;
  if (module.highest_reduced_rank > kHighestXnnpackRank)
    options.erase("xla_cpu_experimental_xnn_fusion_type");
  return options;
}

int64_t largest_result(const Op& op) {
  int64_t bytes = 0;
  for (const hlo::Type& type : op.result_types) bytes = std::max(bytes, type.bytes());
  return bytes;
}

Error explain(const Error& error, const Graph& graph, const Program& program) {
  const auto culprit = std::ranges::find_if(
      graph.ops, [&](const auto& op) { return program.culprits.contains(op->fingerprint); });
  if (culprit == graph.ops.end())
    return {error.kind(), fmt::format("XLA cannot run this step: {}", error.what())};
  const hlo::Type& result = (*culprit)->result_types.front();
  return {error.kind(), fmt::format("{}: XLA cannot compute this {} result of shape {}: {}", (*culprit)->name,
                                    result.dtype, result.dims, error.what())};
}

}  // namespace

Compiler::Compiler(const pjrt::Client& client, pjrt::Options defaults, int64_t memory_limit)
    : client_(client),
      defaults_(std::move(defaults)),
      memory_limit_(memory_limit),
      options_(defaults_),
      options_hash_(hash_of(defaults_)),
      accepted_options_{options_hash_},
      cache_(settings::integer("XLA_COMPILATION_CACHE_SIZE", kDefaultCacheSize, 1, 1 << 20)) {}

std::shared_ptr<const Program> Compiler::program_for(Graph graph) {
  static auto& hits = metrics::counter("CachedCompile");
  static auto& misses = metrics::counter("UncachedCompile");
  const Hash graph_key = graph.key();
  const std::scoped_lock lock(mutex_);
  const Hash key = Hasher().add(graph_key).add(options_hash_).finish();
  if (const auto* cached = cache_.find(key)) {
    hits.add();
    return *cached;
  }
  misses.add();
  auto program = start(key, std::move(graph), options_);
  cache_.insert(key, program);
  return program;
}

void Compiler::set_options(const pjrt::Options& overrides) {
  pjrt::Options options = overrides;
  options.insert(defaults_.begin(), defaults_.end());
  // Results are only right without the passes that we disable, so the user's come in addition.
  if (constexpr const char* kPasses = "xla_disable_hlo_passes";
      defaults_.contains(kPasses) && overrides.contains(kPasses)) {
    if (auto* const passes = std::get_if<std::string>(&options[kPasses]))
      *passes += "," + std::get<std::string>(defaults_.at(kPasses));
  }
  const Hash hash = hash_of(options);
  const std::scoped_lock lock(mutex_);
  if (!accepted_options_.contains(hash)) {
    const auto error = error_of([&] { client_.compile(lower(Graph{}).text, options); });
    if (error) fail(ErrorKind::kValue, "XLA rejects the compile options: {}", error->what());
    accepted_options_.insert(hash);
  }
  options_ = std::move(options);
  options_hash_ = hash;
}

size_t Compiler::cached_programs() const {
  const std::scoped_lock lock(mutex_);
  return cache_.size();
}

// On another thread, so that Ctrl-C can end the wait. The compile then goes on, and is not wasted.
std::shared_ptr<const Program> Compiler::start(const Hash& key, Graph graph,
                                               const pjrt::Options& options) const {
  auto program = std::make_shared<Program>();
  program->key = key;
  auto work = [this, program, options, graph = std::move(graph)] {
    static auto& compile_time = metrics::metric("CompileTime");
    const metrics::Stopwatch stopwatch;
    std::optional<Error> error = error_of([&] { compile(graph, options, *program); });
    compile_time.add(stopwatch.nanoseconds());
    // The compiler frees hundreds of megabytes after a large program, in pieces that the C library would
    // keep.
    if (graph.ops.size() >= kLargeProgramOps) process::release_free_memory();
    if (error) {
      program->culprits = blame(graph, options, *error);
      error = explain(*error, graph, *program);
    }
    program->compiled.finish(std::move(error));
  };
  if (auto error = error_of([&] { process::run_in_background(std::move(work)); })) {
    program->compiled.finish(error);
    throw Error(*error);
  }
  return program;
}

void Compiler::compile(const Graph& graph, const pjrt::Options& options, Program& program) const {
  Module module = lower(graph);
  program.result_bytes = std::move(module.result_bytes);
  program.faults = std::move(module.faults);
  program.executable = client_.compile(std::move(module.text), suited_to(module, options));
  const int64_t needed = program.executable->memory_needs().value_or(pjrt::MemoryNeeds{}).allocated();
  metrics::metric("ProgramMemory").add(static_cast<double>(needed));
  constexpr double kGiB = 1 << 30;
  require(needed <= memory_limit_, ErrorKind::kOutOfMemory,
          "out of memory: the program needs {:.1f} GiB, and the device has {:.1f} GiB",
          static_cast<double>(needed) / kGiB, static_cast<double>(memory_limit_) / kGiB);
}

std::unordered_set<Hash, HashOfHash> Compiler::blame(const Graph& graph, const pjrt::Options& options,
                                                     const Error& error) const {
  int64_t largest = 0;
  for (const auto& op : graph.ops) largest = std::max(largest, largest_result(*op));
  const auto is_guilty = [&](const std::shared_ptr<const Op>& op) {
    if (error.kind() == ErrorKind::kOutOfMemory)
      return largest_result(*op) >= std::min(largest, memory_limit_);
    return error_of([&] { client_.compile(lower(graph_of(op)).text, options); }).has_value();
  };
  std::unordered_set<Hash, HashOfHash> tried, culprits;
  for (const auto& op : graph.ops) {
    if (tried.insert(op->fingerprint).second && is_guilty(op)) culprits.insert(op->fingerprint);
  }
  return culprits;
}

}  // namespace lazuli::graph
