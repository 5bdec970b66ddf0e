#include "lower/blocked_attention.h"

#include <algorithm>
#include <array>
#include <functional>
#include <optional>
#include <utility>

#include "hlo/elementwise.h"
#include "hlo/formula.h"
#include "hlo/loop.h"
#include "hlo/module.h"
#include "hlo/partitioning.h"
#include "hlo/shape.h"
#include "hlo/structured.h"
#include "lower/attention_block.h"

namespace lazuli::lower {
namespace {

int64_t divide_up(int64_t x, int64_t y) { return (x + y - 1) / y; }

Value int32(int64_t number) { return constant(number, DType::kInt32); }

// A round is some twenty kernels, which need much work each to hide the cost of their launches.
int64_t longest_block(const Dims& scores) {
  constexpr int64_t kShorter = 512, kLonger = 1024, kMostHeadsOfLonger = 32;
  const int64_t devices = restricts_splits() ? Module::current().partitions() : 1;
  return target().needs.small_blocks || scores[0] * scores[1] > kMostHeadsOfLonger * devices ? kShorter
                                                                                             : kLonger;
}

// An axis in equal blocks. They fill whole tiles of a matrix unit, unless the work that the last one repeats
// would then be more than a sixteenth.
struct Tiling {
  Tiling(int64_t length, int64_t longest) : length(length) {
    constexpr int64_t kFinestStep = 8, kWastedPart = 16;
    const int64_t blocks = divide_up(length, longest), least = divide_up(length, blocks);
    size = divide_up(least, kShortestBlock) * kShortestBlock;
    if (size * blocks - length > length / kWastedPart) size = divide_up(least, kFinestStep) * kFinestStep;
    size = std::min(size, length);
    count = divide_up(length, size);
  }

  Span span(Value index) const {
    if (count == 1) return {};
    if (length % size == 0) return {.start = index * size, .size = size};
    return {minimum(index * size, length - size), index * size, size};
  }

  // From [batch, position] to [batch, block].
  Value extremes(Value x, bool are_maxima) const {
    const Value neutral = are_maxima ? lowest(x.dtype()) : highest(x.dtype());
    const Value blocks = reshape(pad_axis(x, neutral, 1, 0, count * size - length), {x.size(0), count, size});
    return are_maxima ? reduce_max(blocks, {2}) : reduce_min(blocks, {2});
  }

  int64_t length, size, count;
};

// The blocks to visit, as one loop: a GPU runs it without the host's help if it can count the rounds. For
// each row of blocks they are the columns from `firsts` up to `ends`, and at least one.
struct Schedule {
  Schedule(const AttentionOperands& operands, const Dims& scores)
      : rows(scores[2], longest_block(scores)), columns(scores[3], longest_block(scores)) {
    const int64_t queries = rows.length;
    const Type type{DType::kInt32, {rows.count, columns.count}};
    const Value column = iota(type, 1);
    Value is_live = full(1, {DType::kBool, type.dims});
    int64_t most = rows.count * columns.count;
    if (operands.is_causal) {
      is_live = column * columns.size < minimum((iota(type, 0) + 1) * rows.size, queries);
      most = 0;
      for (int64_t row = 1; row <= rows.count; ++row)
        most += std::min(columns.count, divide_up(std::min(row * rows.size, queries), columns.size));
    }
    const Value in_data = live_in_data(operands);
    if (in_data.defined()) is_live = is_live & in_data;
    firsts = reduce_min(select(is_live, column, columns.count - 1), {1});
    ends = maximum(reduce_max(select(is_live, column + 1, 0), {1}), firsts + 1);
    rounds = in_data.defined() ? reduce_sum(ends - firsts, {0}) : int32(most);
  }

  // Devices that share out a batch would have to confer about it, so they visit all the blocks.
  Value live_in_data(const AttentionOperands& operands) const {
    Value live;
    const auto need = [&](Value of_blocks) {
      if (restricts_splits() && of_blocks.size(0) > 1) return;
      live = live.defined() ? live & reduce_any(of_blocks, {0}) : reduce_any(of_blocks, {0});
    };
    const auto of_rows = [&](Value x, bool are_maxima) { return unsqueeze(rows.extremes(x, are_maxima), 2); };
    if (operands.query_segments.defined()) {
      const auto of_columns = [&](bool are_maxima) {
        return unsqueeze(columns.extremes(operands.key_segments, are_maxima), 1);
      };
      need((of_rows(operands.query_segments, false) <= of_columns(true)) &
           (of_rows(operands.query_segments, true) >= of_columns(false)));
    }
    if (operands.first_keys.defined()) {
      const Value starts = iota({DType::kInt32, {columns.count}}, 0) * columns.size;
      need((of_rows(operands.first_keys, false) < starts + columns.size) &
           (of_rows(operands.end_keys, true) > starts));
    }
    return live;
  }

