// Attention in blocks, so that no matrix of scores is ever whole. A block of scores has a row for each key
// and a column for each query. Then a softmax never sums across a vector, and only the queries are
// transposed.
#pragma once

#include "backends/cpu/dense/multiply.h"
#include "backends/cpu/dense/transpose.h"

namespace lazuli::cpu::dense {
namespace {

constexpr float kHidden = -__builtin_inff();
constexpr int64_t kWidth = kQueriesAtOnce;  // The stride of all that has a column for each query.

// Copies lie close together, where the heads of a projection's output would share sets of the cache.
struct Room {
  Room(const Head& head, bool has_gradients, float* start) : stride(round_up(head.features, kWidestVector)) {
    const auto take = [&](int64_t count) {
      size += count;
      return start == nullptr ? nullptr : start + size - count;
    };
    const int64_t of_keys = head.keys * stride, of_queries = kWidth * stride, of_block = kKeysAtOnce * kWidth;
    keys = take(of_keys), values = take(of_keys);
    turned_queries = take(of_queries), turned_sums = take(of_queries);
    scores = take(of_block), mask = take(of_block);
    if (!has_gradients) return;
    key_sums = take(of_keys), value_sums = take(of_keys);
    queries = take(of_queries), given = take(of_queries), turned_given = take(of_queries);
    of_weights = take(of_block);
  }

  int64_t stride, size = 0;
  float *keys, *values, *turned_queries, *turned_sums, *scores, *mask;
  float *key_sums{}, *value_sums{}, *queries{}, *given{}, *turned_given{}, *of_weights{};
};

inline int64_t room_for_attention(const Head& head, bool has_gradients) {
  return Room(head, has_gradients, nullptr).size;
}

inline void copy_rows(Rows<const float> from, int64_t rows, int64_t columns, Rows<float> to) {
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; j += kLanes) {
      const int64_t count = least(columns - j, kLanes);
      store_first(to.data + i * to.stride + j, load_first(from.data + i * from.stride + j, count), count);
    }
  }
}

inline void clear(float* floats, int64_t count) { __builtin_memset(floats, 0, count * sizeof(float)); }

// Some queries. The columns beyond them, up to a whole vector, hold zeros.
struct Queries {
  Queries(const Head& head, int64_t first, int64_t end)
      : first(first),
        count(least(end - first, kWidth)),
        columns(round_up(count, kLanes)),
        keys(head.is_causal ? least(head.keys, first + count) : head.keys) {}

  void turn(Rows<const float> all, int64_t features, float* to) const {
    if (count != columns) clear(to, features * kWidth);
    transpose(all.data + first * all.stride, all.stride, count, features, to, kWidth);
  }

  void turn_back(const float* from, int64_t features, Rows<float> all) const {
    transpose(from, kWidth, features, count, all.data + first * all.stride, all.stride);
  }

  int64_t first, count, columns;
  int64_t keys;  // Those beyond are hidden from all of them.
};

// As floats to add. It passes through `spare`, which is as large.
inline void turn_mask(const Head& head, const Queries& queries, int64_t first_key, int64_t keys, float* spare,
                      float* to) {
  const int64_t rows = head.mask_down == 0 ? 1 : queries.count, step = head.mask_across;
  const auto copy = [&](const auto* mask, auto as_float) {
    for (int64_t i = 0; i < rows; ++i) {
      const auto* const row = mask + (queries.first + i) * head.mask_down + first_key * step;
      float* __restrict const copied = spare + i * kKeysAtOnce;
      for (int64_t j = 0; j < keys && step != 0; ++j) copied[j] = as_float(row[j]);
      for (int64_t j = 0; j < keys && step == 0; ++j) copied[j] = as_float(row[0]);
    }
  };
  head.has_bools
      ? copy(static_cast<const uint8_t*>(head.mask), [](uint8_t sees) { return sees != 0 ? 0 : kHidden; })
      : copy(static_cast<const float*>(head.mask), [](float term) { return term; });
  if (queries.count != queries.columns) clear(to, keys * kWidth);
  transpose(spare, head.mask_down == 0 ? 0 : kKeysAtOnce, queries.count, keys, to, kWidth);
}

