// Where a device's time goes, by PyTorch's operators. An instruction's run belongs to a launch, the
// instruction's label names a record of that, and the record knows its origin. All of this is only while the
// timeline is on.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "compile/compiler.h"
#include "pjrt/profiler.h"
#include "tape/tape.h"

namespace lazuli::runtime::profile {

struct Work {
  pjrt::InstructionRun run;  // A replayed record has no instruction.
  std::string op;            // Empty if XLA has not kept it.
  tape::OriginRef origin;    // May be null.
};

// Just before a launch. It starts the plugin's profiler, if there is one. The launch's end goes into the
// result.
std::shared_ptr<std::atomic<int64_t>> note_launch(const pjrt::Plugin& plugin,
                                                  std::shared_ptr<const compile::Profiled> program,
                                                  const tape::Tape& tape);

// For a back end that times its programs itself.
void add(pjrt::InstructionRun run);

// Ends now. Does nothing for a start of 0.
void add_replayed(const tape::Record& record, int64_t start);

struct Taken {
  std::vector<Work> work;
  int64_t dropped;
  std::string xspace;  // As the plugin's profiler gave it.
};

// All since the last call. A plugin's profiler tells nothing until it is stopped, and starts again with the
// next launch.
Taken take(bool stops_plugin);

}  // namespace lazuli::runtime::profile
