#include "graph/cell.h"

#include <array>
#include <atomic>
#include <functional>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

#include "base/lru_cache.h"
#include "graph/narrowing.h"
#include "hlo/elementwise.h"
#include "hlo/shape.h"

namespace lazuli::graph {
namespace {

using hlo::DType;
using hlo::Values;

constexpr size_t kAccessesRemembered = 8192;

uint64_t reserve_addresses(int64_t bytes) {
  // Above all that a process can map, and still a positive int64. Storages too large to be real need no more
  // than a distinct start, and would use the range up.
  constexpr uint64_t kFirst = uint64_t{1} << 62, kAlignment = 64, kLargest = uint64_t{1} << 40;
  static std::atomic<uint64_t> used = 0;
  const uint64_t length = (std::min<uint64_t>(bytes, kLargest) / kAlignment + 1) * kAlignment;
  return kFirst + used.fetch_add(length, std::memory_order_relaxed) % kFirst;
}

// A read or a write through a view, of a storage with a given layout or with no value yet; or a
// conversion from the layout's dtype to the view's.
class Access final : public Op {
 public:
  enum class Kind : uint8_t { kZeros, kRead, kWrite, kConvert };

  static std::shared_ptr<const Op> get(Kind kind, const Layout* layout, const View& view) {
    static std::mutex mutex;
    static auto& remembered = *new LruCache<std::shared_ptr<const Op>>(kAccessesRemembered);
    Hasher hasher;
    hasher.add(static_cast<uint64_t>(kind));
    if (layout != nullptr) layout->view().add_to(hasher);
    view.add_to(hasher);
    const std::scoped_lock lock(mutex);
    if (const auto* op = remembered.find(hasher.finish())) return *op;
    auto op =
        std::make_shared<const Access>(kind, layout != nullptr ? *layout : Layout{}, view, hasher.finish());
    remembered.insert(op->fingerprint, op);
    return op;
  }

  Access(Kind kind, Layout layout, const View& view, const Hash& key)
      : kind_(kind), layout_(std::move(layout)), lists_(Layout::of(view)), view_(view) {
    view_.sizes = lists_.type.dims;
    view_.strides = lists_.strides;
    name = std::array{"empty", "read_view", "write_view", "convert"}[static_cast<size_t>(kind)];
    fingerprint = key;
    if (kind != Kind::kZeros) operand_types.push_back(layout_.type);
    if (kind == Kind::kWrite) operand_types.push_back(lists_.type);
    result_types = {kind == Kind::kWrite ? layout_.type : lists_.type};
  }

  Values lower(const Values& operands, const Values& /*scalars*/) const override {
    if (kind_ == Kind::kZeros) return {hlo::full(0, lists_.type)};
    if (kind_ == Kind::kRead) return {read_view(operands[0], layout_, view_)};
    if (kind_ == Kind::kConvert) return {convert(operands[0], view_.dtype)};
    return {write_view(operands[0], layout_, view_, operands[1])};
  }

