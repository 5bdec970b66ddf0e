// OpenXLA's CPU plugin as the device of its own: with our kernels, transport and replay.
#pragma once

#include "backends/cpu/replay.h"
#include "backends/cpu/timers.h"
#include "runtime/backend.h"

namespace lazuli::cpu {

class Backend final : public runtime::Backend {
 public:
  Backend() {
    replay = replay_on_host;
    with_timers = cpu::with_timers;
  }

  hlo::Target target() const override;
  std::unique_ptr<compile::ProgramRewrites> rewrites(const tape::Graph& graph) const override;
  pjrt::Options compile_options() const override;
  pjrt::Options storable(pjrt::Options options) const override;
  void release_compiler() const override;
  bool shares_host_memory() const override { return true; }

  void start(const pjrt::Plugin& plugin, const std::string& library) override;
  double flops_per_byte() const override { return 8; }
  bool has_transport() const override { return true; }
  compile::MeshCompiler join_devices(pjrt::Client& client,
                                     const std::shared_ptr<runtime::Peers>& peers) override;
  void note_large_program_ended() const override;

 private:
  std::string library_;
};

}  // namespace lazuli::cpu
