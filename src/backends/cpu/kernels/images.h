// The convolutions of float32 images that our own loops do faster than oneDNN's. Each function returns false
// if it leaves the call, whose operands kernel.h describes, to those.
#pragma once

#include <array>

#include "backends/cpu/kernels/routines.h"

namespace lazuli::cpu {

enum class Pass : uint8_t { kForward, kInputGradient, kFilterGradient };

// With their channels last.
struct Images {
  explicit Images(const Array& array)
      : data(reinterpret_cast<float*>(array.data)),
        count(array.type.dims[0]),
        height(array.type.dims[1]),
        width(array.type.dims[2]),
        channels(array.type.dims[3]) {}

  float* at(int64_t image, int64_t row, int64_t column) const {
    return data + ((image * height + row) * width + column) * channels;
  }
  bool has(int64_t row, int64_t column) const {
    return 0 <= row && row < height && 0 <= column && column < width;
  }

  float* data;
  int64_t count, height, width, channels;
};

// A call's arrays by their places in the forward pass. The filter has an image for each channel of y.
struct ImageConvolution {
  ImageConvolution(const Call& call, Pass pass)
      : x(pass == Pass::kForward         ? call.operands[0]
          : pass == Pass::kInputGradient ? call.results[0]
                                         : call.operands[1]),
        filter(pass == Pass::kFilterGradient ? call.results[0] : call.operands[1]),
        y(pass == Pass::kForward ? call.results[0] : call.operands[0]),
        bias(call.operands.size() > 2 ? call.in(2) : nullptr),
        groups(call.numbers[0]),
        stride{call.numbers[1], call.numbers[2]},
        padding{call.numbers[3], call.numbers[4]},
        dilation{call.numbers[5], call.numbers[6]} {}

  Images x, filter, y;
  const float* bias;
  int64_t groups;
  std::array<int64_t, 2> stride, padding, dilation;
};

bool winograd(const ImageConvolution& convolution, Pass pass, const Pool& pool);
bool by_patches(const ImageConvolution& convolution, Pass pass, const Pool& pool);
bool depthwise(const ImageConvolution& convolution, Pass pass, const Pool& pool);

}  // namespace lazuli::cpu
