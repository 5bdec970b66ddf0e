// An op's lowering at its true sizes, and what that says about its axes. See hlo/sketching.h.
#pragma once

#include <deque>
#include <span>
#include <utility>
#include <vector>

#include "tape/op.h"

namespace lazuli::buckets {

// The axes of all its values are numbered so that those that must be padded alike have one number.
class Sketch {
 public:
  enum class Kind : uint8_t {
    kLowered,
    kPassing,  // Its results are its operands.
    kOpaque,   // It must have its true shapes.
  };

  // One axis is made from another, and is about `times / over` as long.
  struct Link {
    enum class By : uint8_t { kSlice, kJoining, kOther };

    int64_t from, to;
    By by = By::kOther;
    int64_t times = 1, over = 1;
  };

  // A constant, or where a slice or a padding starts along an axis.
  struct Number {
    int64_t word;
    int64_t axis = -1;
  };

  // For the target of the current module.
  explicit Sketch(tape::OpRef op);
  Sketch(const Sketch&) = delete;
  Sketch& operator=(const Sketch&) = delete;
  ~Sketch() = default;

  std::span<const int64_t> axes_of(hlo::Value x) const {
    return std::span(axes_).subspan(first_axes_[x.node().id][x.index()], x.rank());
  }
  size_t first_number(const hlo::Node& node) const { return first_numbers_[node.id]; }
  size_t node_count() const { return nodes_.size(); }

  tape::OpRef op;
  Kind kind = Kind::kLowered;
  hlo::Values operands, scalars, results;
  std::vector<hlo::Fault> faults;
  std::vector<const hlo::Node*> steps;  // Those that are needed, but for the parameters.

  hlo::Dims sizes;       // By the axes' numbers.
  hlo::Dims whole_axes;  // Padding them would gain nothing.
  std::vector<std::pair<hlo::Dims, hlo::Dims>> reshapes;
  std::vector<Link> links;
  std::vector<Number> numbers;

  // Shared by the sketches that differ only in their sizes and numbers.
  Hash structure;

 private:
  void draw();
  bool relate(const hlo::Node& node);
  bool relate_rearrangement(const hlo::Node& node);
  void relate_by_rule(const hlo::Node& node);
  void relate_axis(hlo::Value from, hlo::Value to, int64_t axis, bool may_be_same, Link link);
  void tie(hlo::Value x, int64_t x_axis, hlo::Value y, int64_t y_axis);
  void tie_all(hlo::Value x, hlo::Value y);
  void keep_whole(hlo::Value x);
  int64_t place_of(hlo::Value x, int64_t axis) const { return first_axes_[x.node().id][x.index()] + axis; }
  int64_t root_of(int64_t place);
  void number_axes();

  std::deque<hlo::Node> nodes_;
  std::vector<hlo::Dims> first_axes_;  // Of each node's results, in `axes_`.
  std::vector<size_t> first_numbers_;
  hlo::Dims axes_;  // Until they are numbered, a forest of those that are tied.
};

}  // namespace lazuli::buckets
