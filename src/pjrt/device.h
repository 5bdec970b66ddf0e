// One addressable device, and the buffers in its memory.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "pjrt/plugin.h"

namespace lazuli::pjrt {

class Device;

// A copy in row-major order. Nothing may read it before `completion` has finished without an error.
struct HostCopy {
  std::shared_ptr<const void> rows;
  std::shared_ptr<const Completion> completion;
};

class Buffer {
 public:
  Buffer() = default;
  Buffer(Device& device, PJRT_Buffer* handle, int64_t bytes, bool is_counted = true);
  Buffer(Buffer&& other) noexcept { swap(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    Buffer(std::move(other)).swap(*this);
    return *this;
  }
  ~Buffer();

  explicit operator bool() const { return handle_ != nullptr; }
  PJRT_Buffer* handle() const { return handle_; }
  int64_t bytes() const { return bytes_; }

  // For one whose memory has passed to a program.
  void stop_counting();

  // Finishes when the contents exist, or with the error of the program that should have made them.
  std::shared_ptr<const Completion> ready() const;

  bool is_in_host_memory() const;

  // The contents in row-major order: in place if they are in host memory, and otherwise after a wait. The
  // buffer must be ready, and must outlive the result.
  std::shared_ptr<const void> contents() const;

  // Does not wait, and the buffer need not be ready. A failure is the completion's.
  HostCopy start_copy_to_host() const;

  // The address in the device's own memory. The buffer must be ready, and must outlive the result.
  std::shared_ptr<const void> pin() const;

  Buffer copy_to(Device& other) const;

 private:
  void swap(Buffer& other) noexcept;

  Device* device_ = nullptr;
  PJRT_Buffer* handle_ = nullptr;
  int64_t bytes_ = 0;
  bool is_counted_ = true;
  // Kept, because Tenstorrent's plugin gives a buffer only one ready event.
  mutable std::shared_ptr<const Completion> ready_;
};

struct MemoryUse {
  int64_t bytes;
  int64_t peak_bytes;
};

class Device {
 public:
  Device(const Plugin& plugin, PJRT_Client* client, PJRT_Device* handle)
      : plugin_(plugin), client_(client), handle_(handle) {}

  const Plugin& plugin() const { return plugin_; }
  PJRT_Device* handle() const { return handle_; }
  int64_t id() const;
  std::string kind() const;

  // Copies row-major data, which is the caller's again on return.
  Buffer upload(std::span<const std::byte> data, PJRT_Buffer_Type type, std::span<const int64_t> dims);

  // The same, but a device whose memory is the host's may keep the data as the buffer, and write to it.
  Buffer adopt(std::shared_ptr<const void> data, int64_t bytes, PJRT_Buffer_Type type,
               std::span<const int64_t> dims);

  // A buffer over row-major data that is in this device's memory already. It keeps `data` while it lives.
  Buffer view(std::shared_ptr<const void> data, int64_t bytes, PJRT_Buffer_Type type,
              std::span<const int64_t> dims);

  // Counted here, because not every plugin keeps statistics. A program's temporaries are not included.
  MemoryUse memory_use() const { return {bytes_, peak_bytes_}; }
  std::optional<int64_t> memory_limit() const;
  void count(int64_t bytes);

 private:
  PJRT_DeviceDescription* description() const;

  const Plugin& plugin_;
  PJRT_Client* client_;
  PJRT_Device* handle_;
  std::atomic<int64_t> bytes_ = 0;
  std::atomic<int64_t> peak_bytes_ = 0;
};

}  // namespace lazuli::pjrt