// Both passes take them from here, so that they round alike.
[[gnu::noinline]] inline void compute_scores(const Head& head, const Room& room, const Queries& queries,
                                             int64_t first_key, int64_t keys) {
  const bool has_mask = head.mask != nullptr;
  if (has_mask) turn_mask(head, queries, first_key, keys, room.scores, room.mask);
  multiply({room.keys + first_key * room.stride,
            room.stride,
            1,
            {room.turned_queries, kWidth},
            {room.scores, kWidth},
            keys,
            queries.columns,
            head.features});
  const bool meets_diagonal = head.is_causal && first_key + keys - 1 > queries.first;
  const float scale = head.scale;
  float *const scores = room.scores, *const mask = room.mask;
  for (int64_t j = 0; j < queries.columns; j += kLanes) {
    Ints last_seen{};
    for (int lane = 0; lane < kLanes; ++lane)
      last_seen[lane] = static_cast<int32_t>(queries.first + j + lane - first_key);
    for (int32_t i = 0; i < keys; ++i) {
      Floats score = load(scores + i * kWidth + j) * scale;
      if (has_mask) score += load(mask + i * kWidth + j);
      if (meets_diagonal) score = i > last_seen ? spread(kHidden) : score;
      store(scores + i * kWidth + j, score);
    }
  }
}

inline Floats finite(Floats top) { return top == kHidden ? Floats{} : top; }

inline void scale_column(float* column, int64_t rows, Floats factor) {
  for (int64_t i = 0; i < rows; ++i) store(column + i * kWidth, load(column + i * kWidth) * factor);
}

// Turns a vector of queries' scores into powers, and brings their earlier sums to the same largest score.
inline void add_powers(float* scores, int64_t keys, Floats& top, Floats& total, float* sums,
                       int64_t features) {
  Floats new_top = top, sum{};
  for (int64_t i = 0; i < keys; ++i)
    new_top = load(scores + i * kWidth) > new_top ? load(scores + i * kWidth) : new_top;
  const Floats shift = finite(new_top), shrink = exponential(top - shift);
  for (int64_t i = 0; i < keys; ++i) {
    const Floats power = exponential(load(scores + i * kWidth) - shift);
    store(scores + i * kWidth, power);
    sum += power;
  }
  top = new_top;
  total = total * shrink + sum;
  scale_column(sums, features, shrink);
}

inline void attend(const Head& head, int64_t first, int64_t end, Rows<float> result, Rows<float> logsumexp,
                   float* start) {
  const Room room(head, /*has_gradients=*/false, start);
  const int64_t features = head.features, reached = head.is_causal ? least(head.keys, end) : head.keys;
  copy_rows(head.key, reached, features, {room.keys, room.stride});
  copy_rows(head.value, reached, features, {room.values, room.stride});
  for (; first < end; first += kWidth) {
    const Queries queries(head, first, end);
    queries.turn(head.query, features, room.turned_queries);
    clear(room.turned_sums, features * kWidth);
    Floats tops[kWidth / kLanes], totals[kWidth / kLanes]{};
    for (Floats& top : tops) top = spread(kHidden);
    for (int64_t key = 0; key < queries.keys; key += kKeysAtOnce) {
      const int64_t keys = least(queries.keys - key, kKeysAtOnce);
      compute_scores(head, room, queries, key, keys);
      for (int64_t j = 0; j < queries.columns; j += kLanes)
        add_powers(room.scores + j, keys, tops[j / kLanes], totals[j / kLanes], room.turned_sums + j,
                   features);
      multiply({room.values + key * room.stride,
                1,
                room.stride,
                {room.scores, kWidth},
                {room.turned_sums, kWidth},
                features,
                queries.columns,
                keys,
                {room.turned_sums, kWidth}});
    }
    for (int64_t j = 0; j < queries.columns; j += kLanes)
      scale_column(room.turned_sums + j, features,
                   totals[j / kLanes] == 0 ? Floats{} : 1 / totals[j / kLanes]);
    queries.turn_back(room.turned_sums, features, result);
    for (int64_t j = 0; j < queries.count; ++j)
      logsumexp.data[(first + j) * logsumexp.stride] =
          tops[j / kLanes][j % kLanes] + __builtin_logf(totals[j / kLanes][j % kLanes]);
  }
}

