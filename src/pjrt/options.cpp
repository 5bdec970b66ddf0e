#include "pjrt/options.h"

#include <algorithm>

#include "base/protobuf.h"

namespace lazuli::pjrt {
namespace {

using protobuf::bytes_field;
using protobuf::number_field;

// Field numbers from XLA's compile_options.proto and xla_data.proto.
constexpr int kBuildOptions = 3, kPortable = 4, kOverrides = 7;    // CompileOptionsProto
constexpr int kDeviceOrdinal = 1, kReplicas = 4, kPartitions = 5;  // ExecutableBuildOptionsProto
constexpr int kUseSpmd = 6, kAssignment = 9, kBackendOnly = 11, kOpenResults = 12, kUseShardy = 19;
constexpr int kReplicaCount = 1, kPartitionCount = 2, kPartition = 3;  // DeviceAssignmentProto
constexpr int kDeviceOfReplica = 1;
constexpr int kKey = 1, kValue = 2;              // A map's entry
constexpr int kString = 1, kBool = 2, kInt = 3;  // OptionOverrideProto

std::string serialize(const OptionValue& value) {
  if (const auto* flag = std::get_if<bool>(&value)) return number_field(kBool, *flag ? 1 : 0);
  if (const auto* number = std::get_if<int64_t>(&value)) return number_field(kInt, *number);
  return bytes_field(kString, std::get<std::string>(value));
}

std::string serialize(const Partitioning& partitioning) {
  const size_t count = partitioning.device_ids.size();
  std::string assignment = number_field(kReplicaCount, 1) + number_field(kPartitionCount, count);
  for (const int64_t id : partitioning.device_ids)
    assignment += bytes_field(kPartition, number_field(kDeviceOfReplica, id));
  std::string fields =
      number_field(kReplicas, 1) + number_field(kPartitions, count) + bytes_field(kAssignment, assignment);
  if (partitioning.is_done) return fields;
  fields += number_field(kUseSpmd, 1) + number_field(kUseShardy, 1);
  for (const bool is_open : partitioning.open_results) fields += number_field(kOpenResults, is_open ? 1 : 0);
  return fields;
}

std::string serialize_replicas(const std::vector<int64_t>& device_ids) {
  std::string fields =
      number_field(kReplicas, std::max<size_t>(device_ids.size(), 1)) + number_field(kPartitions, 1);
  if (device_ids.empty()) return fields;
  std::string devices;
  for (const int64_t id : device_ids) devices += number_field(kDeviceOfReplica, id);
  return fields +
         bytes_field(kAssignment, number_field(kReplicaCount, device_ids.size()) +
                                      number_field(kPartitionCount, 1) + bytes_field(kPartition, devices));
}

}  // namespace

std::string serialize_compile_options(const Options& overrides, const Partitioning& partitioning,
                                      const std::vector<int64_t>& replica_device_ids) {
  const bool is_whole = partitioning.device_ids.empty(), is_portable = is_whole && replica_device_ids.empty();
  const std::string build = number_field(kDeviceOrdinal, -1) +
                            (partitioning.is_done ? number_field(kBackendOnly, 1) : "") +
                            (is_whole ? serialize_replicas(replica_device_ids) : serialize(partitioning));
  std::string message = bytes_field(kBuildOptions, build) + number_field(kPortable, is_portable ? 1 : 0);
  for (const auto& [name, value] : overrides) {
    message += bytes_field(kOverrides, bytes_field(kKey, name) + bytes_field(kValue, serialize(value)));
  }
  return message;
}

}  // namespace lazuli::pjrt
