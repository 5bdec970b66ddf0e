// Collectives as StableHLO's own operations.
//
// XLA takes all replicas to run one program, but each rank compiles its own, and they differ as soon as one
// rank reads a value that the others do not. So nothing that the ranks must agree on is left to the compiler:
//   - Arrays travel as vectors, which have only one layout.
//   - Barriers keep the collectives in order, and apart from each other and from what surrounds them.
//   - The token depends on every result, since XLA drops a collective whose result this rank does not use.
//   - A reduction's operand depends on the replica, since XLA multiplies a constant rather than send it.
#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "hlo/barrier.h"
#include "hlo/collective.h"
#include "hlo/collective_parts.h"
#include "hlo/elementwise.h"
#include "hlo/replica_groups.h"
#include "hlo/shape.h"
#include "hlo/structured.h"
#include "hlo/table.h"
#include "hlo/target.h"

namespace lazuli::hlo {
namespace {

using Kind = Collective::Kind;
using Reduction = Collective::Reduction;

// Small arrays are joined up to this size, so that each does not cost a round among the ranks.
constexpr int64_t kBucketBytes = int64_t{32} << 20;

Value replica_id() { return convert(emit("stablehlo.replica_id", {}, {DType::kUInt32, {}}), DType::kInt32); }

// The positions of the operands that travel together. The last come first, as gradients are made.
std::vector<Dims> buckets_of(const Values& operands) {
  struct Open {
    size_t index;
    int64_t bytes;
  };
  std::vector<Dims> buckets;
  std::map<DType, Open> open;
  for (int64_t i = std::ssize(operands) - 1; i >= 0; --i) {
    const Type& type = operands[i].type();
    if (type.numel() == 0) continue;
    if (!open.contains(type.dtype) || open[type.dtype].bytes + type.bytes() > kBucketBytes) {
      open[type.dtype] = {buckets.size(), 0};
      buckets.emplace_back();
    }
    open[type.dtype].bytes += type.bytes();
    buckets[open[type.dtype].index].push_back(i);
  }
  return buckets;
}

// Takes and gives matrices, with one row, or one for each member of the group.
class StandardEmitter {
 public:
  StandardEmitter(const Collective& collective, Value token)
      : collective_(collective),
        size_(std::ssize(collective.groups.at(0))),
        groups_(covering_groups(collective.groups, collective.replicas)),
        is_even_(are_of_one_size(groups_)),
        token_(token) {}

  Value token() const { return token_; }

  Value run(Value x) {
    if (collective_.kind == Kind::kPermute || collective_.is_point_to_point()) return permute(x);
    if (size_ == 1) return x;
    if (x.dtype() != DType::kBool) return run(x, collective_.reduction);
    return convert(run(convert(x, DType::kUInt8), on_zeros_and_ones(collective_.reduction)), DType::kBool);
  }

 private:
  Value run(Value x, Reduction reduction) {
    switch (collective_.kind) {
      case Kind::kAllReduce:
        return all_reduce(x, reduction);
      case Kind::kAllGather:
        return all_gather(x);
      case Kind::kReduceScatter:
        return reduce_scatter(x, reduction);
      case Kind::kAllToAll:
        return all_to_all(x);
      default:  // A TPU has no collective_broadcast, and a GPU would make a communicator for each root.
        return merge(position() == collective_.root, x);
    }
  }

  Value all_reduce(Value x, Reduction reduction) {
    if (is_reduced_on_arrival(reduction, x.dtype()))
      return reshape(reduce_rows(reduction, all_gather(reshape(x, {1, x.numel()}))), x.dims());
    return among_groups("stablehlo.all_reduce", select(replica_id() != collective_.replicas, x, 0), x.dims(),
                        "", reduction);
  }

  // Only an all-reduce may have groups of different sizes, so for those the others are made of one.
  Value all_gather(Value row) {
    const Dims dims{size_, row.numel()};
    if (!is_even_) return merge(iota({DType::kInt32, dims}, 0) == position(), broadcast_to(row, dims));
    return among_groups("stablehlo.all_gather", row, dims, "all_gather_dim = 0 : i64, ");
  }

  Value reduce_scatter(Value rows, Reduction reduction) {
    const Dims dims{1, rows.size(1)};
    if (!is_even_) return own_part(all_reduce(rows, reduction), 0);
    if (is_reduced_on_arrival(reduction, rows.dtype()))
      return reshape(reduce_rows(reduction, all_to_all(rows)), dims);
    return among_groups("stablehlo.reduce_scatter", rows, dims, "scatter_dimension = 0 : i64, ", reduction);
  }

