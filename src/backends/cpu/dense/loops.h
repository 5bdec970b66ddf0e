// The loops that are bound by arithmetic: products of blocks that lie in the cache, and attention.
//
// They are compiled once for each set of instructions, by the sources of those names. See vectors.h.
#pragma once

#include <cstdint>

namespace lazuli::cpu::dense {

// The most floats in a vector.
constexpr int64_t kWidestVector = 16;

// A product runs best with multiples of so many rows and columns.
constexpr int64_t kRowsAtOnce = 6, kColumnsAtOnce = 64;

template <typename Float>
struct Rows {
  Float* data;
  int64_t stride;
};

// result = x y, where x may lie in any way. The rows of y are read up to a multiple of kWidestVector.
struct Product {
  const float* x;
  int64_t x_down, x_across;
  Rows<const float> y;
  Rows<float> result;
  int64_t rows, columns, depth;
  // It is added, and may be the result itself. A bias has a stride of 0.
  Rows<const float> addend{};
};

// One head's attention.
struct Head {
  Rows<const float> query, key, value;
  int64_t queries, keys, features;
  float scale;
  bool is_causal;
  // If there is one. It has bools, or floats that are added. A stride may be 0.
  const void* mask;
  bool has_bools;
  int64_t mask_down, mask_across;
};

struct HeadGradients {
  Rows<const float> given, result, logsumexp;
  Rows<float> of_query, of_key, of_value;
};

// Attention takes so many queries at once.
constexpr int64_t kQueriesAtOnce = 64, kKeysAtOnce = 96;

struct Loops {
  void (*multiply)(const Product& product);

  // The floats that the next two need to work in.
  int64_t (*room_for_attention)(const Head& head, bool has_gradients);

  // For the queries from `first` to `end`. One that sees no key gets zeros, and a logsumexp of -inf.
  void (*attend)(const Head& head, int64_t first, int64_t end, Rows<float> result, Rows<float> logsumexp,
                 float* room);
  void (*attend_backward)(const Head& head, const HeadGradients& gradients, float* room);
};

extern const Loops kPortable, kAvx2, kAvx512;

}  // namespace lazuli::cpu::dense
