#include "tape/access.h"

#include <array>
#include <mutex>
#include <utility>

#include "base/lru_cache.h"
#include "hlo/scalars.h"
#include "hlo/shape.h"
#include "tape/narrowing.h"

namespace lazuli::tape {
namespace {

constexpr size_t kAccessesRemembered = 8192;

Hash key_of(Access::Kind kind, const Layout* layout, View view, std::optional<Reach> reach) {
  Hasher hasher;
  hasher.add(static_cast<uint64_t>(kind));
  if (layout != nullptr) layout->view().add_to(hasher);
  if (reach) view.offset = -1 - static_cast<int64_t>(*reach);
  view.add_to(hasher);
  return hasher.finish();
}

}  // namespace

OpRef Access::get(Kind kind, const Layout* layout, const View& view, std::optional<Reach> reach) {
  static std::mutex mutex;
  static auto& remembered = *new LruCache<OpRef>(kAccessesRemembered);
  View plain = view;
  if (kind == Kind::kZeros) plain.offset = 0;
  const Hash key = key_of(kind, layout, plain, reach);
  const std::scoped_lock lock(mutex);
  if (const auto* op = remembered.find(key)) return *op;
  auto op = std::make_shared<const Access>(kind, layout != nullptr ? *layout : Layout{}, plain, reach, key);
  remembered.insert(key, op);
  return op;
}

Access::Access(Kind kind, Layout layout, const View& view, std::optional<Reach> reach, const Hash& key)
    : kind_(kind), layout_(std::move(layout)), lists_(Layout::of(view)), view_(view), reach_(reach) {
  view_.sizes = lists_.type.dims;
  view_.strides = lists_.strides;
  name = std::array{"empty", "read_view", "write_view", "convert"}[static_cast<size_t>(kind)];
  role = Role::kAccess;
  fingerprint = key;
  scalar_count = reach ? 1 : 0;
  if (kind != Kind::kZeros) operand_types.push_back(layout_.type);
  if (kind == Kind::kWrite) operand_types.push_back(lists_.type);
  result_types = {kind == Kind::kWrite ? layout_.type : lists_.type};
  const bool is_within = view.dtype == layout_.type.dtype && view.end() <= layout_.type.numel();
  if ((kind == Kind::kRead || kind == Kind::kWrite) && !reach && is_within)
    placeless_ = key_of(kind, &layout_, view, Reach::kBox);
}

View Access::view(std::span<const int64_t> scalars) const {
  View placed = view_;
  if (!scalars.empty()) placed.offset = scalars[0];
  return placed;
}

hlo::Values Access::lower(const hlo::Values& operands, const hlo::Values& scalars) const {
  if (kind_ == Kind::kZeros) return {hlo::full(0, lists_.type)};
  if (kind_ == Kind::kConvert) return {convert_saturating(operands[0], view_.dtype)};
  const Movement movement =
      reach_ ? Movement{hlo::decode_scalar(scalars[0], hlo::DType::kInt64), *reach_} : Movement{};
  if (kind_ == Kind::kRead) return {read_view(operands[0], layout_, view_, movement)};
  return {write_view(operands[0], layout_, view_, operands[1], movement)};
}

std::vector<std::string> Access::attributes(std::span<const int64_t> scalars) const {
  if (kind_ == Kind::kZeros || kind_ == Kind::kConvert) return {};
  std::vector<std::string> all{
      fmt::format("size={}", view_.sizes), fmt::format("stride={}", view_.strides),
      reach_ && scalars.empty() ? "offset=?" : fmt::format("offset={}", view(scalars).offset),
      fmt::format("source_stride={}", layout_.strides)};
  if (view_.conjugate) all.emplace_back("conjugate=True");
  if (view_.negative) all.emplace_back("negative=True");
  return all;
}

}  // namespace lazuli::tape
