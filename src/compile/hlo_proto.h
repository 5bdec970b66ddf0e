// What a plugin tells only in XLA's own messages: the shardings that the partitioner chose, and the
// instructions that the optimizer made.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "hlo/sharding.h"
#include "tape/labels.h"

namespace lazuli::compile {

// XLA's short form of a list of devices: the numbers from 0, reshaped, transposed and flattened.
hlo::Dims iota_devices(const hlo::Dims& dims, const hlo::Dims& permutation);

// Of an xla.ShapeProto.
hlo::Dims dims_of_shape(std::string_view shape);

// These read and write an xla.OpSharding. The first takes that of a tuple's first element.
hlo::ShardingRef first_sharding(std::string_view sharding, int64_t rank, int64_t device_count);
std::string sharding_proto(const hlo::Sharding& sharding);
std::string tuple_sharding_proto(std::span<const hlo::Sharding> elements);

// Of a compiled xla.HloModuleProto.
std::vector<hlo::ShardingRef> result_shardings(std::string_view module, const std::vector<hlo::Type>& results,
                                               const hlo::Dims& device_order);

// Likewise. Each instruction has one, which is empty if XLA has lost it.
std::unordered_map<std::string, tape::Label> labels_in(std::string_view module);

}  // namespace lazuli::compile