  Value all_to_all(Value rows) {
    if (!is_even_) {
      const Value everyones = all_gather(reshape(rows, {1, rows.numel()}));
      return reshape(own_part(reshape(everyones, join({size_}, rows.dims())), 1), rows.dims());
    }
    return among_groups(
        "stablehlo.all_to_all", rows, rows.dims(),
        fmt::format("split_dimension = 0 : i64, concat_dimension = 0 : i64, split_count = {} : i64, ",
                    size_));
  }

  Value permute(Value x) {
    if (collective_.pairs.empty()) return full(0, x.type());
    std::vector<Dims> pairs = collective_.pairs;
    // A neighbour stands in for a peer that is only known when it runs.
    for (Dims& pair : pairs)
      std::ranges::replace(pair, Collective::kOtherEnd, (std::ranges::max(pair) + 1) % collective_.replicas);
    return exchange("stablehlo.collective_permute", x, x.dims(),
                    table_attribute("source_target_pairs", pairs), {});
  }

  // Each element from the one member for which `is_own` holds. A sum of integers keeps -0 and NaNs' payloads.
  Value merge(Value is_own, Value x) {
    const DType dtype = x.dtype();
    if (is_complex(dtype)) {
      const Value real_part = merge(is_own, real(x));
      return make_complex(real_part, merge(is_own, imag(x)));
    }
    const bool has_bits = is_float(dtype) && (dtype != DType::kFloat64 || target().has.float64);
    const Value addend = has_bits ? bitcast(x, unsigned_dtype(byte_width(dtype))) : x;
    return bitcast(
        among_groups("stablehlo.all_reduce", select(is_own, addend, 0), x.dims(), "", Reduction::kSum),
        dtype);
  }

  // This replica's place in its group.
  Value position() const {
    std::vector<uint32_t> positions(collective_.replicas);
    for (const Dims& group : groups_) {
      for (uint32_t i = 0; i < group.size(); ++i) positions.at(group[i]) = i;
    }
    return reshape(dynamic_slice(convert(table(positions), DType::kInt32), {replica_id()}, {1}), {});
  }

  Value own_part(Value x, int64_t axis) const {
    Values starts(x.rank(), constant(int64_t{0}, DType::kInt32));
    Dims sizes = x.dims();
    starts[axis] = position();
    sizes[axis] = 1;
    return dynamic_slice(x, starts, sizes);
  }

  Value among_groups(std::string_view op, Value x, const Dims& dims, const std::string& attributes,
                     std::optional<Reduction> reduction = {}) {
    return exchange(op, x, dims, attributes + table_attribute("replica_groups", groups_), reduction);
  }

  Value exchange(std::string_view op, Value x, const Dims& dims, std::string attributes,
                 std::optional<Reduction> reduction) {
    const Values ready = behind_barrier({flatten(x), token_});
    std::vector<std::string> regions;
    if (reduction) regions.push_back(combiner(*reduction, x.dtype()));
    const Type vector{x.dtype(), {product(dims)}};
    const Value arrived = behind_barrier(results_of(
        Builder::current().add({op, {ready[0]}, {vector}, std::move(attributes), std::move(regions)})))[0];
    const Value sample = convert(reshape(slice_axis(arrived, 0, 0, 1), {}), DType::kBool);
    token_ = ready[1] ^ convert(sample, ready[1].dtype());
    return reshape(arrived, dims);
  }

  const Collective& collective_;
  int64_t size_;
  std::vector<Dims> groups_;
  bool is_even_;
  Value token_;
};

}  // namespace

Values standard_collective(const Collective& collective, const Values& operands) {
  const Values arrays(operands.begin(), operands.end() - 1);
  const std::vector<Type> types =
      collective.kind == Kind::kSend ? types_of(arrays) : collective.result_types(types_of(arrays));
  const bool has_parts = collective.kind == Kind::kReduceScatter || collective.kind == Kind::kAllToAll;
  const int64_t rows = has_parts ? std::ssize(collective.groups.at(0)) : 1;

  StandardEmitter emitter(collective, operands.back());
  Values results(arrays.size());
  for (const Dims& bucket : buckets_of(arrays)) {
    Values blocks;
    for (const int64_t i : bucket) blocks.push_back(reshape(arrays[i], {rows, arrays[i].numel() / rows}));
    const Value arrived = emitter.run(concatenate(blocks, 1));
    int64_t end = 0;
    for (const int64_t i : bucket) {
      const int64_t start = std::exchange(end, end + arrays[i].numel() / rows);
      results[i] = reshape(slice_axis(arrived, 1, start, end), types[i].dims);
    }
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (!results[i].defined()) results[i] = full(0, types[i]);
  }
  if (collective.kind == Kind::kSend) results.clear();
  results.push_back(emitter.token());
  return results;
}

}  // namespace lazuli::hlo