// Turns a vector of queries' scores into weights, and the weights' gradients into those of the products.
inline void differentiate(float* scores, float* of_weights, int64_t keys, Floats logsumexp, Floats offset,
                          float scale) {
  // A logsumexp that was rounded elsewhere may lie below a score.
  constexpr float kHighest = 88;
  for (int64_t i = 0; i < keys; ++i) {
    const Floats shifted = load(scores + i * kWidth) - logsumexp;
    const Floats weight = exponential(shifted > kHighest ? spread(kHighest) : shifted);
    store(scores + i * kWidth, weight);
    store(of_weights + i * kWidth, weight * (load(of_weights + i * kWidth) - offset) * scale);
  }
}

inline void attend_backward(const Head& head, const HeadGradients& gradients, float* start) {
  const Room room(head, /*has_gradients=*/true, start);
  const int64_t features = head.features, stride = room.stride;
  copy_rows(head.key, head.keys, features, {room.keys, stride});
  copy_rows(head.value, head.keys, features, {room.values, stride});
  clear(room.key_sums, head.keys * stride), clear(room.value_sums, head.keys * stride);
  clear(room.queries, kWidth * stride), clear(room.given, kWidth * stride);
  for (int64_t first = 0; first < head.queries; first += kWidth) {
    const Queries queries(head, first, head.queries);
    const auto own = [&](Rows<const float> all) {
      return Rows<const float>{all.data + first * all.stride, all.stride};
    };
    copy_rows(own(head.query), queries.count, features, {room.queries, stride});
    copy_rows(own(gradients.given), queries.count, features, {room.given, stride});
    queries.turn(head.query, features, room.turned_queries);
    queries.turn(gradients.given, features, room.turned_given);
    queries.turn(gradients.result, features, room.turned_sums);
    Floats logsumexps[kWidth / kLanes]{}, offsets[kWidth / kLanes]{};
    for (int64_t j = 0; j < queries.count; ++j)
      logsumexps[j / kLanes][j % kLanes] = own(gradients.logsumexp).data[j * gradients.logsumexp.stride];
    for (int64_t i = 0; i < features; ++i) {
      for (int64_t j = 0; j < queries.columns; j += kLanes)
        offsets[j / kLanes] +=
            load(room.turned_given + i * kWidth + j) * load(room.turned_sums + i * kWidth + j);
    }
    clear(room.turned_sums, features * kWidth);
    for (int64_t key = 0; key < queries.keys; key += kKeysAtOnce) {
      const int64_t keys = least(queries.keys - key, kKeysAtOnce), at = key * stride;
      compute_scores(head, room, queries, key, keys);
      multiply({room.values + at,
                stride,
                1,
                {room.turned_given, kWidth},
                {room.of_weights, kWidth},
                keys,
                queries.columns,
                features});
      for (int64_t j = 0; j < queries.columns; j += kLanes)
        differentiate(room.scores + j, room.of_weights + j, keys, finite(logsumexps[j / kLanes]),
                      offsets[j / kLanes], head.scale);
      const auto add_to_keys = [&](const float* block, const float* of_queries, float* sums) {
        multiply({block,
                  kWidth,
                  1,
                  {of_queries, stride},
                  {sums, stride},
                  keys,
                  features,
                  queries.count,
                  {sums, stride}});
      };
      add_to_keys(room.scores, room.given, room.value_sums + at);
      add_to_keys(room.of_weights, room.queries, room.key_sums + at);
      multiply({room.keys + at,
                1,
                stride,
                {room.of_weights, kWidth},
                {room.turned_sums, kWidth},
                features,
                queries.columns,
                keys,
                {room.turned_sums, kWidth}});
    }
    queries.turn_back(room.turned_sums, features, gradients.of_query);
  }
  copy_rows({room.key_sums, stride}, head.keys, features, gradients.of_key);
  copy_rows({room.value_sums, stride}, head.keys, features, gradients.of_value);
}

constexpr Loops kLoops{multiply, room_for_attention, attend, attend_backward};

}  // namespace
}  // namespace lazuli::cpu::dense
