#include "backends/cpu/timers.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "base/protobuf.h"
#include "compile/hlo_fields.h"
#include "hlo/printer.h"

namespace lazuli::cpu {
namespace {

using protobuf::bytes_field;
using protobuf::Message;
using protobuf::number_field;
using namespace compile::fields;  // NOLINT(google-build-using-namespace)

// XLA makes a single kernel of a small call.
bool runs_computations(const Message& instruction) {
  const std::string_view opcode = instruction.text(kOpcode);
  return opcode == "while" || opcode == "conditional" ||
         (opcode == "call" &&
          instruction.text(kFrontendAttributes).find("small_call") == std::string_view::npos);
}

bool does_work(const Message& instruction) {
  static constexpr auto kIdle =
      std::to_array<std::string_view>({"parameter", "constant", "tuple", "get-tuple-element", "bitcast",
                                       "opt-barrier", "after-all", "add-dependency"});
  return !runs_computations(instruction) &&
         std::ranges::find(kIdle, instruction.text(kOpcode)) == kIdle.end();
}

class Editor {
 public:
  explicit Editor(const std::vector<Message>& computations) {
    for (const Message& computation : computations)
      next_computation_ = std::max(next_computation_, computation.number(kComputationId) + 1);
  }

  // The computation, after those that it now calls, as fields of the module.
  std::string edited(const Message& computation) {
    std::string called, bytes = computation.without({kInstructions});
    std::unordered_map<int64_t, std::string_view> shapes;
    for (const Message& instruction : computation.messages(kInstructions)) {
      shapes.emplace(instruction.number(kId), instruction.text(kShape));
      if (!does_work(instruction)) {
        // With its sharding, a parameter would be taken for the whole array, and be split again.
        bytes += bytes_field(kInstructions, instruction.without({kSharding}));
        continue;
      }
      const int64_t id = next_computation_++;
      called += bytes_field(kComputations, between_timers(instruction, shapes, id));
      bytes += bytes_field(kInstructions, instruction.only({kShape, kId, kOperands, kControlPredecessors}) +
                                              named(id, "call") + bytes_field(kOpcode, "call") +
                                              number_field(kCalled, id));
    }
    return called + bytes_field(kComputations, bytes);
  }

 private:
  static std::string named(int64_t computation, std::string_view part) {
    return bytes_field(kName, fmt::format("timed_{}_{}", computation, part));
  }

  // XLA starts any instruction whose operands are ready, but runs a computation of a few in order.
  static std::string between_timers(const Message& instruction,
                                    const std::unordered_map<int64_t, std::string_view>& shapes, int64_t id) {
    constexpr int kBitsOfPosition = 32;
    std::string bytes = named(id, "body") + number_field(kComputationId, id);
    int64_t next = id << kBitsOfPosition;
    const auto add = [&](const std::string& fields) {
      bytes += bytes_field(kInstructions, fields + number_field(kId, next));
      return next++;
    };
    const auto timer = [&](std::string_view target) {
      return named(id, target) + bytes_field(kOpcode, "custom-call") + bytes_field(kTarget, target) +
             bytes_field(kShape, number_field(kElementType, kS64) + bytes_field(kLayout, "")) +
             number_field(kApiVersion, kTypedFfi) + number_field(kHasSideEffect, 1);
    };
    std::string work = instruction.without({kId, kOperands, kControlPredecessors, kSharding});
    for (int64_t number = 0; const int64_t operand : instruction.numbers(kOperands)) {
      work += number_field(
          kOperands, add(named(id, fmt::format("p{}", number)) + bytes_field(kOpcode, "parameter") +
                         bytes_field(kShape, shapes.at(operand)) + number_field(kParameterNumber, number)));
      ++number;
    }
    const int64_t start = add(timer(kStartTimerTarget));
    const int64_t root = add(work + number_field(kControlPredecessors, start));
    add(timer(kStopTimerTarget) + number_field(kOperands, start) + number_field(kControlPredecessors, root) +
        bytes_field(kConfig, fmt::format("{{name = {}}}", hlo::quoted(instruction.text(kName)))));
    return bytes + number_field(kRootId, root);
  }

  int64_t next_computation_ = 0;
};

}  // namespace

std::string with_timers(std::string_view module) {
  const Message whole(module);
  const std::vector<Message> computations = whole.messages(kComputations);
  // Not those of fusions and reductions. A computation comes before its callers.
  std::unordered_set<int64_t> timed{whole.number(kEntryId)};
  for (const Message& computation : std::views::reverse(computations)) {
    if (!timed.contains(computation.number(kComputationId))) continue;
    for (const Message& instruction : computation.messages(kInstructions)) {
      if (!runs_computations(instruction)) continue;
      for (const int64_t called : instruction.numbers(kCalled)) timed.insert(called);
    }
  }
  Editor editor(computations);
  std::string bytes = whole.without({kComputations, kSchedule});
  for (const Message& computation : computations) {
    bytes += timed.contains(computation.number(kComputationId))
                 ? editor.edited(computation)
                 : bytes_field(kComputations, computation.without({}));
  }
  return bytes;
}

}  // namespace lazuli::cpu
