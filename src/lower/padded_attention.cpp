#include "lower/padded_attention.h"

#include "hlo/sketching.h"
#include "lower/lowering.h"

namespace lazuli::lower {
namespace {

enum Operand : uint8_t {
  kQuery,
  kKey,
  kValue,
  kMask,
  kQuerySegments,
  kKeySegments,
  kFirstKeys,
  kEndKeys,
  kRows
};
enum Label : uint8_t { kBatch, kQueries, kKeys };
constexpr int64_t kWhole = AxisRule::kWhole;
constexpr int64_t kPositions = 2;  // The axis.

Dims labels_of(Label positions, int64_t rank = 4) {
  return pick({kBatch, kWhole, positions, kWhole}, range(0, rank));
}

Values values_of(const AttentionOperands& all) {
  return {all.query,          all.key,          all.value,      all.mask,
          all.query_segments, all.key_segments, all.first_keys, all.end_keys};
}

AxisRule rule_for_operands() {
  return {.operands = {labels_of(kQueries),
                       labels_of(kKeys),
                       labels_of(kKeys),
                       {kBatch, kWhole, kQueries, kKeys},
                       {kBatch, kQueries},
                       {kBatch, kKeys},
                       {kBatch, kQueries},
                       {kBatch, kQueries}},
          .ordered = {kQueries, kKeys},
          .contracts = true};
}

// What is left of the operands without their values.
struct Settings {
  explicit Settings(const AttentionOperands& all)
      : plain{.is_causal = all.is_causal, .scale = all.scale, .soft_cap = all.soft_cap},
        hides_padding(all.is_causal && all.query.size(kPositions) <= all.key.size(kPositions)) {}

  AttentionOperands operands_from(Padded& padded) const {
    AttentionOperands all = plain;
    all.query = padded.filled(kQuery, {kPositions}, 0);
    all.key = padded.filled(kKey, {kPositions}, 0);
    all.value = padded.filled(kValue, {kPositions}, 0);
    all.mask = padded.filled(kMask, {2, 3}, 0);
    all.query_segments = padded.operands[kQuerySegments];
    all.key_segments = padded.operands[kKeySegments];
    all.first_keys = padded.operands[kFirstKeys];
    all.end_keys = padded.operands[kEndKeys];
    if (!padded.is_padded(kKey, kPositions) || hides_padding) return all;
    const Value is_real = reshape(padded.is_real(kKey, kPositions), {1, 1, 1, all.key.size(kPositions)});
    const Value given = all.mask.defined() ? all.mask : constant(int64_t{0}, all.query.dtype());
    all.mask = select(is_real, given, lowest(given.dtype()));
    return all;
  }

  AttentionOperands plain;
  bool hides_padding;  // No real query comes late enough to see a padded key.
};

}  // namespace

Values sketch_attention(const AttentionOperands& operands,
                        const std::function<Values(const AttentionOperands&)>& attend) {
  AxisRule rule = rule_for_operands();
  rule.results = {labels_of(kQueries), labels_of(kQueries, 3), labels_of(kQueries, 3)};
  rule.redo = [attend, settings = Settings(operands)](Padded& padded) {
    return attend(settings.operands_from(padded));
  };
  return sketched(values_of(operands), std::move(rule));
}

Values sketch_attention_gradient(
    const AttentionOperands& operands, const Values& rows,
    const std::function<Values(const AttentionOperands&, const Values&)>& gradients) {
  AxisRule rule = rule_for_operands();
  for (const int64_t rank : {4, 3, 4, 3}) rule.operands.push_back(labels_of(kQueries, rank));
  rule.results = {labels_of(kQueries), labels_of(kKeys), labels_of(kKeys)};
  // A padded query has finite weights and no gradient, and so adds nothing to a key's.
  rule.redo = [gradients, settings = Settings(operands)](Padded& padded) {
    const AttentionOperands all = settings.operands_from(padded);
    Values real;
    for (size_t i = kRows; i < padded.operands.size(); ++i) real.push_back(padded.filled(i, {kPositions}, 0));
    Values grads = gradients(all, real);
    grads.pop_back();
    return grads;
  };
  Values all = values_of(operands);
  all.insert(all.end(), rows.begin(), rows.end());
  Values grads = sketched(all, std::move(rule));
  grads.emplace_back();
  return grads;
}

}  // namespace lazuli::lower
