// NVIDIA's GPUs, through XLA's CUDA plugin.
#pragma once

#include <memory>
#include <string>
#include <utility>

#include "runtime/backend.h"

namespace lazuli::cuda {

class Backend final : public runtime::Backend {
 public:
  explicit Backend(std::string model) : model_(std::move(model)) {}

  hlo::Target target() const override;
  std::unique_ptr<compile::ProgramRewrites> rewrites(const tape::Graph& graph) const override;
  void start(const pjrt::Plugin& plugin, const std::string& library) override;

 private:
  std::string model_;
};

}  // namespace lazuli::cuda
