// Shardy wants shardings in terms of a named mesh, and propagates only among those of one mesh. So the axes
// of our meshes are the prime factors of the device count, in which most shardings can be written.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "hlo/sharding.h"

namespace lazuli::hlo {

struct Mesh {
  std::string name;
  Dims sizes;
  Dims devices;  // In row-major order.

  // One in which the sharding can be written, with the devices in their natural order if possible.
  static Mesh suited_to(const Sharding& sharding, std::string name);

  // For each dimension, the axes that split it, the coarsest first.
  std::optional<std::vector<Dims>> axes_of(const Sharding& sharding) const;

  std::string declaration() const;
};

// A sharding, written in a mesh.
struct MeshAxes {
  Mesh mesh;
  std::vector<Dims> axes;

  std::string text() const;
};

// `{"a0", "a2"}`.
std::string axis_set(const Dims& axes);

}  // namespace lazuli::hlo
