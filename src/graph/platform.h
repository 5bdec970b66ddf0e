// What the settings ask for: which plugin to load, and all that is particular to it.
#pragma once

#include <cstdint>
#include <string>

#include "pjrt/client.h"

namespace lazuli::graph {

struct Platform {
  // Throws if the settings name no plugin that is there.
  static Platform from_settings();

  // Says where the plugin for a value of PJRT_DEVICE is. An empty path means that `package` is not installed.
  static void register_plugin(const std::string& device_type, const std::string& path,
                              const std::string& package);

  // Of the CPU, without starting anything.
  static int64_t requested_device_count();

  pjrt::Client connect() const;

  std::string device_type;
  std::string library;
  pjrt::Options client_options;
  pjrt::Options compile_options;

  // Whether this is the CPU plugin that we know: its memory is the host's, and its programs may call our
  // kernels. Any other plugin gets standard StableHLO, and compiles every graph.
  bool is_own_cpu = false;
};

}  // namespace lazuli::graph
