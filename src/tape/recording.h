// The right to add to a device's tape and to touch its cells.
#pragma once

#include "tape/history.h"
#include "tape/tape.h"

namespace lazuli::tape {

class Watch;

// Its holder has the device's lock, and must not call Python or wait.
class Recording {
 public:
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;
  virtual ~Recording() = default;

  Tape& tape() { return tape_; }
  History& history() { return history_; }
  Watch* watch() { return watch_; }  // May be null.

  // The same value with this sharding.
  virtual DatumRef shard(TypedDatum value, const hlo::ShardingRef& sharding) = 0;

 protected:
  Recording(Tape& tape, History& history) : tape_(tape), history_(history) {}

  Watch* watch_ = nullptr;

 private:
  Tape& tape_;
  History& history_;
};

}  // namespace lazuli::tape
