// Finds the factors that a graph's axes are made of. An axis that a reshape takes apart is the product of the
// parts, wherever else it occurs.
#pragma once

#include <cstdint>

#include "hlo/type.h"

namespace lazuli::buckets {

class Factoring {
 public:
  // Returns its number. They count up from 0.
  int64_t add(int64_t size);

  // Says that both lists of axes run over the same elements in the same order. Where their sizes do not
  // divide one another, nothing follows.
  void equate(const hlo::Dims& first, const hlo::Dims& second);

  // Those that are no product, the major one first. An axis of size 0 or 1 has none.
  hlo::Dims factors_of(int64_t axis);

  int64_t size_of(int64_t axis) const { return axes_[axis].size; }
  size_t count() const { return axes_.size(); }

 private:
  struct Axis {
    int64_t size;
    int64_t same_as;
    int64_t major = -1, minor = -1;
  };

  int64_t root_of(int64_t axis);
  int64_t pop_factor(hlo::Dims& stack);
  void split(int64_t axis, int64_t major_size);

  std::vector<Axis> axes_;
};

}  // namespace lazuli::buckets
