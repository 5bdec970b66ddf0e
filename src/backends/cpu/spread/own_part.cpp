#include "backends/cpu/spread/own_part.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "backends/cpu/spread/device_calls.h"
#include "base/protobuf.h"
#include "compile/hlo_fields.h"
#include "compile/hlo_proto.h"

namespace lazuli::cpu {
namespace {

using hlo::Collective;
using hlo::Dims;
using protobuf::bytes_field;
using protobuf::Message;
using protobuf::number_field;
using Kind = Collective::Kind;

using namespace compile::fields;  // NOLINT(google-build-using-namespace)

std::optional<Kind> kind_of(std::string_view opcode) {
  static const std::map<std::string_view, Kind> kinds{{"all-reduce", Kind::kAllReduce},
                                                      {"all-gather", Kind::kAllGather},
                                                      {"reduce-scatter", Kind::kReduceScatter},
                                                      {"all-to-all", Kind::kAllToAll},
                                                      {"collective-permute", Kind::kPermute}};
  if (const auto found = kinds.find(opcode); found != kinds.end()) return found->second;
  const bool involves_devices =
      std::ranges::any_of(std::array{"all-", "collective-", "ragged-all-", "send", "recv"},
                          [&](const char* start) { return opcode.starts_with(start); });
  require(!involves_devices, ErrorKind::kNotImplemented, "the CPU has no {} between processes", opcode);
  return std::nullopt;
}

std::vector<Dims> listed_groups(const Message& instruction) {
  const Message devices = instruction.message(kDeviceList);
  std::vector<Dims> groups;
  if (const Message iota = devices.message(kIotaGroups); iota.number(kGroupSize) != 0) {
    const Dims all = compile::iota_devices(iota.numbers(kIotaDimensions), iota.numbers(kIotaOrder));
    for (auto first = all.begin(); first != all.end(); first += iota.number(kGroupSize))
      groups.emplace_back(first, first + iota.number(kGroupSize));
    return groups;
  }
  const auto listed = devices.messages(kListedGroups);
  for (const Message& group : listed.empty() ? instruction.messages(kGroups) : listed)
    groups.push_back(group.numbers(kMembers));
  return groups;
}

// The bytes of a gathered or scattered array must be those of its parts in turn, as for XLA's own transport.
void check_parts_are_outermost(const Message& instruction) {
  const Message shape = instruction.message(kShape);
  const auto arrays = shape.messages(kTupleShapes);
  for (const Message& array : arrays.empty() ? std::vector{shape} : arrays) {
    require(array.message(kLayout).numbers(kMinorToMajor).back() == instruction.number(kDimensions),
            ErrorKind::kNotImplemented, "the CPU cannot send the parts of {} between processes as they lie",
            instruction.text(kName));
  }
}

class Editor {
 public:
  Editor(const std::vector<Message>& computations, const Dims& device_order) : device_order_(device_order) {
    for (const Message& computation : computations)
      computations_.emplace(computation.number(kComputationId), &computation);
  }

  std::string edited(const Message& computation) {
    std::string bytes = computation.without({kInstructions});
    for (const Message& instruction : computation.messages(kInstructions))
      bytes += bytes_field(kInstructions, edited_instruction(instruction));
    return bytes;
  }

 private:
  std::string edited_instruction(const Message& instruction) {
    if (instruction.text(kOpcode) == "partition-id")
      return as_call(instruction, kPartitionIdTarget, hlo::inverse_permutation(device_order_));
    const std::optional<Kind> kind = kind_of(instruction.text(kOpcode));
    // With its sharding, a parameter would be taken for the whole array, and be split again.
    if (!kind) return instruction.without({kSharding});
    return as_call(instruction, kDeviceCollectiveTarget, collective_of(instruction, *kind).encode());
  }

  static std::string as_call(const Message& instruction, std::string_view target, const Dims& numbers) {
    return instruction.only({kName, kShape, kMetadata, kId, kOperands, kControlPredecessors}) +
           bytes_field(kOpcode, "custom-call") + bytes_field(kTarget, target) +
           number_field(kApiVersion, kTypedFfi) + number_field(kHasSideEffect, 1) +
           bytes_field(kConfig, fmt::format("{{numbers = array<i64: {}>}}", fmt::join(numbers, ", ")));
  }

  Collective collective_of(const Message& instruction, Kind kind) {
    Collective collective{.kind = kind, .groups = groups_of(instruction, kind), .channel = sites_++};
    if (kind == Kind::kAllReduce || kind == Kind::kReduceScatter)
      collective.reduction = reduction_of(*computations_.at(instruction.number(kCalled)));
    if (kind == Kind::kAllGather || kind == Kind::kReduceScatter) check_parts_are_outermost(instruction);
    for (const Message& pair : instruction.messages(kPairs))
      collective.pairs.push_back({pair.number(kSource), pair.number(kDestination)});
    for (auto* const table : {&collective.groups, &collective.pairs}) {
      for (Dims& row : *table) row = hlo::pick(device_order_, row);
    }
    return collective;
  }

  // There is one replica, so groups of replicas hold either all the partitions or each one alone.
  std::vector<Dims> groups_of(const Message& instruction, Kind kind) const {
    std::vector<Dims> groups;
    if (instruction.number(kChannel) == 0 && kind != Kind::kPermute) {
      for (int64_t partition = 0; partition < std::ssize(device_order_); ++partition)
        groups.push_back({partition});
    } else if (kind == Kind::kAllToAll || instruction.number(kHasGlobalIds) != 0) {
      groups = listed_groups(instruction);
    }
    return groups.empty() ? std::vector<Dims>{hlo::range(0, std::ssize(device_order_))} : groups;
  }

  static Collective::Reduction reduction_of(const Message& computation) {
    // In the order of the enum.
    static constexpr std::array<std::string_view, 7> kOpcodes{"add", "multiply", "minimum", "maximum",
                                                              "and", "or",       "xor"};
    const auto instructions = computation.messages(kInstructions);
    const auto root = std::ranges::find(instructions, computation.number(kRootId),
                                        [](const Message& each) { return each.number(kId); });
    const auto* const opcode = std::ranges::find(kOpcodes, root->text(kOpcode));
    require(opcode != kOpcodes.end() && instructions.size() == 3, ErrorKind::kNotImplemented,
            "the CPU cannot reduce with {} between processes", computation.text(kName));
    return static_cast<Collective::Reduction>(opcode - kOpcodes.begin());
  }

  const Dims& device_order_;
  int64_t sites_ = 0;
  std::map<int64_t, const Message*> computations_;
};

}  // namespace

std::string with_device_calls(std::string_view module, const Dims& device_order) {
  const Message whole(module);
  const std::vector<Message> computations = whole.messages(kComputations);
  Editor editor(computations, device_order);
  std::string bytes = whole.without({kComputations, kSchedule});
  for (const Message& computation : computations)
    bytes += bytes_field(kComputations, editor.edited(computation));
  return bytes;
}

}  // namespace lazuli::cpu