 private:
  Kind kind_;
  Layout layout_;
  Layout lists_;  // Owns what view_ borrows.
  View view_;
};

DatumRef record_read(Tape& tape, DatumRef contents, const Layout& layout, const View& view) {
  if (view.same_as(layout.view())) return contents;
  return tape.append(Access::get(Access::Kind::kRead, &layout, view), {&contents, 1})[0];
}

DatumRef record_convert(Tape& tape, DatumRef value, const hlo::Type& from, DType to) {
  const Layout layout = Layout::row_major(from);
  View converted = layout.view();
  converted.dtype = to;
  return tape.append(Access::get(Access::Kind::kConvert, &layout, converted), {&value, 1})[0];
}

// The datum in its layout's dtype.
DatumRef widen(Tape& tape, const Cell::Contents& contents) {
  if (!contents.narrowed) return contents.datum;
  return record_convert(tape, contents.datum, contents.stored_type(), contents.layout->type.dtype);
}

std::shared_ptr<const Layout> flat_layout(DType dtype, int64_t bytes) {
  return std::make_shared<const Layout>(Layout::row_major({dtype, {bytes / byte_width(dtype)}}));
}

// Whether any bytes survive being moved as this dtype. XLA moves the narrow floats as float32, which changes
// their NaNs.
bool keeps_all_bits(DType dtype) { return dtype != DType::kBool && widened(dtype) == dtype; }

}  // namespace

Cell::Cell(Device& device, int64_t bytes)
    : device_(device), bytes_(bytes), address_(reserve_addresses(bytes)) {}

bool Cell::is_covered_by(const View& view) const {
  return view.numel() * byte_width(view.dtype) == bytes_ && view.is_dense_from_start();
}

void Cell::check_holds(const View& view) const {
  const int64_t needed = view.numel() == 0 ? 0 : view.end() * byte_width(view.dtype);
  require(needed <= bytes_, "a tensor of shape {} needs a storage of {} bytes, but its storage has {}",
          view.sizes, needed, bytes_);
}

DatumRef Cell::read(Device::Recording& recording, const View& view) const {
  Tape& tape = recording.tape();
  if (contents_.datum && view.same_as(contents_.layout->view())) return widen(tape, contents_);
  check_holds(view);
  if (contents_.datum && view.numel() != 0)
    return record_read(tape, widen(tape, contents_), *contents_.layout, view);
  return tape.append(Access::get(Access::Kind::kZeros, nullptr, view), {})[0];
}

void Cell::write(Device::Recording& recording, const View& view, DatumRef value) {
  if (view.numel() == 0) return;
  if (contents_.datum && view.same_as(contents_.layout->view())) {
    assign(recording, {std::move(value), contents_.layout});
  } else if (is_covered_by(view)) {
    auto layout = std::make_shared<const Layout>(Layout::of(view));
    // Reading through the view applies its conjugation or negation, which is also what writing must do.
    value = record_read(recording.tape(), std::move(value), *layout, view);
    assign(recording, {std::move(value), std::move(layout)});
  } else {
    check_holds(view);
    write_part(recording, view, std::move(value));
  }
}

void Cell::assign(Device::Recording& recording, Contents contents) {
  contents.narrowed = narrowed(contents.layout->type.dtype);
  if (contents.narrowed) [[unlikely]] {
    contents.datum = record_convert(recording.tape(), std::move(contents.datum), contents.layout->type,
                                    *contents.narrowed);
  }
  replace(recording, std::move(contents));
}

void Cell::replace(Device::Recording& /*recording*/, Contents contents) {
  if (contents_.datum && contents.datum) contents_.datum->lineage = contents.datum->lineage = address_;
  contents_ = std::move(contents);
}

void Cell::copy_from(Device::Recording& recording, const Cell& other) {
  if (!other.contents_.datum || bytes_ == 0) return replace(recording, {});
  const hlo::Type& type = other.contents_.layout->type;
  if (type.bytes() <= bytes_) return replace(recording, other.contents_);
  const auto flat = flat_layout(bytes_ % byte_width(type.dtype) == 0 ? type.dtype : DType::kUInt8, bytes_);
  replace(recording, {other.read(recording, flat->view()), flat});
}

void Cell::write_bytes(Device::Recording& recording, const View& view, DatumRef value) {
  const int64_t width = byte_width(view.dtype);
  const Layout plain = Layout::row_major(view.type());
  View flagged = plain.view();
  flagged.conjugate = view.conjugate;
  flagged.negative = view.negative;
  const Layout in_bytes = Layout::row_major({DType::kUInt8, hlo::join(plain.type.dims, {width})});
  hlo::Dims strides;
  for (const int64_t stride : view.strides) strides.push_back(stride * width);
  strides.push_back(1);
  value = record_read(recording.tape(), std::move(value), plain, flagged);
  value = record_read(recording.tape(), std::move(value), plain, in_bytes.view());
  write_part(recording, {DType::kUInt8, in_bytes.type.dims, strides, view.offset * width}, std::move(value));
}

void Cell::write_part(Device::Recording& recording, const View& view, DatumRef value) {
  const bool changes_dtype = contents_.datum && contents_.layout->type.dtype != view.dtype;
  if (bytes_ % byte_width(view.dtype) != 0 || (changes_dtype && !keeps_all_bits(view.dtype)))
    return write_bytes(recording, view, std::move(value));

  // Narrowing a storage that has held other dtypes would round their bytes too.
  const bool may_narrow = !contents_.datum || (contents_.narrowed && !changes_dtype);
  const bool keeps_layout = contents_.datum && !changes_dtype && contents_.layout->type.bytes() == bytes_;
  const auto layout = keeps_layout ? contents_.layout : flat_layout(view.dtype, bytes_);
  std::array operands{read(recording, layout->view()), std::move(value)};
  Contents written{
      recording.tape().append(Access::get(Access::Kind::kWrite, layout.get(), view), operands)[0], layout};
  may_narrow ? assign(recording, std::move(written)) : replace(recording, std::move(written));
}

}  // namespace lazuli::graph
