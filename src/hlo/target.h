// What a program is for. It is part of every program's key, and lowerings ask it about a capability or a
// work-around, never about a name. The defaults are the generic target: plain StableHLO, as exports and
// unknown vendors' plugins get it.
#pragma once

#include <string>

#include "base/hash.h"

namespace lazuli::hlo {

struct Target {
  // What its compiler accepts, and does well.
  struct Capabilities {
    // A lowering may compute in float64 for accuracy.
    bool float64 = true;
    // Python's numbers may arrive in 64 bits, and be combined in them. See scalars.h.
    bool wide_scalars = false;
    // 64-bit integers in dot_general and reduce_window.
    bool int64_contractions = true;
    bool integer_convolutions = true;
    // Matmuls and convolutions take 16-bit floats, and sum them in float32. Matmuls take int8 likewise.
    bool narrow_matmuls = true;
    // And float8_e4m3fn and float8_e5m2 likewise, in any pairing.
    bool float8_matmuls = false;
    // It has kernels for ragged dots.
    bool ragged_matmuls = false;
    // Programs may call its vendor's attention.
    bool fused_attention = false;
    // Values may lie in the memory kind `pinned_host`. See host_memory.h.
    bool host_memory = false;
    // Programs may call the back end's own kernels; and those multiply bfloat16 as it is.
    bool kernels = false;
    bool bfloat16_kernels = false;
  };

  // The axes that its partitioner splits wrongly, which are therefore kept whole. The evidence for each is
  // in tests/spmd/test_wrong_splits.py.
  struct WrongSplits {
    // Those along which a pooling, a running sum or a convolution slides.
    bool windows = false;
    bool convolution_windows = false;
    // The channels of a grouped convolution.
    bool convolution_groups = false;
    // Those that a gather or a scatter indexes, but for an embedding's rows.
    bool indexed_axes = false;
    // Those that list a scatter's updates.
    bool scatter_updates = false;
    // Those that a padding spreads out or crops.
    bool padded_axes = false;
    // Those that a Fourier transform does not run along.
    bool fourier_batches = false;
    // A matmul's summed axes, on a mesh whose devices are out of order.
    bool permuted_contractions = false;
    // A matmul's result, where it is split unlike the operands.
    bool matmul_results = false;
  };

  // What its compiler gets wrong, or does slowly. They belong to the compiler, so a plugin that wraps
  // another needs that one's work-arounds, whatever capabilities it has.
  struct WorkArounds {
    // It packs a matmul's parameter once for each address, so a weight that is updated in place goes stale.
    bool barrier_on_matrix_parameters = false;
    // It computes an update in the loop that writes it in place, and reads what it has overwritten.
    bool barrier_on_slice_updates = false;
    // It widens bfloat16 even to move it, which loses subnormals and NaNs' payloads.
    bool bfloat16_moves_as_integers = false;
    // It transposes around each convolution whose channels are not last. See channels_last.h.
    bool channels_last = false;
    // It fuses a product into a sum without rounding it, so a * b - c * d is not NaN where both overflow, and
    // not 0 where they are equal.
    bool products_kept_apart = false;
    // Its time grows with the square of a function's length. See stages.h.
    bool long_functions_in_stages = false;
    // It fuses all that makes a concatenation's parts into one kernel, in at least the square of their
    // number.
    bool small_parts_joined_in_groups = false;
    // It tries to fuse each pair of the kernels that read one value. See relays.h.
    bool shared_numbers_relayed = false;
    // It compiles equal kernels once, but a scalar's position would make those of equal operators differ.
    bool scalar_positions_hidden = false;
    // It is bound by its caches, and not by the number of kernels that it launches.
    bool small_blocks = false;
    WrongSplits wrong_splits{};
  };

  std::string platform = "generic";
  std::string model;
  Capabilities has;
  WorkArounds needs;

  Hash key() const;
};

// That of the module that is being built, and otherwise the generic one.
const Target& target();

}  // namespace lazuli::hlo
