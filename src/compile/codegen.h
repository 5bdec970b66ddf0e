// The half of a back end that decides what its programs look like, and how they are compiled. It needs no
// device. This class itself gives plain StableHLO.
#pragma once

#include <memory>
#include <string>

#include "hlo/rewrites.h"
#include "hlo/target.h"
#include "pjrt/options.h"
#include "tape/graph.h"

namespace lazuli::compile {

// Having seen one program being built, they know which compile options it needs.
class ProgramRewrites : public hlo::Rewrites {
 public:
  virtual void fit_options(pjrt::Options& /*options*/) const {}
};

class Codegen {
 public:
  virtual ~Codegen() = default;

  // For the programs to come. It may read settings, and so throw.
  virtual hlo::Target target() const = 0;

  // Called with the builder of `main` as the current one.
  virtual std::unique_ptr<ProgramRewrites> rewrites(const tape::Graph& /*graph*/) const {
    return std::make_unique<ProgramRewrites>();
  }

  // XLA would skip the rounding of 16-bit intermediates.
  virtual pjrt::Options compile_options() const { return {{"xla_allow_excess_precision", false}}; }

  // For a program that is to be serialized.
  virtual pjrt::Options storable(pjrt::Options options) const { return options; }

  // For a plugin without a profiler: an optimized xla.HloModuleProto, changed to time its own instructions.
  std::string (*with_timers)(std::string_view module) = nullptr;

  // Called after a long compile, to give back memory that only compiling needs.
  virtual void release_compiler() const {}

  // Whether its devices' memory is all the host's.
  virtual bool shares_host_memory() const { return false; }
};

// Adds to the passes that the options disable already.
void disable_passes(pjrt::Options& options, const std::string& names);

// The overrides, and the defaults that they leave. Results are only right without the passes that a back end
// disables, so the user's come in addition.
pjrt::Options with_defaults(pjrt::Options overrides, const pjrt::Options& defaults);

// XLA reads `XLA_FLAGS` itself, but an option would override the flag of its name. So these defaults give
// way to the flags, and take in the passes that those disable.
pjrt::Options fitted_to_xla_flags(pjrt::Options defaults);

}  // namespace lazuli::compile
