// Keys' cubic convolution kernel, for numbers and for symbolic values.
#pragma once

namespace lazuli::lower {

// PyTorch's parameter, except when it antialiases.
constexpr double kCubicSharpness = -0.75;

// At a distance of at most 1.
template <typename T>
T cubic_near(T distance, T sharpness) {
  return ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1;
}

// At a distance from 1 to 2.
template <typename T>
T cubic_far(T distance, T sharpness) {
  return ((sharpness * distance - 5 * sharpness) * distance + 8 * sharpness) * distance - 4 * sharpness;
}

}  // namespace lazuli::lower
