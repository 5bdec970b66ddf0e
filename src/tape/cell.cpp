#include "tape/cell.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <tuple>
#include <utility>

#include "base/process.h"
#include "tape/access.h"
#include "tape/dry_run.h"
#include "tape/narrowing.h"
#include "tape/sharding_ops.h"
#include "tape/trace.h"
#include "tape/watch.h"

namespace lazuli::tape {
namespace {

using hlo::DType;
using hlo::ShardingRef;

// Above all that a process can map, and still a positive int64.
constexpr uint64_t kFirstAddress = uint64_t{1} << 62;
std::atomic<uint64_t> addresses_used = 0;

uint64_t reserve_addresses(int64_t bytes) {
  // Storages too large to be real need no more than a distinct start, and would use the range up.
  constexpr uint64_t kAlignment = 64, kLargest = uint64_t{1} << 40;
  const uint64_t length = (std::min<uint64_t>(bytes, kLargest) / kAlignment + 1) * kAlignment;
  return kFirstAddress + addresses_used.fetch_add(length, std::memory_order_relaxed) % kFirstAddress;
}

Hash key_of(const View& view) {
  Hasher hasher;
  view.add_to(hasher);
  return hasher.finish();
}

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

Cell::Cell(int64_t bytes)
    : bytes_(bytes), address_(reserve_addresses(bytes)), first_position_(Tape::position()) {}

Cell::~Cell() {
  if (!link_) return;
  const std::scoped_lock lock(link_->mutex);
  link_->cell = nullptr;
}

uint64_t Cell::next_address() { return kFirstAddress + addresses_used % kFirstAddress; }

bool Cell::is_covered_by(const View& view) const {
  return view.numel() * byte_width(view.dtype) == bytes_ && view.is_dense_from_start();
}

void Cell::check_holds(const View& view) const {
  const int64_t needed = view.numel() == 0 ? 0 : view.end() * byte_width(view.dtype);
  require(needed <= bytes_, "a tensor of shape {} needs a storage of {} bytes, but its storage has {}",
          view.sizes, needed, bytes_);
}

const Cell::Contents& Cell::contents(Recording& recording) const {
  Watch::note(recording, *this);
  return contents_;
}

DatumRef Cell::read(Recording& recording, const View& view) const {
  if (marked_views_.empty()) [[likely]] {
    return read_unmarked(recording, view);
  }
  DatumRef value = read_unmarked(recording, view);
  const ShardingRef sharding = mark_of(view);
  return sharding && view.numel() != 0
             ? record_constraint(recording.tape(), {std::move(value), view.type()}, sharding)
             : value;
}

DatumRef Cell::read_unmarked(Recording& recording, const View& view) const {
  Watch::note(recording, *this);
  Tape& tape = recording.tape();
  if (contents_.datum && view.same_as(contents_.layout->view())) return widen(tape, contents_);
  check_holds(view);
  if (contents_.datum && view.numel() != 0)
    return record_read(tape, widen(tape, contents_), *contents_.layout, view);
  return tape.append(Access::get(Access::Kind::kZeros, nullptr, view), {})[0];
}

void Cell::write(Recording& recording, const View& view, DatumRef value,
                 const std::shared_ptr<const Layout>& likely) {
  if (view.numel() == 0) return;
  check_writable();
  if (contents_.datum && view.same_as(contents_.layout->view())) {
    assign(recording, {std::move(value), contents_.layout});
  } else if (is_covered_by(view)) {
    auto layout = likely && view.same_as(likely->view()) && std::ranges::equal(view.strides, likely->strides)
                      ? likely
                      : std::make_shared<const Layout>(Layout::of(view));
    // Reading through the view applies its conjugation or negation, which is also what writing must do.
    value = record_read(recording.tape(), std::move(value), *layout, view);
    assign(recording, {std::move(value), std::move(layout)});
  } else {
    check_holds(view);
    write_part(recording, view, std::move(value));
  }
}

void Cell::assign(Recording& recording, Contents contents) {
  contents.narrowed = narrowed(contents.layout->type.dtype);
  if (contents.narrowed) [[unlikely]] {
    contents.datum = record_convert(recording.tape(), std::move(contents.datum), contents.layout->type,
                                    *contents.narrowed);
  }
  store(recording, std::move(contents));
}

void Cell::store(Recording& recording, Contents contents) {
  if (contents.datum && contents.datum->loss && contents_.datum && !contents_.datum->loss) [[unlikely]] {
    raise_loss(*contents.datum);
  }
  const bool is_sharded =
      contents_.datum && contents_.datum->sharding && (is_marked_ || is_split(contents_.datum->sharding));
  if (is_sharded && contents.datum && contents.layout->type.dtype == contents_.layout->type.dtype &&
      contents.layout->type.numel() == contents_.layout->type.numel()) [[unlikely]] {
    const hlo::DType stored = contents.stored_type().dtype;
    const Layout from{{stored, contents.layout->type.dims}, contents.layout->strides};
    const Layout to{{stored, contents_.layout->type.dims}, contents_.layout->strides};
    contents.layout = contents_.layout;
    contents.datum =
        recording.shard({record_read(recording.tape(), std::move(contents.datum), from, to.view()), to.type},
                        contents_.datum->sharding);
  }
  replace(recording, std::move(contents));
}

const std::shared_ptr<CellLink>& Cell::link() const {
  if (!link_) {
    link_ = std::make_shared<CellLink>();
    link_->cell = const_cast<Cell*>(this);  // NOLINT(*-const-cast): no cell is made const.
  }
  return link_;
}

void Cell::keep_for_dry_run() {
  DryRun* const dry_run = DryRun::current();
  if (dry_run == nullptr || is_kept_ || !dry_run->puts_back(address_)) [[likely]] {
    return;
  }
  is_kept_ = true;
  const auto put_back = [link = link(), state = std::tuple(contents_, is_marked_, marked_views_)] {
    const std::scoped_lock lock(link->mutex);
    if (Cell* const cell = link->cell) {
      std::tie(cell->contents_, cell->is_marked_, cell->marked_views_) = state;
      cell->is_kept_ = false;
    }
  };
  dry_run->on_end(put_back, contents_.datum);
}

void Cell::keep_in_history(Recording& recording) {
  recording.history().add({link(), Tape::position(), process::thread_number(), contents_.datum,
                           contents_.layout, contents_.narrowed});
}

void Cell::replace(Recording& recording, Contents contents) {
  Watch::note(recording, *this);
  keep_for_dry_run();
  if (contents_.datum.use_count() > 1 && contents.datum && contents.datum->pending() &&
      !contents.datum->is_symbolic && DryRun::current() == nullptr)
    keep_in_history(recording);
  if (contents_.datum && contents.datum) contents_.datum->lineage = contents.datum->lineage = address_;
  contents_ = std::move(contents);
}

void Cell::copy_from(Recording& recording, const Cell& other) {
  Watch::note(recording, other);
  check_writable();
  if (!other.contents_.datum || bytes_ == 0) return replace(recording, {});
  const hlo::Type& type = other.contents_.layout->type;
  if (type.bytes() <= bytes_) return store(recording, other.contents_);
  const auto flat = flat_layout(bytes_ % byte_width(type.dtype) == 0 ? type.dtype : DType::kUInt8, bytes_);
  replace(recording, {other.read(recording, flat->view()), flat});
}

void Cell::write_bytes(Recording& recording, const View& view, DatumRef value) {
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

void Cell::write_part(Recording& recording, const View& view, DatumRef value) {
  // A buffer that is filled in parts, such as a bucket of DDP's, would never lose a placeholder.
  if (DryRun* const dry_run = contents_.datum ? nullptr : DryRun::current()) dry_run->also_put_back(address_);
  const bool changes_dtype = contents_.datum && contents_.layout->type.dtype != view.dtype;
  if (bytes_ % byte_width(view.dtype) != 0 || (changes_dtype && !keeps_all_bits(view.dtype)))
    return write_bytes(recording, view, std::move(value));

  // Narrowing a storage that has held other dtypes would round their bytes too.
  const bool may_narrow = !contents_.datum || (contents_.narrowed && !changes_dtype);
  const bool keeps_layout = contents_.datum && !changes_dtype && contents_.layout->type.bytes() == bytes_;
  const auto layout = keeps_layout ? contents_.layout : flat_layout(view.dtype, bytes_);
  std::array operands{read_unmarked(recording, layout->view()), std::move(value)};
  Contents written{
      recording.tape().append(Access::get(Access::Kind::kWrite, layout.get(), view), operands)[0], layout};
  may_narrow ? assign(recording, std::move(written)) : store(recording, std::move(written));
}

void Cell::check_writable() const {
  const Trace* const trace = Trace::current();
  require(trace == nullptr || address_ >= trace->first_address, ErrorKind::kNotImplemented,
          "traced code, such as the body of a loop, cannot write to a tensor from outside; pass the tensor "
          "in, and "
          "return its new value");
}

void Cell::become_placeholder(Recording& /*recording*/, const View& view) {
  keep_for_dry_run();
  const ShardingRef sharding = contents_.datum ? contents_.datum->sharding : nullptr;
  const bool is_offloaded = contents_.datum && contents_.datum->is_offloaded;
  if (!sharding) {
    const auto whole =
        is_covered_by(view)
            ? std::make_shared<const Layout>(Layout::of(view))
            : flat_layout(bytes_ % byte_width(view.dtype) == 0 ? view.dtype : DType::kUInt8, bytes_);
    contents_ = {.layout = whole,
                 .narrowed = contents_.layout && contents_.layout->type == whole->type ? contents_.narrowed
                                                                                       : std::nullopt};
  }
  contents_.datum = make_placeholder();
  contents_.datum->sharding = sharding;
  contents_.datum->is_offloaded = is_offloaded;
}

void Cell::set_sharding(Recording& recording, const View& view, const ShardingRef& sharding) {
  keep_for_dry_run();
  check_holds(view);
  std::erase_if(marked_views_, [&](const auto& marked) { return marked.first == key_of(view); });
  if (view.numel() == 0 || view.conjugate || view.negative || !is_covered_by(view)) {
    marked_views_.emplace_back(key_of(view), sharding);
    return;
  }
  Contents contents = contents_;
  if (!contents.datum || !view.same_as(contents.layout->view()))
    contents = {read_unmarked(recording, view), std::make_shared<const Layout>(Layout::of(view))};
  contents.datum = recording.shard({contents.datum, contents.stored_type()}, sharding);
  replace(recording, std::move(contents));
}

void Cell::mark_sharding(Recording& recording, const View& view, const ShardingRef& sharding) {
  set_sharding(recording, view, sharding);
  is_marked_ |= !mark_of(view);
}

void Cell::clear_sharding(Recording& recording) {
  keep_for_dry_run();
  marked_views_.clear();
  is_marked_ = false;
  if (!contents_.datum || !contents_.datum->sharding) return;
  Contents contents = contents_;
  const auto whole = hlo::Sharding::replicated(contents.layout->type.rank(),
                                               std::ssize(contents.datum->sharding->devices()));
  if (!contents.datum->is_placeholder)
    contents.datum = record_constraint(recording.tape(), {contents.datum, contents.stored_type()}, whole);
  contents.datum->sharding = nullptr;
  replace(recording, std::move(contents));
}

ShardingRef Cell::mark_of(const View& view) const {
  const auto found = std::ranges::find(marked_views_, key_of(view), &MarkedView::first);
  return found == marked_views_.end() ? nullptr : found->second;
}

ShardingRef Cell::sharding_of(Recording& /*recording*/, const View& view) const {
  if (ShardingRef marked = marked_views_.empty() ? nullptr : mark_of(view)) return marked;
  if (!contents_.datum || !contents_.datum->sharding) return nullptr;
  return sharding_through(contents_.datum->sharding, *contents_.layout, view);
}

}  // namespace lazuli::tape
