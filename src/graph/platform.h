// What the settings ask for: which plugin to load, and all that is particular to it.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "pjrt/client.h"

namespace lazuli::graph {

constexpr const char* kIsaWithoutBFloat16 = "AVX512_VNNI";

struct Platform {
  // Throws if the settings name no plugin that is there. The finder runs Python, so hold no lock.
  static Platform from_settings();

  // Gives the library, options and job for a value of PJRT_DEVICE, or throws.
  using Finder = std::function<Platform(const std::string& device_type)>;

  // The CPU starts without the finder, unless `cpu_library` is empty or PJRT_LIBRARY_PATH replaces it.
  static void set_finder(std::string cpu_library, Finder finder);

  // Of the CPU, without starting anything.
  static int64_t requested_device_count();

  // Also fills in the last fields, and adds the compile options that the plugin turns out to need.
  pjrt::Client connect();

  std::string device_type;
  std::string library;
  pjrt::NamedValues client_options;
  pjrt::Options compile_options;

  // Whether this is the CPU plugin that we know: its memory is the host's, and its programs may call our
  // kernels. Any other plugin gets standard StableHLO, and compiles every graph.
  bool is_own_cpu = false;

  pjrt::Job job;

  // Whether standard collectives reach the job's other ranks.
  bool joins_ranks = false;
  // The plugin's names and versions.
  pjrt::NamedValues description;
};

}  // namespace lazuli::graph
