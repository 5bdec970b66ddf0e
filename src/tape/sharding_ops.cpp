#include "tape/sharding_ops.h"

#include <utility>

#include "hlo/device_collective.h"
#include "hlo/partitioning.h"

namespace lazuli::tape {
namespace {

using hlo::ShardingRef;
using hlo::Values;

constexpr const char* kConstraint = "custom_sharding";

class ShardingOp final : public Op {
 public:
  ShardingOp(std::string label, std::vector<hlo::Type> from, std::vector<hlo::Type> to, ShardingRef sharding,
             hlo::Body body, const Hash& details = {})
      : sharding_(std::move(sharding)), body_(std::move(body)) {
    name = std::move(label);
    role = Role::kSharding;
    takes_any_sizes = name == kConstraint;
    operand_types = std::move(from);
    result_types = std::move(to);
    Hasher hasher;
    hasher.add(name).add(key_of(sharding_)).add(details);
    for (size_t i = 0; i < operand_types.size(); ++i)
      add_type(add_type(hasher, operand_types[i]), result_types[i]);
    fingerprint = hasher.finish();
  }

  Values lower(const Values& operands, const Values& /*scalars*/) const override { return body_(operands); }

  std::vector<std::string> attributes(std::span<const int64_t> /*scalars*/) const override {
    if (!sharding_) return {};
    return {"sharding=" + sharding_->text()};
  }

 private:
  ShardingRef sharding_;
  hlo::Body body_;
};

DatumRef record(Tape& tape, const std::string& name, TypedDatum value, const hlo::Dims& dims,
                const ShardingRef& sharding, hlo::Body body, const Hash& details = {}) {
  auto op = std::make_shared<const ShardingOp>(name, std::vector{value.type},
                                               std::vector{hlo::Type{value.type.dtype, dims}}, sharding,
                                               std::move(body), details);
  DatumRef result = tape.append(std::move(op), {&value.datum, 1})[0];
  result->sharding = sharding;
  return result;
}

ShardingRef manual_among(const std::vector<hlo::Dims>& groups, const hlo::Dims& dims) {
  return hlo::Sharding::manual(std::ssize(dims), std::ssize(groups) * std::ssize(groups.at(0)));
}

}  // namespace

DatumRef record_constraint(Tape& tape, TypedDatum value, const ShardingRef& sharding) {
  const hlo::Dims dims = value.type.dims;
  return record(tape, kConstraint, std::move(value), dims, sharding,
                [sharding](const Values& x) { return Values{constrain(x[0], *sharding)}; });
}

DatumRef record_to_manual(Tape& tape, TypedDatum value, const ShardingRef& sharding) {
  const hlo::Dims shard = sharding->shard_dims(value.type.dims);
  DatumRef result = record(tape, "to_manual", std::move(value), shard, sharding, [sharding](const Values& x) {
    require(x[0].rank() == std::ssize(sharding->tiles()), "this tensor is manually sharded already");
    return Values{to_manual(hlo::is_partitioned() ? x[0] : constrain(x[0], *sharding), *sharding)};
  });
  result->sharding = hlo::Sharding::manual(std::ssize(shard), std::ssize(sharding->devices()));
  return result;
}

DatumRef record_from_manual(Tape& tape, TypedDatum value, const ShardingRef& sharding,
                            const hlo::Dims& dims) {
  require(sharding->shard_dims(dims) == value.type.dims, ErrorKind::kValue,
          "a tensor of shape {} in {} tiles has shards of shape {}, but this one has the shape {}", dims,
          sharding->tiles(), sharding->shard_dims(dims), value.type.dims);
  return record(tape, "from_manual", std::move(value), dims, sharding,
                [sharding, dims](const Values& x) { return Values{from_manual(x[0], *sharding, dims)}; });
}

TypedDatum record_among_devices(Tape& tape, TypedDatum value, const hlo::Collective& collective) {
  const hlo::Type type = value.type, result = collective.result_types({type})[0];
  return {record(
              tape, collective.name(), std::move(value), result.dims,
              manual_among(collective.groups, result.dims),
              [collective, type](const Values& x) { return Values{among_devices(collective, x[0], type)}; },
              Hasher().add(collective.encode()).finish()),
          result};
}

DatumRef record_agreement(Tape& tape, TypedDatum value, const std::vector<hlo::Dims>& groups,
                          const std::string& message) {
  const hlo::Type type = value.type;
  return record(
      tape, "shard_map", std::move(value), type.dims, manual_among(groups, type.dims),
      [groups, type, message](const Values& x) { return Values{agreed_on(groups, x[0], type, message)}; },
      Hasher().add(hlo::Collective{.groups = groups}.encode()).add(message).finish());
}

std::array<DatumRef, 2> record_shard_alike(Tape& tape, TypedDatum first, TypedDatum second) {
  require(first.type.dims == second.type.dims, ErrorKind::kValue,
          "shard_as: expected two tensors of one shape, but got {} and {}", first.type.dims,
          second.type.dims);
  if (is_split(first.datum->sharding))
    return {first.datum, record_constraint(tape, second, first.datum->sharding)};
  if (is_split(second.datum->sharding))
    return {record_constraint(tape, first, second.datum->sharding), second.datum};
  const std::vector types{first.type, second.type};
  std::array operands{std::move(first.datum), std::move(second.datum)};
  const auto results = tape.append(std::make_shared<const ShardingOp>("shard_as", types, types, nullptr,
                                                                      [](const Values& both) {
                                                                        shard_alike(both);
                                                                        return both;
                                                                      }),
                                   operands);
  return {results[0], results[1]};
}

}  // namespace lazuli::tape
