// Which devices hold which part of an array. It names no mesh, so what a user asks for and what the
// partitioner chooses are the same kind of thing.
#pragma once

#include <memory>
#include <string>

#include "base/hash.h"
#include "hlo/type.h"

namespace lazuli::hlo {

class Sharding;

// Null stands for replicated, where nobody has said so.
using ShardingRef = std::shared_ptr<const Sharding>;

class Sharding {
 public:
  // `tiles` has the number of parts of each dimension, and `devices` the holders of each tile in turn.
  Sharding(Dims tiles, Dims devices);

  static ShardingRef replicated(int64_t rank, int64_t device_count);

  // Each device has an array of its own. In a program they are stacked along one more dimension, in front.
  static ShardingRef manual(int64_t rank, int64_t device_count);

  const Dims& tiles() const { return tiles_; }
  const Dims& devices() const { return devices_; }
  int64_t copies() const { return std::ssize(devices_) / product(tiles_); }
  bool is_manual() const { return is_manual_; }

  // The position of the device's tile along each dimension.
  Dims tile_of(int64_t device) const;

  // Tiles that reach past the array's end are padded.
  Dims shard_dims(const Dims& dims) const;
  Dims padded_dims(const Dims& dims) const;

  // In HLO's notation.
  std::string text() const;

  // The same whenever each device holds the same part.
  friend Hash key_of(const ShardingRef& sharding) { return sharding ? sharding->key_ : Hash{}; }

 private:
  Dims tiles_;
  Dims devices_;
  Dims positions_;  // Of each device in `devices_`.
  bool is_manual_ = false;
  Hash key_;
};

Hash key_of(const ShardingRef& sharding);

// Whether the devices hold different things.
inline bool is_split(const ShardingRef& sharding) { return key_of(sharding) != Hash{}; }

// The type of one device's buffer.
Type shard_type(const Type& type, const ShardingRef& sharding);

}  // namespace lazuli::hlo
