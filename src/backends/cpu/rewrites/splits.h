// Guesses which values of `main` the partitioner will split along one axis over all the devices, as it does a
// batch, so that each device can call a kernel on its own part. Shardy's choice is known only after
// compiling. A wrong guess costs a resharding, and never changes a result.
#pragma once

#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "hlo/builder.h"
#include "hlo/sharding.h"

namespace lazuli::cpu {

constexpr int64_t kNotSplit = -1;

class Splits {
 public:
  Splits(const hlo::Builder& main, int64_t partitions) : main_(main), partitions_(partitions) {}

  // For a parameter or an annotation that has just been added.
  void note(hlo::Value x, const hlo::Sharding& sharding);

  int64_t axis_of(hlo::Value x);

  // Whether x is a parameter of `main` that every device holds in full. That is no guess.
  bool is_replicated_parameter(hlo::Value x) const;

 private:
  int64_t known_axis(hlo::Value x) const;
  int64_t follow(const hlo::Node& node, size_t result) const;
  int64_t follow(const hlo::Node& node, const hlo::Dims& from, int64_t axis, const hlo::Dims& to) const;

  const hlo::Builder& main_;
  int64_t partitions_;
  std::unordered_map<const hlo::Node*, int64_t> noted_;
  std::unordered_set<const hlo::Node*> split_in_any_way_;
  std::vector<hlo::Dims> axes_;  // For each result of the nodes so far.
};

}  // namespace lazuli::cpu
