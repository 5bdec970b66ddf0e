// A connection to a plugin's devices and compiler.
#pragma once

#include <deque>
#include <memory>
#include <string>
#include <string_view>

#include "pjrt/device.h"
#include "pjrt/executable.h"
#include "pjrt/options.h"

namespace lazuli::pjrt {

class Client {
 public:
  Client(const Plugin& plugin, const Options& options);

  std::deque<Device>& devices() { return devices_; }
  std::string platform_version() const;

  // From StableHLO text, and from `Executable::serialize`. Both are safe to call from several threads.
  std::unique_ptr<Executable> compile(std::string text, const Options& overrides,
                                      const Partitioning& partitioning = {}) const;
  std::unique_ptr<Executable> load(std::string_view serialized) const;

 private:
  const Plugin& plugin_;
  std::shared_ptr<PJRT_Client> handle_;
  std::deque<Device> devices_;
};

}  // namespace lazuli::pjrt