  Tiling rows, columns;
  Value firsts, ends, rounds;
};

Value entry(Value vector, Value index) { return reshape(dynamic_slice(vector, {index}, {1}), {}); }

// `step` replaces `totals`, and may use the values in `read`, which meanwhile are the loop's own.
Values for_each_block(const Schedule& schedule, std::vector<Value*> read, const Values& totals,
                      const std::function<Values(const Block&, const Values&)>& step) {
  std::erase_if(read, [](const Value* each) { return !each->defined(); });
  Values outer;
  for (const Value* each : read) outer.push_back(*each);
  constexpr size_t kCounters = 4;
  Values state{int32(0), entry(schedule.firsts, int32(0)), schedule.firsts, schedule.ends};
  state.insert(state.end(), outer.begin(), outer.end());
  const auto first_total = std::ssize(state);
  state.insert(state.end(), totals.begin(), totals.end());
  state = for_loop(schedule.rounds, state, [&](Value /*round*/, Values now) {
    const Value row = now[0], column = now[1], goes_on = column + 1 < entry(now[3], row);
    now[0] = select(goes_on, row, row + 1);
    now[1] = select(goes_on, column + 1, entry(now[2], row + 1));
    for (size_t i = 0; i < read.size(); ++i) *read[i] = now[kCounters + i];
    const Block block{schedule.rows.span(row), schedule.columns.span(column),
                      row * schedule.columns.count + column};
    std::ranges::copy(step(block, {now.begin() + first_total, now.end()}), now.begin() + first_total);
    return now;
  });
  for (size_t i = 0; i < read.size(); ++i) *read[i] = outer[i];
  return {state.begin() + first_total, state.end()};
}

// Positions that are split over devices are gathered once, and not for each block.
Value unsplit(Value x, const Dims& axes = {2}) { return x.defined() ? keep_whole(x, axes) : x; }

// The operands as a loop reads them. A mask that the step makes from small arrays, such as a causal one with
// padding, is made a block at a time.
class LoopOperands {
 public:
  explicit LoopOperands(const AttentionOperands& operands) : whole(operands) {
    for (Value* each : {&whole.query, &whole.key, &whole.value}) *each = unsplit(*each);
    for (Value* each : {&whole.query_segments, &whole.key_segments, &whole.first_keys, &whole.end_keys})
      *each = unsplit(*each, {1});
    if (!whole.mask.defined()) return;
    for (Value& each : mask_.emplace(whole.mask, whole.query.size(2) * whole.key.size(2)).ingredients) {
      if (each.same_as(whole.mask)) each = unsplit(each, {2, 3});
    }
  }

  Schedule schedule() const { return {whole, resized(whole.query.dims(), 3, whole.key.size(2))}; }

  std::vector<Value*> values() {
    std::vector all{&whole.query,          &whole.key,          &whole.value,
                    &whole.query_segments, &whole.key_segments, &whole.first_keys,
                    &whole.end_keys,       &whole.seed,         &whole.dropout};
    for (Value& each : mask_ ? std::span(mask_->ingredients) : std::span<Value>()) all.push_back(&each);
    return all;
  }

  BlockAttention in(const Block& block) const {
    if (!mask_) return {whole, block, {}};
    Values starts(4);
    Dims sizes = whole.mask.dims();
    for (const auto& [axis, span] : {std::pair(2, block.queries), std::pair(3, block.keys)}) {
      if (!span.start.defined() || sizes[axis] == 1) continue;
      starts[axis] = span.start;
      sizes[axis] = span.size;
    }
    return {whole, block, mask_->part(starts, sizes)};
  }

  AttentionOperands whole;

