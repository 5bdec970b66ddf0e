// Attention, with some heads on each thread.
#include "backends/cpu/kernels/routines.h"
#include "backends/cpu/kernels/scratch.h"

namespace lazuli::cpu {
namespace {

// The arrays of one call, whose heads are numbered through the batch.
class Heads {
 public:
  // The query, key and value are the operands from `first` on. `end` is where a mask may be.
  Heads(const Call& call, size_t first, size_t end)
      : call_(call), first_(first), end_(end), heads_(call.results[0].type.dims[2]) {}

  int64_t count() const { return call_.results[0].type.dims[0] * heads_; }

  dense::Rows<const float> operand(size_t i, int64_t head) const {
    const auto [data, stride] = rows_of(call_.operands[i], call_.numbers[i] != 0, head);
    return {data, stride};
  }

  dense::Rows<float> result(size_t i, int64_t head) const {
    return rows_of(call_.results[i], /*is_by_position=*/true, head);
  }

  dense::Head head(int64_t head) const {
    dense::Head made{operand(first_, head), operand(first_ + 1, head), operand(first_ + 2, head),
                     length_of(first_),     length_of(first_ + 1),     call_.operands[first_].type.dims[3],
                     *call_.in(0),          call_.numbers[0] != 0};
    if (call_.operands.size() == end_) return made;
    const Array& mask = call_.operands[end_];
    const hlo::Dims& dims = mask.type.dims;
    const int64_t own = head / heads_ % dims[0] * dims[1] + head % heads_ % dims[1];
    made.mask = mask.data + own * dims[2] * dims[3] * byte_width(mask.type.dtype);
    made.has_bools = mask.type.dtype == hlo::DType::kBool;
    made.mask_down = dims[2] > 1 ? dims[3] : 0;
    made.mask_across = dims[3] > 1 ? 1 : 0;
    return made;
  }

 private:
  int64_t length_of(size_t i) const { return call_.operands[i].type.dims[call_.numbers[i] != 0 ? 1 : 2]; }

  dense::Rows<float> rows_of(const Array& array, bool is_by_position, int64_t head) const {
    const int64_t features = array.type.rank() == 4 ? array.type.dims[3] : 1,
                  size = array.type.numel() / count();
    auto* const data = reinterpret_cast<float*>(array.data);
    if (!is_by_position) return {data + head * size, features};
    return {data + head / heads_ * heads_ * size + head % heads_ * features, heads_ * features};
  }

  const Call& call_;
  size_t first_, end_;
  int64_t heads_;
};

int64_t cost_of(const dense::Head& head) { return head.queries * head.keys * head.features / 8; }

}  // namespace

void attention(const Call& call) {
  const Heads heads(call, 1, 4);
  const dense::Head model = heads.head(0);
  // With few heads, the queries are divided too.
  const int64_t blocks = divide_up(model.queries, dense::kQueriesAtOnce);
  const int64_t parts = std::min(blocks, divide_up(4 * call.pool.threads(), heads.count()));
  call.pool.run_ranges(heads.count() * parts, cost_of(model) / parts, [&](int64_t first, int64_t end) {
    Scratch scratch;
    float* const room = scratch.room_for(dense_loops().room_for_attention(model, /*has_gradients=*/false));
    for (int64_t index = first; index < end; ++index) {
      const int64_t head = index / parts;
      const Share share(blocks, parts, index % parts);
      dense_loops().attend(heads.head(head), share.first * dense::kQueriesAtOnce,
                           std::min((share.first + share.size) * dense::kQueriesAtOnce, model.queries),
                           heads.result(0, head), heads.result(1, head), room);
    }
  });
}

void attention_gradient(const Call& call) {
  const Heads heads(call, 2, 7);
  const dense::Head model = heads.head(0);
  call.pool.run_ranges(heads.count(), cost_of(model), [&](int64_t first, int64_t end) {
    Scratch scratch;
    float* const room = scratch.room_for(dense_loops().room_for_attention(model, /*has_gradients=*/true));
    for (int64_t head = first; head < end; ++head) {
      dense_loops().attend_backward(heads.head(head),
                                    {heads.operand(1, head), heads.operand(5, head), heads.operand(6, head),
                                     heads.result(0, head), heads.result(1, head), heads.result(2, head)},
                                    room);
    }
  });
}

}  // namespace lazuli::cpu
