#include "tape/offloading.h"

#include <memory>
#include <utility>

#include "hlo/host_memory.h"

namespace lazuli::tape {
namespace {

class Move final : public Op {
 public:
  Move(bool goes_to_host, const hlo::Type& type) {
    name = goes_to_host ? "place_to_host" : "place_to_device";
    role = Role::kMove;
    takes_host_operands = takes_any_sizes = true;
    operand_types = result_types = {type};
    if (goes_to_host) offloaded_results = {0};
    Hasher hasher;
    fingerprint = add_type(hasher.add(name), type).finish();
  }

  hlo::Values lower(const hlo::Values& operands, const hlo::Values& /*scalars*/) const override {
    return {offloaded_results.empty() ? to_device(operands[0]) : to_host(operands[0])};
  }
};

DatumRef record_move(Tape& tape, bool goes_to_host, TypedDatum value) {
  const hlo::ShardingRef sharding = value.datum->sharding;
  DatumRef moved = tape.append(std::make_shared<const Move>(goes_to_host, value.type), {&value.datum, 1})[0];
  moved->sharding = sharding;
  return moved;
}

}  // namespace

DatumRef record_offload(Tape& tape, TypedDatum value) {
  return value.datum->is_offloaded ? value.datum : record_move(tape, /*goes_to_host=*/true, std::move(value));
}

DatumRef record_fetch(Tape& tape, TypedDatum value) {
  // A traced function does not know where its arguments will lie.
  const bool may_be_on_host = value.datum->is_offloaded || value.datum->is_symbolic;
  return may_be_on_host ? record_move(tape, /*goes_to_host=*/false, std::move(value)) : value.datum;
}

}  // namespace lazuli::tape
