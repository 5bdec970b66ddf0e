// A connection to a plugin's devices and compiler.
#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "pjrt/device.h"
#include "pjrt/executable.h"
#include "pjrt/options.h"
#include "pjrt/store.h"

namespace lazuli::pjrt {

using NamedValue = std::variant<bool, int64_t, float, std::string, std::vector<int64_t>>;
using NamedValues = std::map<std::string, NamedValue>;

// The result points into both arguments.
PJRT_NamedValue to_plugin(const std::string& name, const NamedValue& value);

// The result points into `text`.
PJRT_Program mlir_program(std::string& text);

// This process's place among those whose devices a plugin may join.
struct Job {
  int64_t rank = 0;
  int64_t size = 1;
  std::shared_ptr<Store> store;
  bool plugin_uses_store = false;
  std::chrono::milliseconds timeout{0};
};

class Client {
 public:
  Client(const Plugin& plugin, const NamedValues& options, const Job& job = {});

  std::deque<Device>& devices() { return devices_; }
  const std::deque<Device>& devices() const { return devices_; }
  std::string platform_name() const;
  std::string platform_version() const;

  // Whether the plugin also knows devices of other processes, as on a TPU slice of several hosts.
  bool spans_processes() const { return known_device_count() > std::ssize(devices_); }
  int64_t known_device_count() const;

  // What the plugin says of any process's device, such as a TPU chip's coordinates.
  NamedValues attributes_of_device(int64_t id) const;

  // Each rank's first device, if the plugin joins them. Programs with collectives then have a replica on
  // each.
  const std::vector<int64_t>& replica_device_ids() const { return replica_device_ids_; }

  // From StableHLO text, and from what `Executable::serialize` made of that text in this or another rank.
  // Both are safe to call from several threads.
  std::unique_ptr<Executable> compile(std::string text, const Options& overrides,
                                      const Partitioning& partitioning = {}) const;
  std::unique_ptr<Executable> load(std::string_view serialized, std::string_view text,
                                   const Options& overrides, const Partitioning& partitioning) const;

  // From `Executable::optimized_module`, for a partition on each of these devices, or else for any one.
  std::unique_ptr<Executable> compile_optimized(std::string module, const Options& overrides,
                                                std::vector<int64_t> device_ids) const;

  std::vector<int64_t> device_ids() const;

 private:
  std::unique_ptr<Executable> compile(const PJRT_Program& program, const std::string& options) const;
  std::vector<int64_t> replicas_for(std::string_view text) const;
  void join_ranks(const Job& job);

  const Plugin& plugin_;
  std::shared_ptr<PJRT_Client> handle_;
  std::deque<Device> devices_;
  std::vector<int64_t> replica_device_ids_;
};

// What a plugin says of itself, such as the versions of StableHLO that it reads. The entry is optional.
NamedValues attributes_of(const Plugin& plugin);

}  // namespace lazuli::pjrt
