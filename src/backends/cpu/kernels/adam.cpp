// Adam for many parameters in one call. It needs all their gradients, and so comes after nearly all that
// reads their weights, which lets XLA update those in place; and XLA has no loop to compile for each of them.
#include <cmath>

#include "backends/cpu/kernels/routines.h"

namespace lazuli::cpu {
namespace {

// The last operand but one.
struct Settings {
  float shrink;  // Decoupled weight decay, as a factor.
  float decay;   // The kind that is added to the gradient.
  float mean_weight;
  float square_keep;
  float square_weight;
  float epsilon;
};

// The last operand has one for each parameter.
struct Corrections {
  float step_size;
  float deviation;
};

void update(Settings settings, Corrections corrections, int64_t count, float* __restrict weights,
            float* __restrict means, float* __restrict squares, const float* gradients) {
  const float inverse_deviation = 1 / corrections.deviation;
  for (int64_t i = 0; i < count; ++i) {
    const float gradient = settings.decay == 0 ? gradients[i] : gradients[i] + weights[i] * settings.decay;
    means[i] += settings.mean_weight * (gradient - means[i]);
    squares[i] = squares[i] * settings.square_keep + settings.square_weight * gradient * gradient;
    weights[i] =
        weights[i] * settings.shrink -
        corrections.step_size * means[i] / (std::sqrt(squares[i]) * inverse_deviation + settings.epsilon);
  }
}

}  // namespace

void adam(const Call& call) {
  const size_t count = call.results.size() / 3;
  const auto& settings = *reinterpret_cast<const Settings*>(call.in(4 * count));
  const auto* const corrections = reinterpret_cast<const Corrections*>(call.in(4 * count + 1));
  std::vector<int64_t> starts{0};
  for (size_t i = 0; i < count; ++i) starts.push_back(starts.back() + call.results[i].type.numel());
  call.pool.run_ranges(starts.back(), 2, [&](int64_t first, int64_t end) {
    for (size_t i = 0; i < count; ++i) {
      const int64_t from = std::max(first, starts[i]) - starts[i],
                    to = std::min(end, starts[i + 1]) - starts[i];
      if (from >= to) continue;
      vectorized([&] {
        update(settings, corrections[i], to - from, call.out(i) + from, call.out(count + i) + from,
               call.out(2 * count + i) + from, call.in(3 * count + i) + from);
      });
    }
  });
}

}  // namespace lazuli::cpu
