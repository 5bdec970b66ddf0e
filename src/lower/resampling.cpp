// The modes of `interpolate`. Each is separable, and so is one AxisMap for each spatial dimension.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "lower/axis_map.h"
#include "lower/cubic.h"
#include "lower/lowering.h"

namespace lazuli::lower {
namespace {

enum class Mode : uint8_t {
  kNearest,
  kNearestExact,
  kLinear,
  kCubic,
  kAntialiasedLinear,
  kAntialiasedCubic,
  kAntialiasedLanczos,
};
using enum Mode;

using ScaleFactor = std::optional<double>;

// Positions are computed in the precision that PyTorch uses, since rounding decides which input is nearest.
template <typename Real>
class Resampler {
 public:
  Resampler(int64_t inputs, int64_t outputs, bool align_corners, ScaleFactor factor)
      : inputs_(inputs), outputs_(outputs), align_corners_(align_corners), map_(inputs, outputs) {
    if (align_corners) {
      scale_ = outputs > 1 ? static_cast<Real>(inputs - 1) / static_cast<Real>(outputs - 1) : 0;
    } else {
      scale_ = factor > 0 ? static_cast<Real>(1 / *factor)
                          : static_cast<Real>(inputs) / static_cast<Real>(outputs);
    }
  }

  AxisMap build(Mode mode) && {
    for (int64_t i = 0; i < outputs_; ++i) {
      if (mode == kNearest || mode == kNearestExact) {
        add_nearest(i, mode == kNearest ? 0 : 0.5);
      } else if (inputs_ == outputs_ && mode != kCubic) {
        map_.add(i, i);
      } else if (mode == kLinear || mode == kCubic) {
        add_neighbours(i, mode);
      } else {
        add_filtered(i, mode);
      }
    }
    return std::move(map_);
  }

 private:
  void add(int64_t output, int64_t input, Real weight) {
    map_.add(output, std::clamp<int64_t>(input, 0, inputs_ - 1), weight);
  }

  void add_nearest(int64_t i, Real offset) {
    add(i, static_cast<int64_t>(static_cast<float>((static_cast<Real>(i) + offset) * scale_)), 1);
  }

  void add_neighbours(int64_t i, Mode mode) {
    const auto at = static_cast<Real>(i);
    Real source = align_corners_ ? scale_ * at : std::fma(scale_, at + kHalf, -kHalf);
    if (mode == kLinear) source = std::max<Real>(source, 0);
    const int64_t left = std::min(static_cast<int64_t>(std::floor(source)), inputs_ - 1);
    const Real t = std::clamp<Real>(source - static_cast<Real>(left), 0, 1);
    if (mode == kLinear) {
      add(i, left, 1 - t);
      add(i, left + 1, t);
      return;
    }
    add(i, left - 1, cubic_far<Real>(t + 1, kCubicSharpness));
    add(i, left, cubic_near<Real>(t, kCubicSharpness));
    add(i, left + 1, cubic_near<Real>(1 - t, kCubicSharpness));
    add(i, left + 2, cubic_far<Real>(2 - t, kCubicSharpness));
  }

  static Real radius(Mode mode) { return mode == kAntialiasedLinear ? 1 : mode == kAntialiasedCubic ? 2 : 3; }

  static Real filter(Mode mode, Real distance) {
    if (distance >= radius(mode)) return 0;
    if (mode == kAntialiasedLinear) return 1 - distance;
    if (mode == kAntialiasedCubic)
      return (distance < 1 ? cubic_near<Real> : cubic_far<Real>)(distance, -kHalf);
    const Real angle = std::numbers::pi_v<Real> * distance;
    return distance == 0 ? 1 : 3 * std::sin(angle) * std::sin(angle / 3) / (angle * angle);
  }

  // When shrinking, the filter is stretched to cover all the inputs that fall on one output.
  void add_filtered(int64_t i, Mode mode) {
    const Real stretch = std::max<Real>(scale_, 1), reach = radius(mode) * stretch;
    const Real center = scale_ * (static_cast<Real>(i) + kHalf);
    const int64_t first = std::max<int64_t>(static_cast<int64_t>(center - reach + kHalf), 0);
    const int64_t end = std::min(static_cast<int64_t>(center + reach + kHalf), inputs_);
    const auto weight = [&](int64_t j) {
      return filter(mode, std::abs(static_cast<Real>(j) - center + kHalf) / stretch);
    };
    Real total = 0;
    for (int64_t j = first; j < end; ++j) total += weight(j);
    for (int64_t j = first; j < end; ++j) add(i, j, total == 0 ? 0 : weight(j) / total);
  }

  static constexpr Real kHalf = 0.5;

