#include "hlo/mesh.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace lazuli::hlo {
namespace {

Dims prime_factors(const Dims& numbers) {
  Dims factors;
  for (int64_t number : numbers) {
    for (int64_t factor = 2; number > 1; ++factor) {
      for (; number % factor == 0; number /= factor) factors.push_back(factor);
    }
  }
  return factors;
}

}  // namespace

Mesh Mesh::suited_to(const Sharding& sharding, std::string name) {
  const int64_t count = std::ssize(sharding.devices());
  Mesh mesh{std::move(name), prime_factors({count}), range(0, count)};
  for (bool has_more = true; has_more; has_more = std::ranges::next_permutation(mesh.sizes).found) {
    if (mesh.axes_of(sharding)) return mesh;
  }
  mesh.sizes = prime_factors(join(sharding.tiles(), {sharding.copies()}));
  mesh.devices = sharding.devices();
  return mesh;
}

std::optional<std::vector<Dims>> Mesh::axes_of(const Sharding& sharding) const {
  Dims strides(sizes.size());
  for (size_t axis = 0; axis < sizes.size(); ++axis)
    strides[axis] = product(std::span(sizes).subspan(axis + 1));

  // A guess from one step along each axis, which all the devices must then bear out.
  std::vector<Dims> axes(sharding.tiles().size());
  for (size_t dim = 0; dim < axes.size(); ++dim) {
    const auto step = [&](int64_t axis) { return sharding.tile_of(devices[strides[axis]])[dim]; };
    for (const int64_t axis : range(0, std::ssize(sizes))) {
      if (step(axis) != 0) axes[dim].push_back(axis);
    }
    std::ranges::sort(axes[dim], std::greater(), step);
    if (product(pick(sizes, axes[dim])) != sharding.tiles()[dim]) return std::nullopt;
  }
  for (int64_t position = 0; position < std::ssize(devices); ++position) {
    Dims tile(axes.size());
    for (size_t dim = 0; dim < axes.size(); ++dim) {
      for (const int64_t axis : axes[dim])
        tile[dim] = tile[dim] * sizes[axis] + position / strides[axis] % sizes[axis];
    }
    if (tile != sharding.tile_of(devices[position])) return std::nullopt;
  }
  return axes;
}

std::string Mesh::declaration() const {
  std::vector<std::string> axes;
  axes.reserve(sizes.size());
  for (size_t axis = 0; axis < sizes.size(); ++axis)
    axes.push_back(fmt::format("\"a{}\"={}", axis, sizes[axis]));
  // Shardy refuses a list that is in the natural order.
  const std::string order = std::ranges::is_sorted(devices) ? "" : fmt::format(", device_ids={}", devices);
  return fmt::format("sdy.mesh @{} = <[{}]{}>\n", name, fmt::join(axes, ", "), order);
}

std::string MeshAxes::text() const {
  std::vector<std::string> dims(axes.size());
  std::ranges::transform(axes, dims.begin(), axis_set);
  return fmt::format("<@{}, [{}]>", mesh.name, fmt::join(dims, ", "));
}

std::string axis_set(const Dims& axes) {
  return axes.empty() ? "{}" : fmt::format("{{\"a{}\"}}", fmt::join(axes, "\", \"a"));
}

}  // namespace lazuli::hlo
