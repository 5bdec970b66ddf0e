#include "pjrt/options.h"

#include <string_view>

namespace lazuli::pjrt {
namespace {

// The two wire types of Protocol Buffers that these few messages need.
std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string number_field(uint64_t field, uint64_t value) { return varint(field << 3) + varint(value); }

std::string bytes_field(uint64_t field, std::string_view bytes) {
  return (varint(field << 3 | 2) + varint(bytes.size())).append(bytes);
}

// Field numbers from XLA's compile_options.proto.
constexpr int kBuildOptions = 3, kPortable = 4, kOverrides = 7;    // CompileOptionsProto
constexpr int kDeviceOrdinal = 1, kReplicas = 4, kPartitions = 5;  // ExecutableBuildOptionsProto
constexpr int kKey = 1, kValue = 2;                                // A map's entry
constexpr int kString = 1, kBool = 2, kInt = 3;                    // OptionOverrideProto

std::string serialize(const OptionValue& value) {
  if (const auto* flag = std::get_if<bool>(&value)) return number_field(kBool, *flag ? 1 : 0);
  if (const auto* number = std::get_if<int64_t>(&value)) return number_field(kInt, *number);
  return bytes_field(kString, std::get<std::string>(value));
}

}  // namespace

std::string serialize_compile_options(const Options& overrides) {
  const std::string build =
      number_field(kDeviceOrdinal, -1) + number_field(kReplicas, 1) + number_field(kPartitions, 1);
  std::string message = bytes_field(kBuildOptions, build) + number_field(kPortable, 1);
  for (const auto& [name, value] : overrides) {
    message += bytes_field(kOverrides, bytes_field(kKey, name) + bytes_field(kValue, serialize(value)));
  }
  return message;
}

}  // namespace lazuli::pjrt
