#include "pjrt/device.h"

#include <mutex>
#include <numeric>
#include <utility>
#include <vector>

#include "base/attempt.h"

namespace lazuli::pjrt {

Buffer::Buffer(Device& device, PJRT_Buffer* handle, int64_t bytes, bool is_counted)
    : device_(&device), handle_(handle), bytes_(bytes), is_counted_(is_counted) {
  if (is_counted) device.count(bytes);
}

Buffer::~Buffer() {
  if (handle_ == nullptr) return;
  stop_counting();
  LAZULI_PJRT_RELEASE(device_->plugin(), Buffer_Destroy, .buffer = handle_);
}

void Buffer::stop_counting() {
  if (std::exchange(is_counted_, false)) device_->count(-bytes_);
}

void Buffer::swap(Buffer& other) noexcept {
  std::swap(device_, other.device_);
  std::swap(handle_, other.handle_);
  std::swap(bytes_, other.bytes_);
  std::swap(is_counted_, other.is_counted_);
  std::swap(ready_, other.ready_);
}

std::shared_ptr<const Completion> Buffer::ready() const {
  // Threads may read one buffer at once.
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const Plugin& plugin = device_->plugin();
  if (!ready_) ready_ = plugin.watch(LAZULI_PJRT_CALL(plugin, Buffer_ReadyEvent, .buffer = handle_).event);
  return ready_;
}

bool Buffer::is_in_host_memory() const {
  return LAZULI_PJRT_CALL(device_->plugin(), Buffer_IsOnCpu, .buffer = handle_).is_on_cpu;
}

std::shared_ptr<const void> Buffer::pin() const {
  const Plugin& plugin = device_->plugin();
  LAZULI_PJRT_CALL(plugin, Buffer_IncreaseExternalReferenceCount, .buffer = handle_);
  const std::shared_ptr<PJRT_Buffer> reference(handle_, [&plugin](PJRT_Buffer* buffer) {
    LAZULI_PJRT_RELEASE(plugin, Buffer_DecreaseExternalReferenceCount, .buffer = buffer);
  });
  return {
      reference,
      LAZULI_PJRT_CALL(plugin, Buffer_OpaqueDeviceMemoryDataPointer, .buffer = handle_).device_memory_ptr};
}

std::shared_ptr<const void> Buffer::contents() const {
  if (is_in_host_memory()) return pin();
  const HostCopy copy = start_copy_to_host();
  copy.completion->wait();
  if (const auto& error = copy.completion->error()) throw Error(*error);
  return copy.rows;
}

HostCopy Buffer::start_copy_to_host() const {
  // Never null, which would only ask the plugin for the size.
  const std::shared_ptr<std::byte[]> rows(new std::byte[bytes_]);
  HostCopy copy{rows};
  const auto failure = error_of([&] {
    const Plugin& plugin = device_->plugin();
    // Without a layout the copy would have the device's own, which need not be row-major.
    std::vector<int64_t> minor_to_major(
        LAZULI_PJRT_CALL(plugin, Buffer_Dimensions, .buffer = handle_).num_dims);
    std::iota(minor_to_major.rbegin(), minor_to_major.rend(), 0);
    Padded<PJRT_Buffer_MemoryLayout> layout{
        {.struct_size = PJRT_Buffer_MemoryLayout_STRUCT_SIZE,
         .tiled = {.struct_size = PJRT_Buffer_MemoryLayout_Tiled_STRUCT_SIZE,
                   .minor_to_major = minor_to_major.data(),
                   .minor_to_major_size = minor_to_major.size()},
         .type = PJRT_Buffer_MemoryLayout_Type_Tiled}};
    const auto started =
        LAZULI_PJRT_CALL(plugin, Buffer_ToHostBuffer, .src = handle_, .host_layout = &layout.fields,
                         .dst = rows.get(), .dst_size = static_cast<size_t>(bytes_));
    // The callback keeps the destination alive, should nobody wait.
    copy.completion = plugin.watch(started.event, [rows] {});
  });
  if (failure) {
    const auto failed = std::make_shared<Completion>();
    failed->finish(failure);
    copy.completion = failed;
  }
  return copy;
}

Buffer Buffer::copy_to(Device& other) const {
  const auto copied = LAZULI_PJRT_CALL(device_->plugin(), Buffer_CopyToDevice, .buffer = handle_,
                                       .dst_device = other.handle());
  return {other, copied.dst_buffer, bytes_};
}

PJRT_DeviceDescription* Device::description() const {
  return LAZULI_PJRT_CALL(plugin_, Device_GetDescription, .device = handle_).device_description;
}

int64_t Device::id() const {
  return LAZULI_PJRT_CALL(plugin_, DeviceDescription_Id, .device_description = description()).id;
}

std::string Device::kind() const {
  const auto kind = LAZULI_PJRT_CALL(plugin_, DeviceDescription_Kind, .device_description = description());
  return {kind.device_kind, kind.device_kind_size};
}

Buffer Device::upload(std::span<const std::byte> data, PJRT_Buffer_Type type, std::span<const int64_t> dims) {
  const auto made = LAZULI_PJRT_CALL(
      plugin_, Client_BufferFromHostBuffer, .client = client_, .data = data.data(), .type = type,
      .dims = dims.data(), .num_dims = dims.size(),
      .host_buffer_semantics = PJRT_HostBufferSemantics_kImmutableOnlyDuringCall, .device = handle_);
  LAZULI_PJRT_RELEASE(plugin_, Event_Destroy, .event = made.done_with_host_buffer);
  return {*this, made.buffer, std::ssize(data)};
}

Buffer Device::adopt(std::shared_ptr<const void> data, int64_t bytes, PJRT_Buffer_Type type,
                     std::span<const int64_t> dims) {
  const auto made =
      LAZULI_PJRT_CALL(plugin_, Client_BufferFromHostBuffer, .client = client_, .data = data.get(),
                       .type = type, .dims = dims.data(), .num_dims = dims.size(),
                       .host_buffer_semantics = PJRT_HostBufferSemantics_kMutableZeroCopy, .device = handle_);
  plugin_.when_ready(made.done_with_host_buffer,
                     [data = std::move(data)](const std::optional<Error>& /*error*/) {});
  return {*this, made.buffer, bytes};
}

Buffer Device::view(std::shared_ptr<const void> data, int64_t bytes, PJRT_Buffer_Type type,
                    std::span<const int64_t> dims) {
  using Held = std::shared_ptr<const void>;
  void* const address = const_cast<void*>(data.get());  // NOLINT(cppcoreguidelines-pro-type-const-cast)
  auto held = std::make_unique<Held>(std::move(data));
  const auto release = [](void* /*address*/, void* owner) { delete static_cast<Held*>(owner); };
  const auto made = LAZULI_PJRT_CALL(plugin_, Client_CreateViewOfDeviceBuffer, .client = client_,
                                     .device_buffer_ptr = address, .dims = dims.data(),
                                     .num_dims = dims.size(), .element_type = type, .device = handle_,
                                     .on_delete_callback = release, .on_delete_callback_arg = held.get());
  static_cast<void>(held.release());  // NOLINT(bugprone-unused-return-value): the plugin has it now.
  return {*this, made.buffer, bytes};
}

std::optional<int64_t> Device::memory_limit() const {
  try {
    const auto stats = LAZULI_PJRT_CALL(plugin_, Device_MemoryStats, .device = handle_);
    return stats.bytes_limit_is_set ? std::optional(stats.bytes_limit) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;  // The entry is optional.
  }
}

void Device::count(int64_t bytes) {
  const int64_t now = bytes_.fetch_add(bytes, std::memory_order_relaxed) + bytes;
  int64_t peak = peak_bytes_.load(std::memory_order_relaxed);
  while (now > peak && !peak_bytes_.compare_exchange_weak(peak, now, std::memory_order_relaxed)) {
  }
}

}  // namespace lazuli::pjrt
