#include "compile/compiler.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <utility>

#include "base/attempt.h"
#include "base/background.h"
#include "base/before_exit.h"
#include "base/metrics.h"
#include "base/process.h"
#include "base/settings.h"
#include "base/timeline.h"
#include "compile/disk_cache.h"
#include "compile/hlo_proto.h"

namespace lazuli::compile {
namespace {

constexpr double kLongCompileNanoseconds = 200e6;

Hash hash_of(const pjrt::Options& options) {
  return Hasher().add(pjrt::serialize_compile_options(options)).finish();
}

hlo::Dims order_or_natural(const Lowered& lowered, int64_t partitions) {
  return lowered.device_order.empty() ? hlo::range(0, partitions) : lowered.device_order;
}

pjrt::Options fitted(const Lowered& lowered, pjrt::Options options) {
  lowered.rewrites->fit_options(options);
  return options;
}

Error explain(const Error& error, const tape::Graph& graph, const Program& program) {
  const auto culprit = std::ranges::find_if(
      graph.ops, [&](const auto& op) { return program.culprits.contains(op->fingerprint); });
  if (culprit == graph.ops.end())
    return {error.kind(), fmt::format("XLA cannot run this step: {}", error.what())};
  const hlo::Type& result = (*culprit)->result_types.front();
  return {error.kind(), fmt::format("{}: XLA cannot compute this {} result of shape {}: {}", (*culprit)->name,
                                    result.dtype, result.dims, error.what())};
}

}  // namespace

Compiler::Compiler(const Codegen& codegen, pjrt::Client& client, Setup setup)
    : codegen_(codegen),
      client_(client),
      library_(std::move(setup.library)),
      environment_(std::move(setup.environment)),
      default_options_(
          fitted_to_xla_flags(with_defaults(std::move(setup.options), codegen.compile_options()))),
      memory_limit_(setup.memory_limit),
      options_(default_options_),
      options_hash_(hash_of(options_)),
      accepted_options_{options_hash_},
      cache_(settings::integer("XLA_COMPILATION_CACHE_SIZE")),
      disk_(DiskCache::from_settings(client, library_, environment_)) {}

Hash Compiler::with_options(const Hash& graph_key) const {
  return Hasher().add(graph_key).add(options_hash_).add(mesh_hash_).finish();
}

void Compiler::spread_over(MeshCompiler mesh) {
  const std::scoped_lock lock(mutex_);
  mesh_ = std::move(mesh);
  mesh_hash_ = Hasher().add(mesh_.device_ids).add(client_.devices().size()).finish();
}

std::shared_ptr<const Program> Compiler::find(const Hash& graph_key) {
  const std::scoped_lock lock(mutex_);
  const auto* const cached = cache_.find(with_options(graph_key));
  return cached != nullptr ? *cached : nullptr;
}

bool Compiler::is_on_disk(const Hash& graph_key) const {
  const std::scoped_lock lock(mutex_);
  return disk_ && disk_->has(with_options(graph_key));
}

void Compiler::open_disk_cache() {
  const std::scoped_lock lock(mutex_);
  disk_ = DiskCache::from_settings(client_, library_, environment_);
}

void Compiler::set_options(const pjrt::Options& overrides) {
  pjrt::Options options = with_defaults(overrides, default_options_);
  const Hash hash = hash_of(options);
  const std::scoped_lock lock(mutex_);
  if (!accepted_options_.contains(hash)) {
    const auto error = error_of([&] { client_.compile(lower(tape::Graph{}, codegen_).text, options); });
    if (error) fail(ErrorKind::kValue, "XLA rejects the compile options: {}", error->what());
    accepted_options_.insert(hash);
  }
  overrides_ = overrides;
  options_ = std::move(options);
  options_hash_ = hash;
}

pjrt::Options Compiler::overrides() const {
  const std::scoped_lock lock(mutex_);
  return overrides_;
}

size_t Compiler::cached_programs() const {
  const std::scoped_lock lock(mutex_);
  return cache_.size();
}

// On another thread, so that Ctrl-C can end the wait. The compile then goes on, and is not wasted.
std::shared_ptr<const Program> Compiler::start(const Hash& graph_key, tape::Graph graph) {
  const std::scoped_lock lock(mutex_);
  auto program = std::make_shared<Program>(with_options(graph_key), graph.family(), graph.partitions);
  // Nothing may be waiting for it, but the next process will want it.
  auto awaited = disk_ ? std::make_shared<const process::FinishedBeforeExit>() : nullptr;
  auto work = [this, program, awaited, options = options_, disk = disk_, graph = std::move(graph)] {
    const int64_t began = timeline::start();
    const metrics::Stopwatch stopwatch;
    std::optional<Error> error = error_of([&] { build(graph, options, disk.get(), *program); });
    // The compiler frees hundreds of megabytes after a large program, in pieces that the C library would
    // keep.
    if (stopwatch.nanoseconds() >= kLongCompileNanoseconds) {
      process::release_free_memory();
      codegen_.release_compiler();
    }
    if (error) {
      if (error->kind() != ErrorKind::kOutOfMemory) {
        program->culprits = blame(graph, options);
        error = explain(*error, graph, *program);
      }
      // The cause may pass, as a full disk or a lack of memory does.
      const std::scoped_lock forgetting(mutex_);
      cache_.erase(program->key);
    }
    timeline::add("Compile", began);
    program->compiled.finish(std::move(error));
  };
  if (auto error = error_of([&] { process::run_in_background(std::move(work)); })) {
    program->compiled.finish(error);
    throw Error(*error);
  }
  cache_.insert(program->key, program);
  return program;
}

pjrt::Partitioning Compiler::partitioning_of(const Lowered& lowered, int64_t partitions) const {
  if (partitions == 1) return {};
  const bool is_in_order = lowered.device_order.empty() || mesh_.stand_in;
  pjrt::Partitioning partitioning{is_in_order ? mesh_.device_ids
                                              : hlo::pick(mesh_.device_ids, lowered.device_order)};
  for (const auto& sharding : lowered.result_shardings) partitioning.open_results.push_back(!sharding);
  return partitioning;
}

std::unique_ptr<pjrt::Executable> Compiler::compile(const Lowered& lowered, int64_t partitions,
                                                    const pjrt::Options& options) const {
  return (partitions > 1 && mesh_.stand_in ? *mesh_.stand_in : client_)
      .compile(lowered.text, fitted(lowered, options), partitioning_of(lowered, partitions));
}

std::unique_ptr<pjrt::Executable> Compiler::compile_to_run(const Lowered& lowered, int64_t partitions,
                                                           const pjrt::Options& options) const {
  metrics::counter("UncachedCompile").add();
  const metrics::Stopwatch stopwatch;
  auto executable = partitions == 1 || !mesh_.stand_in ? compile(lowered, partitions, options)
                                                       : compile_own_part(lowered, partitions, options);
  metrics::metric("CompileTime").add(stopwatch.nanoseconds());
  return executable;
}

std::unique_ptr<pjrt::Executable> Compiler::compile_own_part(const Lowered& lowered, int64_t partitions,
                                                             const pjrt::Options& options) const {
  // The stand-in's code never runs.
  const auto whole =
      compile(lowered, partitions, with_defaults({{"xla_backend_optimization_level", int64_t{0}}}, options));
  return client_.compile_optimized(
      mesh_.own_part(whole->optimized_module(), order_or_natural(lowered, partitions)),
      fitted(lowered, options), client_.device_ids());
}

// Ranks that come to one program together compile it once.
std::unique_ptr<pjrt::Executable> Compiler::load_or_compile(const Lowered& lowered, int64_t partitions,
                                                            const pjrt::Options& options,
                                                            const DiskCache& disk, const Hash& key) const {
  const auto load = [&] {
    std::unique_ptr<pjrt::Executable> loaded;
    // One that the plugin refuses is a miss too.
    if (const auto stored = disk.read(key, lowered.text))
      error_of([&] {
        loaded = client_.load(*stored, lowered.text, fitted(lowered, options),
                              partitioning_of(lowered, partitions));
      });
    if (loaded) metrics::counter("PersistentCacheHit").add();
    return loaded;
  };
  if (auto loaded = load()) return loaded;
  const DiskCache::Claim claim = disk.claim(key);
  if (auto loaded = load()) return loaded;
  metrics::counter("PersistentCacheMiss").add();
  auto executable = compile_to_run(lowered, partitions, options);
  disk.write(key, lowered.text, *executable);
  return executable;
}

void Compiler::build(const tape::Graph& graph, const pjrt::Options& options, const DiskCache* disk,
                     Program& program) const {
  Lowered lowered = lower(graph, codegen_);
  program.executable = disk != nullptr ? load_or_compile(lowered, graph.partitions,
                                                         codegen_.storable(options), *disk, program.key)
                                       : compile_to_run(lowered, graph.partitions, options);

  auto& shardings = lowered.result_shardings;
  if (graph.partitions > 1 && std::ranges::find(shardings, nullptr) != shardings.end()) {
    const auto chosen = result_shardings(program.executable->optimized_module(), lowered.result_types,
                                         order_or_natural(lowered, graph.partitions));
    for (size_t i = 0; i < shardings.size(); ++i) shardings[i] = shardings[i] ? shardings[i] : chosen[i];
  }
  for (size_t i = 0; i < shardings.size(); ++i) {
    const bool is_on_host =
        graph.target.has.host_memory && i < graph.outputs.size() && graph.outputs[i].is_offloaded;
    program.result_sizes.push_back({shard_type(lowered.result_types[i], shardings[i]).bytes(), is_on_host});
  }
  program.result_shardings = std::move(shardings);
  program.inputs = graph.inputs;
  program.options = fitted(lowered, options);
  program.device_ids = graph.partitions > 1 && mesh_.stand_in
                           ? client_.device_ids()
                           : partitioning_of(lowered, graph.partitions).device_ids;
  if (!mesh_.stand_in) program.device_order = std::move(lowered.device_order);
  program.input_of_parameter = std::move(lowered.input_of_parameter);
  program.faults = std::move(lowered.faults);

  int64_t needed = program.executable->memory_needs().value_or(pjrt::MemoryNeeds{}).allocated();
  metrics::metric("ProgramMemory").add(static_cast<double>(needed));
  program.allocated_bytes = needed;
  if (codegen_.shares_host_memory()) needed *= std::min(graph.partitions, std::ssize(client_.devices()));
  constexpr double kGiB = 1 << 30;
  require(needed <= memory_limit_, ErrorKind::kOutOfMemory,
          "{} The program needs {:.1f} GiB, and the device has {:.1f} GiB", pjrt::kOutOfMemoryWords,
          static_cast<double>(needed) / kGiB, static_cast<double>(memory_limit_) / kGiB);
}

std::shared_ptr<const Profiled> Compiler::profiled(const std::shared_ptr<const Program>& program) const {
  const std::scoped_lock lock(mutex_);
  if (program->profiled) return program->profiled;
  const auto made = std::make_shared<Profiled>();
  process::run_in_background([this, program, made] {
    const int64_t began = timeline::start();
    auto error = error_of([&] {
      const std::string module = program->executable->optimized_module();
      made->labels = labels_in(module);
      if (codegen_.with_timers != nullptr)
        made->executable =
            client_.compile_optimized(codegen_.with_timers(module), program->options, program->device_ids);
    });
    timeline::add("PrepareProfile", began);
    made->compiled.finish(std::move(error));
  });
  return program->profiled = made;
}

std::shared_ptr<const pjrt::Executable> Compiler::compile_aside(const tape::Graph& graph) const {
  std::unique_lock lock(mutex_);
  auto work = [this, graph, options = options_] {
    return compile(lower(graph, codegen_), graph.partitions, options);
  };
  lock.unlock();
  return in_background(std::move(work));
}

// PJRT has no entry for this, but XLA dumps a module before it does anything to it. So it does not matter
// whether the compile succeeds.
std::string Compiler::to_hlo(std::string stablehlo, bool as_proto) const {
  return in_background([this, stablehlo = std::move(stablehlo), as_proto] {
    std::string folder = std::filesystem::temp_directory_path() / "lazuli-XXXXXX";
    require(mkdtemp(folder.data()) != nullptr, "cannot make the temporary folder {}", folder);
    const auto error = error_of([&] {
      client_.compile(stablehlo, {{"xla_dump_to", folder},
                                  {as_proto ? "xla_dump_hlo_as_proto" : "xla_dump_hlo_as_text", true},
                                  {"xla_dump_hlo_as_long_text", true},
                                  {"xla_backend_optimization_level", int64_t{0}}});
    });
    std::ostringstream text;
    for (const auto& entry : std::filesystem::directory_iterator(folder)) {
      if (entry.path().string().ends_with(as_proto ? "before_optimizations.hlo.pb"
                                                   : "before_optimizations.txt"))
        text << std::ifstream(entry.path()).rdbuf();
    }
    std::filesystem::remove_all(folder);
    require(!text.view().empty(), "XLA gave no HLO for this graph: {}",
            error ? error->what() : "it dumped none");
    return text.str();
  });
}

std::unordered_set<Hash, HashOfHash> Compiler::blame(const tape::Graph& graph,
                                                     const pjrt::Options& options) const {
  const auto is_guilty = [&](const std::shared_ptr<const tape::Op>& op) {
    return error_of([&] { compile(lower(graph_of(op, graph), codegen_), graph.partitions, options); })
        .has_value();
  };
  std::unordered_set<Hash, HashOfHash> tried, culprits;
  for (const auto& op : graph.ops) {
    if (tried.insert(op->fingerprint).second && is_guilty(op)) culprits.insert(op->fingerprint);
  }
  return culprits;
}

}  // namespace lazuli::compile
