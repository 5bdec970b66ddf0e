// Adds a sketch to the current builder again, for padded values.
#pragma once

#include <span>

#include "buckets/places.h"
#include "buckets/sketch.h"

namespace lazuli::buckets {

// What a sketch is padded for.
struct Variant {
  std::vector<Form> forms;      // Of each of its axes.
  std::vector<bool> is_scalar;  // Of each of its numbers.
};

class Redrawing {
 public:
  Redrawing(const Sketch& sketch, const Variant& variant, const Sizes& sizes)
      : sketch_(sketch), variant_(variant), sizes_(sizes), values_(sketch.node_count()) {}

  // `lower` serves a sketch that is opaque or passes its values on.
  hlo::Values draw(const hlo::Values& operands, const hlo::Values& scalars, const hlo::Body& lower);

  // Whether some size that varies had to be built into the program.
  bool keeps_true_shape() const { return keeps_true_shape_; }

  Padding padding_of(hlo::Value x) const;

 private:
  hlo::Value drawn(hlo::Value x) const { return values_[x.node().id][x.index()]; }
  const Form& form_of(hlo::Value x, int64_t axis) const { return variant_.forms[sketch_.axes_of(x)[axis]]; }
  bool are_tied(hlo::Value x, hlo::Value y, int64_t axis) const;
  hlo::Value number(const hlo::Node& node, size_t i, hlo::DType dtype) const;

  hlo::Values draw_node(const hlo::Node& node);
  hlo::Value draw_rearrangement(const hlo::Node& node);
  hlo::Value draw_part(const hlo::Node& node);
  hlo::Values draw_by_rule(const hlo::Node& node);
  hlo::Values draw_at_true_shapes(const hlo::Values& operands, const hlo::Values& results,
                                  const hlo::Body& lower);
  hlo::Value converted(hlo::Value x, const Padding& from, const Padding& to);
  std::string without_sizes(const std::string& message) const;

  const Sketch& sketch_;
  const Variant& variant_;
  const Sizes& sizes_;
  std::vector<hlo::Values> values_;  // By node.
  bool keeps_true_shape_ = false;
};

}  // namespace lazuli::buckets
