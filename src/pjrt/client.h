// A connection to a plugin's devices and compiler.
#pragma once

#include <deque>
#include <memory>
#include <string>

#include "pjrt/device.h"
#include "pjrt/executable.h"
#include "pjrt/options.h"

namespace lazuli::pjrt {

class Client {
 public:
  Client(const Plugin& plugin, const Options& options);

  std::deque<Device>& devices() { return devices_; }
  std::string platform_version() const;

  // Compiles StableHLO text. Safe to call from several threads.
  std::unique_ptr<Executable> compile(std::string text, const Options& overrides) const;

 private:
  const Plugin& plugin_;
  std::shared_ptr<PJRT_Client> handle_;
  std::deque<Device> devices_;
};

}  // namespace lazuli::pjrt
