// Buffers lie in a memory of limited size that the host cannot see, and each gives one ready event.
#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "strict.h"

namespace strict {
namespace {

struct Allocation {
  PJRT_Device* device;
  int64_t bytes;
  bool gave_ready_event = false;
};

struct Use {
  int64_t bytes = 0;
  int64_t peak_bytes = 0;
};

std::mutex buffers_mutex;
auto& allocations = *new std::map<PJRT_Buffer*, Allocation>;
auto& uses = *new std::map<PJRT_Device*, Use>;

int64_t bytes_of(PJRT_Buffer* buffer) {
  return static_cast<int64_t>(
      STRICT_ASK(Buffer_OnDeviceSizeInBytes, .buffer = buffer).on_device_size_in_bytes);
}

// With the lock held.
Allocation& allocation_of(PJRT_Buffer* buffer) {
  const auto found = allocations.find(buffer);
  if (found == allocations.end()) abort_because("a buffer was used after it was destroyed");
  return found->second;
}

// With the lock held.
void free_memory(Allocation& allocation) {
  uses[allocation.device].bytes -= std::exchange(allocation.bytes, 0);
}

PJRT_Error* destroy_buffer(PJRT_Buffer_Destroy_Args* args) {
  if (const std::scoped_lock lock(buffers_mutex); args->buffer != nullptr) {
    free_memory(allocation_of(args->buffer));
    allocations.erase(args->buffer);
    forget_memory_kind(args->buffer);
  }
  return cpu().PJRT_Buffer_Destroy(args);
}

// Keeps the CPU plugin's new buffer if it fits, and otherwise destroys it.
PJRT_Error* admit(PJRT_Buffer* buffer) {
  const auto lack = lack_of_memory(STRICT_ASK(Buffer_Device, .buffer = buffer).device, bytes_of(buffer));
  if (lack) {
    STRICT_ASK(Buffer_Destroy, .buffer = buffer);
  } else {
    note_new_buffer(buffer);
  }
  return make_error(lack);
}

PJRT_Error* refuse_host_access() {
  return make_error(Failure{PJRT_Error_Code_UNIMPLEMENTED, "the host cannot share this device's memory"});
}

PJRT_Error* upload(PJRT_Client_BufferFromHostBuffer_Args* args) {
  if (args->host_buffer_semantics == PJRT_HostBufferSemantics_kImmutableZeroCopy ||
      args->host_buffer_semantics == PJRT_HostBufferSemantics_kMutableZeroCopy)
    return refuse_host_access();
  if (PJRT_Error* const error = cpu().PJRT_Client_BufferFromHostBuffer(args)) return error;
  if (PJRT_Error* const error = admit(args->buffer)) {
    STRICT_ASK(Event_Destroy, .event = args->done_with_host_buffer);
    return error;
  }
  args->done_with_host_buffer = late_event(args->done_with_host_buffer);
  return nullptr;
}

PJRT_Error* download(PJRT_Buffer_ToHostBuffer_Args* args) {
  // This only asks for the size, and gives no event.
  if (args->dst == nullptr) return cpu().PJRT_Buffer_ToHostBuffer(args);
  if (args->host_layout == nullptr && STRICT_ASK(Buffer_Dimensions, .buffer = args->src).num_dims > 1)
    return make_error(Failure{PJRT_Error_Code_INVALID_ARGUMENT, "the device's own layout is not row-major"});
  const auto staged = std::make_shared<std::vector<char>>(args->dst_size + 1);
  PJRT_Buffer_ToHostBuffer_Args staging = *args;
  staging.dst = staged->data();
  if (PJRT_Error* const error = cpu().PJRT_Buffer_ToHostBuffer(&staging)) return error;
  args->event = late_event(staging.event, [staged, destination = args->dst, size = args->dst_size] {
    std::memcpy(destination, staged->data(), size);
  });
  return nullptr;
}

PJRT_Error* copy_to_device(PJRT_Buffer_CopyToDevice_Args* args) {
  PJRT_Error* const error = cpu().PJRT_Buffer_CopyToDevice(args);
  return error != nullptr ? error : admit(args->dst_buffer);
}

PJRT_Error* copy_to_memory(PJRT_Buffer_CopyToMemory_Args* args) {
  PJRT_Error* const error = cpu().PJRT_Buffer_CopyToMemory(args);
  return error != nullptr ? error : admit(args->dst_buffer);
}

PJRT_Error* ready_event(PJRT_Buffer_ReadyEvent_Args* args) {
  if (const std::scoped_lock lock(buffers_mutex);
      std::exchange(allocation_of(args->buffer).gave_ready_event, true))
    return make_error(Failure{PJRT_Error_Code_INTERNAL, "a buffer was asked for a second ready event"});
  if (PJRT_Error* const error = cpu().PJRT_Buffer_ReadyEvent(args)) return error;
  args->event = late_event(args->event);
  return nullptr;
}

PJRT_Error* memory_stats(PJRT_Device_MemoryStats_Args* args) {
  const std::scoped_lock lock(buffers_mutex);
  const Use& use = uses[args->device];
  *args = {.struct_size = args->struct_size,
           .device = args->device,
           .bytes_in_use = use.bytes,
           .peak_bytes_in_use = use.peak_bytes,
           .peak_bytes_in_use_is_set = true,
           .bytes_limit = options().memory_limit,
           .bytes_limit_is_set = true};
  return nullptr;
}

}  // namespace

std::optional<Failure> lack_of_memory(PJRT_Device* device, int64_t bytes) {
  const std::scoped_lock lock(buffers_mutex);
  const int64_t left = options().memory_limit - uses[device].bytes;
  if (bytes <= left) return std::nullopt;
  return Failure{PJRT_Error_Code_RESOURCE_EXHAUSTED, "cannot allocate " + std::to_string(bytes) +
                                                         " bytes, with " + std::to_string(left) + " left"};
}

void note_new_buffer(PJRT_Buffer* buffer) {
  const Allocation allocation{STRICT_ASK(Buffer_Device, .buffer = buffer).device, bytes_of(buffer)};
  const std::scoped_lock lock(buffers_mutex);
  allocations.emplace(buffer, allocation);
  Use& use = uses[allocation.device];
  use.bytes += allocation.bytes;
  use.peak_bytes = std::max(use.peak_bytes, use.bytes);
}

void note_if_donated(PJRT_Buffer* buffer) {
  if (!STRICT_ASK(Buffer_IsDeleted, .buffer = buffer).is_deleted) return;
  const std::scoped_lock lock(buffers_mutex);
  free_memory(allocation_of(buffer));
}

void wrap_buffers(PJRT_Api& api) {
  api.PJRT_Client_BufferFromHostBuffer = upload;
  api.PJRT_Buffer_ToHostBuffer = download;
  api.PJRT_Buffer_CopyToDevice = copy_to_device;
  api.PJRT_Buffer_CopyToMemory = copy_to_memory;
  api.PJRT_Buffer_ReadyEvent = ready_event;
  api.PJRT_Buffer_Destroy = destroy_buffer;
  api.PJRT_Device_MemoryStats = memory_stats;
  api.PJRT_Buffer_IsOnCpu = [](PJRT_Buffer_IsOnCpu_Args* args) -> PJRT_Error* {
    args->is_on_cpu = false;
    return nullptr;
  };
  const auto refuse = [](auto* /*args*/) { return refuse_host_access(); };
  api.PJRT_Client_CreateViewOfDeviceBuffer = refuse;
  api.PJRT_Buffer_UnsafePointer = refuse;
  api.PJRT_Buffer_IncreaseExternalReferenceCount = refuse;
  api.PJRT_Buffer_OpaqueDeviceMemoryDataPointer = refuse;
  // These would hand out the CPU plugin's own buffers and events.
  api.PJRT_Buffer_CopyRawToHost = nullptr;
  api.PJRT_Client_CreateAliasBuffer = nullptr;
  api.PJRT_Client_CreateBuffersForAsyncHostToDevice = nullptr;
  api.PJRT_Client_CreateUninitializedBuffer = nullptr;
}

}  // namespace strict
