// The key-value store through which the processes of a job, and their plugins, find each other.
#pragma once

#include <pjrt_c_api.h>

#include <chrono>
#include <optional>
#include <string>

namespace lazuli::pjrt {

// Every method may be called from any thread.
class Store {
 public:
  virtual ~Store() = default;

  virtual void put(const std::string& key, const std::string& value) = 0;
  virtual std::optional<std::string> find(const std::string& key) = 0;

  // Empty if the key does not appear in time.
  std::optional<std::string> wait_for(const std::string& key, std::chrono::milliseconds timeout);

  // Sets the callbacks. The store must outlive the client.
  void offer_to(PJRT_Client_Create_Args& args);
};

}  // namespace lazuli::pjrt
