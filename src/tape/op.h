// What a tape records.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/hash.h"
#include "hlo/builder.h"

namespace lazuli::tape {

// An operator together with its attributes and its operands' types. Many records share one.
class Op {
 public:
  enum class Role : uint8_t { kOperator, kAccess, kBarrier, kMove, kSharding, kCollective, kCall };

  virtual ~Op() = default;

  // See hlo/scalars.h for `scalars`. May be called on any thread.
  virtual hlo::Values lower(const hlo::Values& operands, const hlo::Values& scalars) const = 0;

  // For people to read. Each attribute is `name=value`.
  virtual std::string qualified_name() const { return "xla::" + name; }
  virtual std::vector<std::string> attributes(std::span<const int64_t> /*scalars*/) const { return {}; }

  // If it draws random numbers and has no operand: the same, with the result as a vector. Otherwise null.
  virtual std::shared_ptr<const Op> as_flat_draw() const { return nullptr; }

  // Whether its results are its first operands, whole and unchanged.
  bool passes_values_on() const { return role == Role::kBarrier || role == Role::kMove; }

  std::string name;
  Role role = Role::kOperator;
  // Two ops with one fingerprint must lower alike.
  Hash fingerprint;
  std::vector<hlo::Type> operand_types;
  std::vector<hlo::Type> result_types;
  size_t scalar_count = 0;
  // The positions of the scalars that are keys of random numbers.
  std::vector<size_t> seeds;
  // The positions of the results that lie in the host's memory. See offloading.h.
  std::vector<size_t> offloaded_results;
  // Otherwise operands that lie there are fetched for it.
  bool takes_host_operands = false;
  // Its results have its operands' shapes, and it may be lowered for operands of any sizes.
  bool takes_any_sizes = false;
  bool has_matmuls = false;
  // If so, the last operand and the last result are effect tokens. See runtime/device.h.
  bool has_effect = false;
};

using OpRef = std::shared_ptr<const Op>;

inline Hasher& add_type(Hasher& hasher, const hlo::Type& type) {
  return hasher.add(static_cast<uint64_t>(type.dtype)).add(type.dims);
}

}  // namespace lazuli::tape
