// Convolutions with a filter for each channel, in loops along the channels.
#include <algorithm>
#include <utility>
#include <vector>

#include "backends/cpu/dense/transpose.h"
#include "backends/cpu/kernels/images.h"

namespace lazuli::cpu {
namespace {

struct Meeting {
  int64_t tap, position;
};

// For each position of y along one axis, the taps that fall on x, and where; or the same from x to y.
using Meetings = std::vector<std::vector<Meeting>>;

Meetings meetings_along(const ImageConvolution& convolution, int axis, bool is_from_x) {
  const auto size = [&](const Images& images) { return axis == 0 ? images.height : images.width; };
  Meetings meetings(size(is_from_x ? convolution.x : convolution.y));
  for (int64_t in_y = 0; in_y < size(convolution.y); ++in_y) {
    for (int64_t tap = 0; tap < size(convolution.filter); ++tap) {
      const int64_t in_x =
          in_y * convolution.stride[axis] + tap * convolution.dilation[axis] - convolution.padding[axis];
      if (0 <= in_x && in_x < size(convolution.x))
        meetings[is_from_x ? in_x : in_y].push_back({tap, is_from_x ? in_y : in_x});
    }
  }
  return meetings;
}

// The channels go in runs that stay in registers. The last run may overlap the one before.
template <int64_t kRun>
class Depthwise {
 public:
  Depthwise(const ImageConvolution& convolution, Pass pass)
      : convolution_(convolution),
        from_(pass == Pass::kInputGradient ? convolution.y : convolution.x),
        to_(pass == Pass::kInputGradient ? convolution.x : convolution.y),
        rows_(meetings_along(convolution, 0, pass == Pass::kInputGradient)),
        columns_(meetings_along(convolution, 1, pass == Pass::kInputGradient)),
        taps_(convolution.filter.height * convolution.filter.width),
        runs_(divide_up(to_.channels, kRun)) {}

  void convolve(const Pool& pool) const {
    pool.run_ranges(to_.count * to_.height, to_.width * to_.channels * taps_ / 4,
                    [&](int64_t first, int64_t end) {
                      std::vector<Run> filter(taps_);
                      vectorized([&] {
                        for (int64_t run = 0; run < runs_; ++run) {
                          transpose(convolution_.filter.data + start_of(run) * taps_, taps_, kRun, taps_,
                                    filter[0].of.data(), kRun);
                          for (int64_t line = first; line < end; ++line)
                            convolve_line(line, start_of(run), filter.data());
                        }
                      });
                    });
  }

  void differentiate(const Pool& pool) const {
    const int64_t lines = to_.count * to_.height,
                  parts = std::min(lines, divide_up(2 * pool.threads(), runs_));
    std::vector<Run> totals(runs_ * parts * taps_);
    pool.run(runs_ * parts, [&](int64_t index) {
      const Share share(lines, parts, index % parts);
      std::vector<Run> sums(taps_);
      vectorized([&] {
        for (int64_t line = share.first; line < share.first + share.size; ++line) {
          differentiate_line(line, start_of(index / parts), sums.data());
          // A sum of sums loses fewer digits.
          for (int64_t tap = 0; tap < taps_; ++tap)
            totals[index * taps_ + tap].add(std::exchange(sums[tap], {}));
        }
      });
    });
    for (int64_t run = 0; run < runs_; ++run) {
      Run* const own = &totals[run * parts * taps_];
      for (int64_t i = taps_; i < parts * taps_; ++i) own[i % taps_].add(own[i]);
      transpose(own->of.data(), kRun, taps_, kRun, convolution_.filter.data + start_of(run) * taps_, taps_);
    }
  }

 private:
  struct alignas(64) Run {
    std::array<float, kRun> of{};

    void add(const Run& other) { std::ranges::transform(of, other.of, of.begin(), std::plus()); }

    void add_products(const float* x, const float* y) {
#pragma omp simd
      for (int64_t i = 0; i < kRun; ++i) of[i] += x[i] * y[i];
    }
  };

  int64_t start_of(int64_t run) const { return std::min(run * kRun, to_.channels - kRun); }

  // Calls `use(tap, pixel)` for the pixels of `from_` that one of `to_` meets.
  void for_each_tap(int64_t line, int64_t column, int64_t channel, const auto& use) const {
    const int64_t channels = from_.channels;
    for (const Meeting down : rows_[line % to_.height]) {
      const float* const row = from_.at(line / to_.height, down.position, 0) + channel;
      const int64_t first_tap = down.tap * convolution_.filter.width;
      for (const Meeting across : columns_[column])
        use(first_tap + across.tap, row + across.position * channels);
    }
  }

  void convolve_line(int64_t line, int64_t channel, const Run* filter) const {
    for (int64_t column = 0; column < to_.width; ++column) {
      Run sums;
      if (convolution_.bias != nullptr) std::copy_n(convolution_.bias + channel, kRun, sums.of.begin());
      for_each_tap(line, column, channel,
                   [&](int64_t tap, const float* pixel) { sums.add_products(pixel, filter[tap].of.data()); });
      std::ranges::copy(sums.of, to_.at(0, line, column) + channel);
    }
  }

  void differentiate_line(int64_t line, int64_t channel, Run* sums) const {
    for (int64_t column = 0; column < to_.width; ++column) {
      Run gradient;
      std::copy_n(to_.at(0, line, column) + channel, kRun, gradient.of.begin());
      for_each_tap(line, column, channel, [&](int64_t tap, const float* pixel) {
        sums[tap].add_products(pixel, gradient.of.data());
      });
    }
  }

  const ImageConvolution& convolution_;
  const Images &from_, &to_;
  Meetings rows_, columns_;
  int64_t taps_, runs_;
};

}  // namespace

bool depthwise(const ImageConvolution& convolution, Pass pass, const Pool& pool) {
  constexpr int64_t kLong = dense::kColumnsAtOnce, kShort = dense::kWidestVector;
  const int64_t channels = convolution.x.channels;
  if (convolution.groups != channels || convolution.y.channels != channels || channels < kShort) return false;
  const auto run = [&](const auto& loops) {
    pass == Pass::kFilterGradient ? loops.differentiate(pool) : loops.convolve(pool);
  };
  channels >= kLong ? run(Depthwise<kLong>(convolution, pass)) : run(Depthwise<kShort>(convolution, pass));
  return true;
}

}  // namespace lazuli::cpu
