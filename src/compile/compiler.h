// Turns graphs into programs, in the background, and remembers the most recently used.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "base/completion.h"
#include "base/lru_cache.h"
#include "compile/codegen.h"
#include "compile/program_text.h"
#include "pjrt/client.h"
#include "tape/graph.h"
#include "tape/labels.h"

namespace lazuli::compile {

class DiskCache;

// What a profile needs of a program.
struct Profiled {
  Completion compiled;
  std::unique_ptr<pjrt::Executable> executable;  // To run in the program's place, if that cannot be timed.
  std::unordered_map<std::string, tape::Label> labels;  // By the names of the instructions.
};

struct Program {
  Hash key;
  Hash family;
  int64_t partitions = 1;

  // The fields that describe it are set, and never change again, when this finishes.
  Completion compiled;

  std::unique_ptr<pjrt::Executable> executable;
  std::vector<tape::Graph::Input> inputs;
  std::vector<int32_t> input_of_parameter;
  std::vector<pjrt::ResultSize> result_sizes;
  std::vector<hlo::ShardingRef> result_shardings;
  std::vector<FaultSite> faults;
  hlo::Dims device_order;       // In which the executable takes the devices. Empty for their own.
  int64_t allocated_bytes = 0;  // By each run.

  pjrt::Options options;
  std::vector<int64_t> device_ids;  // Of the partitions, if there are several.

  mutable std::atomic<bool> has_run = false;
  mutable std::shared_ptr<const Profiled> profiled;  // Under the compiler's lock.

  // After a failure, the fingerprints of the ops to blame. Empty if none stands out, or memory was short.
  std::unordered_set<Hash, HashOfHash> culprits;
};

// How programs are compiled for a mesh.
struct MeshCompiler {
  std::vector<int64_t> device_ids;
  // For a plugin that knows no devices of other processes: a client that has as many as the mesh, and what
  // makes of a module that was compiled there one for this process's own devices.
  std::shared_ptr<pjrt::Client> stand_in;
  std::function<std::string(std::string_view module, const hlo::Dims& device_order)> own_part;
};

class Compiler {
 public:
  struct Setup {
    std::string library;    // The plugin's.
    pjrt::Options options;  // Beside those of the codegen.
    // A program that would allocate more bytes fails here, while its inputs are intact.
    int64_t memory_limit;
    std::string environment;  // The settings that the plugin reads itself.
  };

  Compiler(const Codegen& codegen, pjrt::Client& client, Setup setup);

  const Codegen& codegen() const { return codegen_; }

  // Once, before the first partitioned graph.
  void spread_over(MeshCompiler mesh);

  // These go by `Graph::key`, and return at once, possibly with a program that is still being compiled.
  std::shared_ptr<const Program> find(const Hash& graph_key);
  std::shared_ptr<const Program> start(const Hash& graph_key, tape::Graph graph);
  bool is_on_disk(const Hash& graph_key) const;

  // Of a program that has been compiled. It returns at once too.
  std::shared_ptr<const Profiled> profiled(const std::shared_ptr<const Program>& program) const;

  // For looking at. Both wait, and neither counts or keeps anything.
  std::shared_ptr<const pjrt::Executable> compile_aside(const tape::Graph& graph) const;
  std::string to_hlo(std::string stablehlo, bool as_proto = false) const;  // Or a serialized xla.HloProto.

  // The user's overrides of XLA's flags, for the programs to come. Ones that XLA rejects throw here.
  void set_options(const pjrt::Options& overrides);
  pjrt::Options overrides() const;

  // Opens the persistent cache that the settings name now.
  void open_disk_cache();

  size_t cached_programs() const;
  int64_t memory_limit() const { return memory_limit_; }

 private:
  Hash with_options(const Hash& graph_key) const;
  pjrt::Partitioning partitioning_of(const Lowered& lowered, int64_t partitions) const;
  std::unique_ptr<pjrt::Executable> compile(const Lowered& lowered, int64_t partitions,
                                            const pjrt::Options& options) const;
  std::unique_ptr<pjrt::Executable> compile_to_run(const Lowered& lowered, int64_t partitions,
                                                   const pjrt::Options& options) const;
  std::unique_ptr<pjrt::Executable> compile_own_part(const Lowered& lowered, int64_t partitions,
                                                     const pjrt::Options& options) const;
  std::unique_ptr<pjrt::Executable> load_or_compile(const Lowered& lowered, int64_t partitions,
                                                    const pjrt::Options& options, const DiskCache& disk,
                                                    const Hash& key) const;
  void build(const tape::Graph& graph, const pjrt::Options& options, const DiskCache* disk,
             Program& program) const;
  std::unordered_set<Hash, HashOfHash> blame(const tape::Graph& graph, const pjrt::Options& options) const;

  const Codegen& codegen_;
  pjrt::Client& client_;
  const std::string library_;
  const std::string environment_;
  const pjrt::Options default_options_;
  const int64_t memory_limit_;
  MeshCompiler mesh_;

  mutable std::mutex mutex_;
  pjrt::Options overrides_;
  pjrt::Options options_;
  Hash options_hash_;
  Hash mesh_hash_;
  std::unordered_set<Hash, HashOfHash> accepted_options_;
  LruCache<std::shared_ptr<const Program>> cache_;
  std::shared_ptr<const DiskCache> disk_;
};

}  // namespace lazuli::compile
