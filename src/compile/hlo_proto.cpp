#include "compile/hlo_proto.h"

#include <algorithm>

#include "base/error.h"
#include "base/protobuf.h"
#include "compile/hlo_fields.h"

namespace lazuli::compile {
namespace {

using hlo::Dims;
using protobuf::Message;

// Field numbers from XLA's hlo.proto and xla_data.proto.
constexpr int kOutputSharding = 12;                                      // HloModuleProto
constexpr int kDimensions = 3;                                           // ShapeProto
constexpr int kType = 1, kTiles = 3, kDevices = 4, kTupleShardings = 5;  // OpSharding
constexpr int kHasCopies = 6, kIotaDimensions = 9, kIotaPermutation = 10;
constexpr int64_t kReplicated = 0, kTuple = 2, kTiled = 3;  // OpSharding::Type

hlo::ShardingRef to_sharding(const Message& sharding, int64_t rank, const Dims& device_order) {
  if (sharding.number(kType) == kReplicated) return hlo::Sharding::replicated(rank, std::ssize(device_order));
  require(sharding.number(kType) == kTiled, "the partitioner chose a kind of sharding that is not supported");
  Dims tiles = sharding.numbers(kTiles), devices = sharding.numbers(kDevices);
  tiles.resize(rank);  // Any more are for copies.
  if (devices.empty())
    devices = iota_devices(sharding.numbers(kIotaDimensions), sharding.numbers(kIotaPermutation));
  devices = hlo::pick(device_order, devices);
  // As users' are, so that equal shardings are spelled alike.
  const int64_t copies = std::ssize(devices) / hlo::product(tiles);
  for (auto first = devices.begin(); first != devices.end(); first += copies)
    std::sort(first, first + copies);
  return std::make_shared<const hlo::Sharding>(std::move(tiles), std::move(devices));
}

}  // namespace

Dims iota_devices(const Dims& dims, const Dims& permutation) {
  Dims devices{0};
  for (const int64_t axis : permutation) {
    const int64_t stride = hlo::product(std::span(dims).subspan(axis + 1));
    Dims longer;
    for (const int64_t device : devices) {
      for (int64_t i = 0; i < dims[axis]; ++i) longer.push_back(device + i * stride);
    }
    devices = std::move(longer);
  }
  return devices;
}

Dims dims_of_shape(std::string_view shape) { return Message(shape).numbers(kDimensions); }

hlo::ShardingRef first_sharding(std::string_view sharding, int64_t rank, int64_t device_count) {
  const Message whole(sharding);
  return to_sharding(whole.number(kType) == kTuple ? whole.messages(kTupleShardings).at(0) : whole, rank,
                     hlo::range(0, device_count));
}

std::string sharding_proto(const hlo::Sharding& sharding) {
  using protobuf::number_field;
  if (hlo::product(sharding.tiles()) == 1) return number_field(kType, kReplicated);
  std::string proto = number_field(kType, kTiled);
  for (const int64_t count : sharding.tiles()) proto += number_field(kTiles, count);
  if (sharding.copies() > 1) proto += number_field(kTiles, sharding.copies()) + number_field(kHasCopies, 1);
  for (const int64_t device : sharding.devices()) proto += number_field(kDevices, device);
  return proto;
}

std::string tuple_sharding_proto(std::span<const hlo::Sharding> elements) {
  std::string proto = protobuf::number_field(kType, kTuple);
  for (const hlo::Sharding& each : elements)
    proto += protobuf::bytes_field(kTupleShardings, sharding_proto(each));
  return proto;
}

std::vector<hlo::ShardingRef> result_shardings(std::string_view module, const std::vector<hlo::Type>& results,
                                               const Dims& device_order) {
  const Message whole = Message(module).message(kOutputSharding);
  const auto each =
      whole.number(kType) == kTuple ? whole.messages(kTupleShardings) : std::vector(results.size(), whole);
  std::vector<hlo::ShardingRef> shardings;
  shardings.reserve(results.size());
  for (size_t i = 0; i < results.size(); ++i)
    shardings.push_back(to_sharding(each.at(i), results[i].rank(), device_order));
  return shardings;
}

std::unordered_map<std::string, tape::Label> labels_in(std::string_view module) {
  std::unordered_map<std::string, tape::Label> labels;
  // Of each computation, that of its last instruction which has one. A computation comes before its callers.
  std::unordered_map<int64_t, std::string_view> last_names;
  for (const protobuf::Message& computation : protobuf::Message(module).messages(fields::kComputations)) {
    std::string_view& last = last_names[computation.number(fields::kComputationId)];
    for (const protobuf::Message& instruction : computation.messages(fields::kInstructions)) {
      std::string_view name = instruction.message(fields::kMetadata).text(fields::kOpName);
      const std::string_view opcode = instruction.text(fields::kOpcode);
      if (name.empty() && opcode == "fusion") name = last_names[instruction.numbers(fields::kCalled).at(0)];
      if (!name.empty() && opcode != "parameter") last = name;
      labels.emplace(instruction.text(fields::kName), tape::Label::in(name));
    }
  }
  return labels;
}

}  // namespace lazuli::compile