  int64_t inputs_, outputs_;
  bool align_corners_;
  Real scale_;
  AxisMap map_;
};

struct Resampling {
  Mode mode;
  bool align_corners;
  std::vector<ScaleFactor> factors;

  Value forward(Value x, const Dims& sizes) const {
    const std::vector<AxisMap> all = maps(x.dims(), sizes, x.dtype());
    for (int64_t i = std::ssize(all) - 1; i >= 0; --i) x = all[i].apply(x, 2 + i);
    return x;
  }

  Value backward(Value grad, const Dims& sizes, const Dims& input) const {
    const std::vector<AxisMap> all = maps(input, sizes, only_float(grad).dtype());
    for (int64_t i = 0; i < std::ssize(all); ++i) grad = all[i].transposed().apply(grad, 2 + i);
    return grad;
  }

  std::vector<AxisMap> maps(const Dims& input, const Dims& sizes, DType dtype) const {
    // The CPU interpolates bytes in fixed point.
    if (!is_float(dtype) && mode > kNearestExact) throw Unsupported();
    require(sizes.size() == factors.size(), "It is expected output_size equals to {}, but got size {}",
            factors.size(), sizes.size());
    require(input.size() == sizes.size() + 2 && product(std::span(input).subspan(1)) > 0,
            "Non-empty {}D data tensor expected but got a tensor with sizes {}", sizes.size() + 2, input);
    require(std::ranges::min(sizes) > 0, "Input and output sizes should be greater than 0, but got output {}",
            sizes);
    std::vector<AxisMap> all;
    for (size_t i = 0; i < sizes.size(); ++i) {
      const int64_t inputs = input[2 + i], outputs = sizes[i];
      // On images, PyTorch ignores the factor where the size stays or doubles.
      const bool is_plain =
          mode == kNearest && sizes.size() > 1 && (outputs == inputs || outputs == 2 * inputs);
      const ScaleFactor factor = is_plain ? std::nullopt : factors[i];
      all.push_back(dtype == DType::kFloat64
                        ? Resampler<double>(inputs, outputs, align_corners, factor).build(mode)
                        : Resampler<float>(inputs, outputs, align_corners, factor).build(mode));
    }
    return all;
  }
};

template <Mode kMode, typename... Factors>
struct Nearest {
  static Value forward(Value x, const Dims& sizes, Factors... factors) {
    return Resampling{kMode, false, {factors...}}.forward(x, sizes);
  }
  static Value backward(Value grad, const Dims& sizes, const Dims& input, Factors... factors) {
    return Resampling{kMode, false, {factors...}}.backward(grad, sizes, input);
  }
};

template <Mode kMode, typename... Factors>
struct Smooth {
  static Value forward(Value x, const Dims& sizes, bool align_corners, Factors... factors) {
    return Resampling{kMode, align_corners, {factors...}}.forward(x, sizes);
  }
  static Value backward(Value grad, const Dims& sizes, const Dims& input, bool align_corners,
                        Factors... factors) {
    return Resampling{kMode, align_corners, {factors...}}.backward(grad, sizes, input);
  }
};

LOWER_PAIR("upsample_nearest1d", Nearest<kNearest, ScaleFactor>);
LOWER_PAIR("upsample_nearest2d", Nearest<kNearest, ScaleFactor, ScaleFactor>);
LOWER_PAIR("upsample_nearest3d", Nearest<kNearest, ScaleFactor, ScaleFactor, ScaleFactor>);
LOWER_PAIR("_upsample_nearest_exact1d", Nearest<kNearestExact, ScaleFactor>);
LOWER_PAIR("_upsample_nearest_exact2d", Nearest<kNearestExact, ScaleFactor, ScaleFactor>);
LOWER_PAIR("_upsample_nearest_exact3d", Nearest<kNearestExact, ScaleFactor, ScaleFactor, ScaleFactor>);
LOWER_PAIR("upsample_linear1d", Smooth<kLinear, ScaleFactor>);
LOWER_PAIR("upsample_bilinear2d", Smooth<kLinear, ScaleFactor, ScaleFactor>);
LOWER_PAIR("upsample_trilinear3d", Smooth<kLinear, ScaleFactor, ScaleFactor, ScaleFactor>);
LOWER_PAIR("upsample_bicubic2d", Smooth<kCubic, ScaleFactor, ScaleFactor>);
LOWER_PAIR("_upsample_bilinear2d_aa", Smooth<kAntialiasedLinear, ScaleFactor, ScaleFactor>);
LOWER_PAIR("_upsample_bicubic2d_aa", Smooth<kAntialiasedCubic, ScaleFactor, ScaleFactor>);
LOWER_PAIR("_upsample_lanczos2d_aa", Smooth<kAntialiasedLanczos, ScaleFactor, ScaleFactor>);

}  // namespace
}  // namespace lazuli::lower
