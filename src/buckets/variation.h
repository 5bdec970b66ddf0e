// Decides which of a graph's sizes vary, and what each is padded to. A wrong guess costs a compile or some
// time, and never a value: an op is padded rightly for whatever forms it is given.
#pragma once

#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "buckets/factoring.h"
#include "buckets/ladder.h"
#include "buckets/sketch.h"
#include "tape/graph.h"

namespace lazuli::buckets {

// What is known of one op of a family: of its sketch's sizes, and then of its numbers.
struct Experience {
  Hash first_graph;
  hlo::Dims first;
  std::vector<bool> varies;
  bool is_confirmed = false;  // By another graph, so that what has not varied is taken to be fixed.
};

// An op that has neither is taken to be fixed.
struct Watched {
  std::shared_ptr<const Sketch> sketch;
  Experience* experience = nullptr;
};

// A reason to think that a value's sizes vary. It has either field.
struct Hint {
  int32_t value;
  tape::PaddingRef padding;  // How an input lies, or how the next program wants an output.
  std::optional<tape::Buckets> buckets;
};

class Variation {
 public:
  // Adds its guesses to the ops' experience, so that the next graph is padded alike.
  Variation(const tape::Graph& graph, std::span<const Watched> ops, std::span<const Hint> hints,
            bool pads_all);

  // Whether something varies in an op that has no sketch. If so, nothing else here may be used.
  bool needs_more_sketches() const { return needs_more_sketches_; }

  void choose_capacities(Ladder ladder);

  // By the sketch's numbers.
  std::vector<tape::Form> forms_in(size_t op);

  // Empty if nothing of it varies.
  tape::Padding padding_of(int32_t value);

 private:
  struct Traits {
    bool varies = false;
    bool is_fixed = false;
    bool is_whole = false;
    int64_t capacity = 0;
  };

  // A link between two factors that vary.
  struct Bond {
    int64_t from, to;
    int64_t times, over;
  };

  template <typename Visit>
  void for_each_value(Visit visit) const;
  void join_axes();
  hlo::Dims& axes_of(int32_t value);
  void take_evidence(bool pads_all);
  bool is_varying(int64_t axis);
  bool make_vary(int64_t axis);
  bool guess_along(const Sketch::Link& link, int64_t first);
  void guess_numbers(size_t op, bool pads_all);
  std::vector<Bond> bonds();
  tape::Form form_of(int64_t axis);

  const tape::Graph& graph_;
  std::span<const Watched> ops_;
  std::span<const Hint> hints_;
  std::vector<const hlo::Type*> result_types_;
  Factoring factoring_;
  hlo::Dims first_axes_;  // Of each sketch, in the factoring.
  std::unordered_map<int32_t, hlo::Dims> value_axes_;
  std::vector<std::pair<int64_t, tape::Factor>> stored_;  // The varying factors of the hints' paddings.
  std::vector<Traits> traits_;
  bool needs_more_sketches_ = false;
};

}  // namespace lazuli::buckets