 private:
  std::optional<Formula> mask_;
};

// The spans are for the axes from the third on.
Value with_part(Value x, Value part, std::initializer_list<Span> spans) {
  Values starts(x.rank(), int32(0));
  for (int64_t axis = 2; const Span& span : spans) {
    if (span.start.defined() && x.size(axis) > 1) starts[axis] = span.start;
    ++axis;
  }
  return dynamic_update_slice(x, part, starts);
}

Value by_query(Value x, Value like) { return unreduce(x, like.dims(), {3}); }

}  // namespace

// Each query keeps its largest score so far, and the sums of its powers and weighted values relative to that.
Values blocked_attention(const AttentionOperands& operands) {
  LoopOperands loop(operands);
  const AttentionOperands& whole = loop.whole;
  const DType dtype = widened(whole.query.dtype());
  const Type of_queries{dtype, pick(whole.query.dims(), {0, 1, 2})};
  const Values totals = for_each_block(
      loop.schedule(), loop.values(),
      {full(lowest(dtype), of_queries), full(0, of_queries),
       full(0, {dtype, join(of_queries.dims, {whole.value.size(3)})})},
      [&](const Block& block, Values all) {
        const BlockAttention attention = loop.in(block);
        const auto own = [&](Value x) { return part_of(x, 2, block.queries); };
        const Value old_top = own(all[0]), old_values = own(all[2]);
        const Value top = maximum(old_top, reduce_max(attention.scores(), {3}));
        const Value powers = attention.powers(top), shrink = select(old_top == top, 1, exp(old_top - top));
        const std::array parts{top, own(all[1]) * shrink + reduce_sum(powers, {3}),
                               old_values * by_query(shrink, old_values) + attention.weighted_values(powers)};
        for (size_t i = 0; i < parts.size(); ++i) all[i] = with_part(all[i], parts.at(i), {block.queries});
        return all;
      });
  const Value top = unsplit(totals[0]), sums = unsplit(totals[1]), values = unsplit(totals[2]);
  return {values / by_query(select(sums == 0, 1, sums), values), top, sums};
}

Values blocked_attention_gradient(const AttentionOperands& operands, Value grad, Value result,
                                  Value logsumexp, Value of_logsumexp, bool gives_mask) {
  LoopOperands loop(operands);
  const AttentionOperands& whole = loop.whole;
  Value offset = reduce_sum(widen(grad) * widen(result), {3});
  if (of_logsumexp.defined()) offset = offset - of_logsumexp;
  std::vector<Value*> read = loop.values();
  for (Value* each : {&grad, &logsumexp, &offset}) *read.emplace_back(each) = unsplit(*each);

  Values totals;
  for (const Value x : {whole.query, whole.key, whole.value})
    totals.push_back(full(0, {offset.dtype(), x.dims()}));
  if (gives_mask) {
    // Where each element gets one term, nothing is lost in the mask's own dtype.
    const bool is_summed = whole.mask.size(2) == 1 || whole.mask.size(3) == 1;
    totals.push_back(full(0, {is_summed ? offset.dtype() : whole.mask.dtype(), whole.mask.dims()}));
  }
  totals = for_each_block(loop.schedule(), read, totals, [&](const Block& block, Values all) {
    const auto own = [&](Value x) { return part_of(x, 2, block.queries); };
    const Values terms = loop.in(block).gradients(widen(own(grad)), own(logsumexp), own(offset), {});
    const std::array spans{block.queries, block.keys, block.keys};
    for (size_t i = 0; i < spans.size(); ++i)
      all[i] = with_part(all[i], part_of(all[i], 2, spans.at(i)) + terms[i], {spans.at(i)});
    if (gives_mask) {
      const Value old = convert(part_of(own(all[3]), 3, block.keys), terms[3].dtype());
      all[3] = with_part(all[3], old + sum_to_mask(terms[3], whole.mask), {block.queries, block.keys});
    }
    return all;
  });
  for (size_t i = 0; i < totals.size(); ++i) totals[i] = unsplit(totals[i], i < 3 ? Dims{2} : Dims{2, 3});
  return totals;
}

Value blocks_kept_by_dropout(Value seed, Value dropout, const Dims& dims) {
  const Schedule schedule({}, dims);
  const Dims of_block{dims[0], dims[1], schedule.rows.size, schedule.columns.size};
  return for_each_block(
      schedule, {&seed, &dropout}, {full(0, {DType::kBool, dims})},
      [&](const Block& block, const Values& all) {
        const Value old = part_of(part_of(all[0], 2, block.queries), 3, block.keys);
        Value kept = kept_by_dropout(seed, dropout, block, of_block);
        for (const auto& [axis, span] : {std::pair(2, block.queries), std::pair(3, block.keys)}) {
          if (span.own_start.defined())
            kept = select(iota({DType::kInt32, of_block}, axis) + span.start >= span.own_start, kept, old);
        }
        return Values{with_part(all[0], kept, {block.queries, block.keys})};
      })[0];
}

}  // namespace lazuli::lower
