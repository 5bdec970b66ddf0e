// Attention on ATen's flash kernels, with some heads on each thread. No matrix of scores is ever whole.
#include "backends/cpu/kernels/flash.h"
#include "backends/cpu/kernels/routines.h"
#include "backends/cpu/kernels/tensors.h"

namespace lazuli::cpu {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using Work = Tensors (*)(const Tensors& operands, const Tensor& mask, bool is_causal, double scale);

// `count` operands come between the scale and the mask.
void for_each_head(const Call& call, size_t count, Work work) {
  const bool has_mask = call.operands.size() > count + 1;
  const auto heads_of = [&](const Array& array, bool is_by_position, int64_t batch, int64_t first,
                            int64_t end) {
    Tensor whole = is_by_position ? as_tensor(array).transpose(1, 2) : as_tensor(array);
    if (whole.size(0) > 1) whole = whole.narrow(0, batch, 1);
    return whole.size(1) > 1 ? whole.slice(1, first, end) : whole;
  };
  const hlo::Type& type = call.results[0].type;
  const int64_t heads = type.dims[2], all = type.dims[0] * heads;
  call.pool.run_ranges(
      all, (type.numel() + call.operands[2].type.numel()) / all * type.dims[1],
      [&](int64_t next, int64_t last) {
        while (next < last) {
          const int64_t batch = next / heads, first = next % heads,
                        end = std::min(heads, first + last - next);
          Tensors operands;
          for (size_t i = 1; i <= count; ++i)
            operands.push_back(heads_of(call.operands[i], call.numbers[i] != 0, batch, first, end));
          const Tensor mask = has_mask ? heads_of(call.operands.back(), false, batch, first, end) : Tensor();
          const Tensors results = work(operands, mask, call.numbers[0] != 0, *call.in(0));
          for (size_t i = 0; i < results.size(); ++i)
            heads_of(call.results[i], true, batch, first, end).copy_(results[i]);
          next += end - first;
        }
      });
}

}  // namespace

void attention(const Call& call) {
  for_each_head(call, 3, [](const Tensors& x, const Tensor& mask, bool is_causal, double scale) {
    return Flash{x[0], x[1], x[2], mask, is_causal, scale}.forward();
  });
}

void attention_gradient(const Call& call) {
  for_each_head(call, 6, [](const Tensors& x, const Tensor& mask, bool is_causal, double scale) {
    return Flash{x[1], x[2], x[3], mask, is_causal, scale}.backward(x[0], x[4], x[5]);
  });
}

}  // namespace lazuli::cpu
