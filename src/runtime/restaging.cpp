#include "runtime/restaging.h"

#include <algorithm>
#include <cstring>

#include "base/metrics.h"

namespace lazuli::runtime {
namespace {

// Calls `copy(offset without padding, offset with it, bytes)` for each run of real elements.
template <typename Copy>
void for_each_run(const tape::Padding& padding, int64_t unit, Copy copy) {
  tape::Form factors;
  for (const tape::Form& form : padding) factors.insert(factors.end(), form.begin(), form.end());
  for (; !factors.empty() && factors.back().size == factors.back().capacity; factors.pop_back())
    unit *= factors.back().size;
  const auto visit = [&](const auto& self, size_t depth, int64_t plain, int64_t padded) -> void {
    const auto [size, capacity, varies] = factors[depth];
    if (depth + 1 == factors.size()) return copy(plain * size * unit, padded * capacity * unit, size * unit);
    for (int64_t i = 0; i < size; ++i) self(self, depth + 1, plain * size + i, padded * capacity + i);
  };
  visit(visit, 0, 0, 0);
}

}  // namespace

Rows repadded(Rows rows, const hlo::Type& type, const tape::PaddingRef& from, const tape::PaddingRef& to) {
  if (lie_alike(from, to)) return rows;
  const auto* source = static_cast<const std::byte*>(rows.get());
  if (from) {
    const auto plain = std::make_shared_for_overwrite<std::byte[]>(type.bytes());
    for_each_run(*from, byte_width(type.dtype), [&](int64_t at, int64_t padded_at, int64_t bytes) {
      std::memcpy(plain.get() + at, source + padded_at, bytes);
    });
    rows = plain;
    source = plain.get();
  }
  if (!to) return rows;
  const int64_t all = padded_type(type, to).bytes();
  const auto padded = std::make_shared_for_overwrite<std::byte[]>(all);
  std::memset(padded.get(), type.dtype == hlo::DType::kBool ? 1 : 0xFF, all);
  for_each_run(*to, byte_width(type.dtype), [&](int64_t at, int64_t padded_at, int64_t bytes) {
    std::memcpy(padded.get() + padded_at, source + at, bytes);
  });
  return padded;
}

tape::Datum* with_padding(tape::Datum& datum, const tape::PaddingRef& padding) {
  if (lie_alike(datum.padding, padding)) return &datum;
  const auto found = std::ranges::find_if(
      datum.copies, [&](const tape::DatumRef& copy) { return lie_alike(copy->padding, padding); });
  return found == datum.copies.end() ? nullptr : found->get();
}

tape::DatumRef copy_on_host(pjrt::Device& owner, const tape::Datum& datum, const Rows& rows,
                            const hlo::Type& type, const tape::PaddingRef& padding) {
  const std::span bytes(static_cast<const std::byte*>(rows.get()), padded_type(type, padding).bytes());
  return std::make_shared<tape::Datum>(tape::Datum{.host = hold_on_host(owner, bytes),
                                                   .sharding = datum.sharding,
                                                   .padding = padding,
                                                   .execution = datum.execution,
                                                   .output = datum.output});
}

// One without padding stays, since another library may have its address.
tape::Datum& keep_copy(tape::Datum& datum, tape::DatumRef copy) {
  if (copy->padding)
    std::erase_if(datum.copies, [](const tape::DatumRef& old) { return bool(old->padding); });
  return *datum.copies.emplace_back(std::move(copy));
}

std::shared_ptr<const Completion> Downloads::start(const tape::Datum& datum) {
  if (datum.host) return nullptr;
  const auto [entry, is_new] = copies_.try_emplace(&datum);
  if (is_new) {
    entry->second.push_back(datum.buffer.start_copy_to_host());
    for (size_t i = 0; is_split(datum.sharding) && i < datum.other_buffers.size(); ++i)
      entry->second.push_back(datum.other_buffers[i].start_copy_to_host());
  }
  const auto unfinished = std::ranges::find_if(
      entry->second, [](const pjrt::HostCopy& copy) { return !copy.completion->done(); });
  return unfinished == entry->second.end() ? nullptr : unfinished->completion;
}

Rows Downloads::take(const tape::Datum& datum, const hlo::Type& type) {
  static auto& bytes = metrics::metric("RestagedData");
  if (datum.host) return datum.host->rows();
  std::vector<Rows> shards;
  for (const auto copies = copies_.extract(&datum); const pjrt::HostCopy& copy : copies.mapped()) {
    if (const auto& error = copy.completion->error()) throw Error(*error);
    shards.push_back(copy.rows);
  }
  const hlo::Type stored = padded_type(type, datum.padding);
  bytes.add(static_cast<double>(stored.bytes()));
  return is_split(datum.sharding) ? join_shards(shards, stored, *datum.sharding) : shards.front();
}

}  // namespace lazuli::runtime
