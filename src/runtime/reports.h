// Errors that come to light after their operators have returned, and who is told of them.
//
// Threads share a device's tape, so the one that flushes need not be the one that erred. An error waits for
// the thread that recorded its cause. Any other hears of it only by reading a value that depends on it.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "compile/program_text.h"
#include "tape/graph.h"

namespace lazuli::runtime {

// The device's lock guards it.
class Reports {
 public:
  static constexpr uint32_t kAnyThread = 0;

  // Which output of which execution a value is. It outlives the value, which may be donated.
  struct Source {
    int64_t execution = 0;
    int32_t output = 0;

    static Source of(const tape::Datum& datum) { return {datum.execution, datum.output}; }
  };

  // A fault in the data, and the thread that recorded its operator.
  struct Found {
    const compile::FaultSite* site;
    uint32_t thread;
  };

  // Of work that could not run. A thread hears only of its first.
  void add_failure(const std::shared_ptr<const Error>& error, uint32_t thread);

  // For each execution that has ended, in order.
  void add_execution(int64_t execution, const tape::Graph& graph, std::span<const Source> inputs,
                     std::span<const Found> faults);

  bool has_untold_fault() const { return !untold_.empty(); }

  // Whether the record may meet an index that is out of range.
  bool is_suspect(const tape::Tape& tape, const tape::Record& record) const;

  // These throw what the calling thread has not yet been told.
  void raise_failure();
  void raise_fault();
  // A lost value raises at every read.
  void raise_for(const tape::Datum& datum);

 private:
  struct Fault {
    Error error;
    uint32_t thread;
    std::vector<uint32_t> told;
    // Its own thread has read a value that depends on it, and so knows which are not to be trusted.
    bool is_settled = false;
  };
  using FaultRef = std::shared_ptr<Fault>;

  FaultRef fault_behind(const Source& source) const;
  FaultRef untold_of(uint32_t thread) const;
  FaultRef note(const Found& found);
  [[noreturn]] void tell(const FaultRef& fault);

  std::map<uint32_t, std::shared_ptr<const Error>> failures_;  // By thread.
  std::vector<FaultRef> untold_;
  // For the latest executions that have any, a fault that each output depends on, or null.
  std::map<int64_t, std::vector<FaultRef>> behind_outputs_;
};

}  // namespace lazuli::runtime
