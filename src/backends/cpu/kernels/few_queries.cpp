// Attention of a few queries, which costs what reading the keys and values does. All the queries that share
// those take one pass over them, and the keys that are hidden at either end are not read.
#include <algorithm>
#include <limits>
#include <utility>

#include "backends/cpu/kernels/routines.h"
#include "backends/cpu/kernels/streams.h"

namespace lazuli::cpu {
namespace {

constexpr float kHidden = -std::numeric_limits<float>::infinity();
constexpr int64_t kSmallestTask = int64_t{1} << 14;  // In elements of the keys.

void scale_and_mask(float* __restrict scores, int64_t count, float scale, const float* mask) {
  if (mask == nullptr) {
    for (int64_t i = 0; i < count; ++i) scores[i] *= scale;
    return;
  }
  for (int64_t i = 0; i < count; ++i) scores[i] = (mask[i] == kHidden ? 0 : scores[i]) * scale + mask[i];
}

class Attention {
 public:
  explicit Attention(const Call& call)
      : call_(call),
        dims_(call.operands[1].type.dims),
        features_(dims_[3]),
        key_heads_(call.operands[2].type.dims[call.numbers[0] != 0 ? 2 : 1]),
        keys_(call.operands[2].type.dims[call.numbers[0] != 0 ? 1 : 2]),
        rows_(dims_[1] / key_heads_ * dims_[2]) {}

  int64_t heads() const { return dims_[0] * key_heads_; }

  // `head` counts those of the keys, over the whole batch.
  void attend(int64_t head) const {
    thread_local Scratch scratch;
    const streaming::Loops& loops = streaming_loops();
    const auto [first, count] = visible_keys(head);
    const int64_t longest = std::max(count, features_), stride = sums_stride(longest),
                  first_row = head * rows_;
    float* const packed = scratch.room_for(packed_size(rows_, longest) + (rows_ + streaming::kBand) * stride);
    float* const sums = packed + packed_size(rows_, longest);

    fetch_start(3, head, first, count);
    loops.pack(numbers_of(call_.operands[1], first_row * features_), rows_, features_, features_, packed);
    loops.multiply(packed, rows_, matrix(2, head, first, count), 0, count, sums, stride);
    for (int64_t row = 0; row < rows_; ++row) {
      const float* const mask = mask_of(first_row + row);
      vectorized([&] {
        scale_and_mask(sums + row * stride, count, *call_.in(0), mask != nullptr ? mask + first : nullptr);
      });
      call_.out(1)[first_row + row] = loops.softmax(sums + row * stride, count);
    }
    if (head + 1 < heads()) fetch_start(2, head + 1, first, count);
    loops.pack({sums}, rows_, count, stride, packed);
    loops.multiply(packed, rows_, matrix(3, head, first, count), 0, features_, sums, stride);
    const Array& result = call_.results[0];
    for (int64_t row = 0; row < rows_; ++row) {
      std::byte* const place = result.data + (first_row + row) * features_ * byte_width(result.type.dtype);
      loops.finish(sums + row * stride, features_, {}, 0, place, numbers_of(result).format);
    }
  }

 private:
  // `row` counts the queries of all the heads.
  const float* mask_of(int64_t row) const {
    if (call_.operands.size() == 4) return nullptr;
    const hlo::Dims& own = call_.operands[4].type.dims;
    const int64_t batch = row / (dims_[1] * dims_[2]), head = row / dims_[2], query = row % dims_[2];
    return call_.in(4) + ((batch % own[0] * own[1] + head % own[1]) * own[2] + query % own[2]) * keys_;
  }

  // The first and their number.
  std::pair<int64_t, int64_t> visible_keys(int64_t head) const {
    int64_t first = keys_, end = 0;
    for (int64_t row = head * rows_; row < (head + 1) * rows_; ++row) {
      const float* const mask = mask_of(row);
      if (mask == nullptr) return {0, keys_};
      if (row > head * rows_ && mask == mask_of(row - 1)) continue;
      first = std::find_if(mask, mask + first, [](float x) { return x != kHidden; }) - mask;
      int64_t own = keys_;
      while (own > end && mask[own - 1] == kHidden) --own;
      end = own;
    }
    return first < end ? std::pair(first, end - first) : std::pair<int64_t, int64_t>();
  }

  // Of the keys, which are its columns, or of the values, which are its rows.
  streaming::Weights matrix(size_t operand, int64_t head, int64_t first, int64_t count) const {
    const bool is_by_position = call_.numbers[operand - 2] != 0, is_key = operand == 2;
    const int64_t start = is_by_position
                              ? (head / key_heads_ * keys_ + first) * key_heads_ + head % key_heads_
                              : head * keys_ + first;
    return {numbers_of(call_.operands[operand], start * features_), is_key ? features_ : count,
            is_key ? count : features_, is_by_position ? key_heads_ * features_ : features_, is_key};
  }

  // The loops fetch ahead only once they are under way, which for a short cache is never.
  void fetch_start(size_t operand, int64_t head, int64_t first, int64_t count) const {
    constexpr int64_t kBytes = 8192, kLine = 64;
    const streaming::Weights rows = matrix(operand, head, first, count);
    const int64_t width = byte_width(call_.operands[operand].type.dtype), length = features_ * width;
    for (int64_t row = 0; row < std::min(count, kBytes / length); ++row) {
      for (int64_t byte = 0; byte < length; byte += kLine)
        __builtin_prefetch(static_cast<const std::byte*>(rows.values.data) + row * rows.stride * width + byte,
                           0, 2);
    }
  }

  const Call& call_;
  const hlo::Dims& dims_;  // The query's.
  int64_t features_, key_heads_, keys_;
  int64_t rows_;  // The queries that share a head of the keys.
};

}  // namespace

void few_queries_attention(const Call& call) {
  const Attention attention(call);
  const int64_t tasks = std::clamp<int64_t>(call.operands[2].type.numel() / kSmallestTask, 1,
                                            std::min(attention.heads(), 4 * call.pool.threads()));
  call.pool.run_briefly(tasks, [&](int64_t index) {
    const Share share(attention.heads(), tasks, index);
    for (int64_t head = share.first; head < share.first + share.size; ++head) attention.attend(head);
  });
}

}  // namespace lazuli::cpu
