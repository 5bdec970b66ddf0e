#include "buckets/padded_op.h"

#include "hlo/printer.h"
#include "hlo/scalars.h"

namespace lazuli::buckets {

using hlo::Values;

PaddedOp::PaddedOp(std::shared_ptr<const Sketch> sketch, Variant variant)
    : Op(*sketch->op), sketch_(std::move(sketch)), variant_(std::move(variant)) {
  if (role == Role::kAccess) role = Role::kOperator;
  hlo::Builder builder;
  const Sizes noted([&](int64_t word) {
    sizes.push_back(word);
    return builder.parameter(hlo::scalar_type());
  });
  Redrawing redrawing(*sketch_, variant_, noted);
  Values operands, scalars;
  for (size_t i = 0; i < operand_types.size(); ++i) {
    operand_types[i].dims = capacities(redrawing.padding_of(sketch_->operands[i]));
    operands.push_back(builder.parameter(operand_types[i]));
  }
  while (scalars.size() < scalar_count) scalars.push_back(builder.parameter(hlo::scalar_type()));

  // The original's own fingerprint stands for what it would lower to.
  Hasher hasher;
  Values shown;
  Values results = redrawing.draw(operands, scalars, [&](const Values& given) {
    if (sketch_->kind == Sketch::Kind::kPassing) {
      for (const std::string& attribute : sketch_->op->attributes({})) hasher.add(attribute);
      return given;
    }
    hasher.add(sketch_->op->fingerprint);
    shown = given;
    Values made;
    for (const hlo::Type& type : sketch_->op->result_types) made.push_back(builder.parameter(type));
    return made;
  });
  for (size_t i = 0; i < results.size(); ++i) {
    result_types[i].dims = capacities(redrawing.padding_of(sketch_->results[i]));
    require(results[i].type() == result_types[i], "padding {} gave the shape {} where {} was expected", name,
            results[i].dims(), result_types[i].dims);
  }
  results.insert(results.end(), shown.begin(), shown.end());
  for (const hlo::Fault& fault : builder.faults()) {
    results.push_back(fault.happened);
    hasher.add(fault.message).add(static_cast<uint64_t>(fault.kind));
  }
  fingerprint = hasher.add(name).add(print_function("padded", builder, results)).finish();
  scalar_count += sizes.size();
  keeps_true_shape = redrawing.keeps_true_shape();
}

Values PaddedOp::lower(const Values& operands, const Values& scalars) const {
  const Values own(scalars.begin(), scalars.end() - std::ssize(sizes));
  size_t next = 0;
  const Sizes given([&](int64_t word) {
    require(next < sizes.size() && sizes[next] == word, "padding {} needs other sizes than it did", name);
    return scalars[own.size() + next++];
  });
  return Redrawing(*sketch_, variant_, given).draw(operands, own, [&](const Values& values) {
    return sketch_->op->lower(values, own);
  });
}

}  // namespace lazuli::buckets
