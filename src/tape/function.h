// Traced code as a function, and the ops that call one: once, or in a loop.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "tape/graph.h"

namespace lazuli::tape {

struct Function {
  struct Captured {
    std::shared_ptr<const Function> function;
    // What its records read besides the parameters. It takes these after them.
    std::vector<TypedDatum> others;
  };

  // Of the records between two positions: those that the results need, and those with an outside effect.
  // Those from `resume` on only read the results. Only a whole step has effects that are not symbolic.
  static Captured capture(const Tape& tape, std::vector<TypedDatum> parameters,
                          std::vector<TypedDatum> results, int64_t start, int64_t stop, int64_t resume,
                          bool is_step = false);

  // With an effect, the graph's first input and first output are the token, which these two leave out.
  Graph graph;
  bool has_effect = false;
  std::vector<hlo::Type> argument_types;
  std::vector<hlo::Type> result_types;

  Hash key;
  std::vector<int64_t> scalars;  // As they were traced.
  std::vector<size_t> seeds;     // Their positions among those.
};

using FunctionRef = std::shared_ptr<const Function>;

// Each op's scalars are those of its functions, in turn. A loop mixes the round's index into the seeds. All
// three throw unless the operands, which have these types, fit.
OpRef call_op(const FunctionRef& function, const std::vector<hlo::Type>& operands);

// The same, with the function's operations among those of the caller.
OpRef inline_op(const FunctionRef& function);

// The operands are what the loop carries, then the rest of the condition's arguments, then of the body's.
OpRef while_op(const FunctionRef& condition, const FunctionRef& body, const std::vector<hlo::Type>& operands);

// The body takes what the loop carries, one slice of each of the next operands, and the rest. Beyond what is
// carried, its results are stacked.
struct ScanShape {
  size_t carried;
  size_t sliced;
  int64_t length;
  bool reverse;
  size_t offloaded = 0;  // How many of the last stacks lie in the host's memory.
};

OpRef scan_op(const FunctionRef& body, const ScanShape& shape, const std::vector<hlo::Type>& operands);

}  // namespace lazuli::tape
