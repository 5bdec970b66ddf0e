#include "runtime/transfer.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "base/metrics.h"
#include "base/timeline.h"

namespace lazuli::runtime {
namespace {

using hlo::Dims;

PJRT_Buffer_Type pjrt_type(hlo::DType dtype) {
  switch (dtype) {
    using enum hlo::DType;
      // clang-format off
    case kBool: return PJRT_Buffer_Type_PRED;
    case kUInt8: return PJRT_Buffer_Type_U8;
    case kUInt16: return PJRT_Buffer_Type_U16;
    case kUInt32: return PJRT_Buffer_Type_U32;
    case kUInt64: return PJRT_Buffer_Type_U64;
    case kInt8: return PJRT_Buffer_Type_S8;
    case kInt16: return PJRT_Buffer_Type_S16;
    case kInt32: return PJRT_Buffer_Type_S32;
    case kInt64: return PJRT_Buffer_Type_S64;
    case kFloat8E4M3FN: return PJRT_Buffer_Type_F8E4M3FN;
    case kFloat8E5M2: return PJRT_Buffer_Type_F8E5M2;
    case kFloat8E4M3FNUZ: return PJRT_Buffer_Type_F8E4M3FNUZ;
    case kFloat8E5M2FNUZ: return PJRT_Buffer_Type_F8E5M2FNUZ;
    case kFloat8E8M0FNU: return PJRT_Buffer_Type_F8E8M0FNU;
    case kFloat16: return PJRT_Buffer_Type_F16;
    case kBFloat16: return PJRT_Buffer_Type_BF16;
    case kFloat32: return PJRT_Buffer_Type_F32;
    case kFloat64: return PJRT_Buffer_Type_F64;
    case kComplex64: return PJRT_Buffer_Type_C64;
    case kComplex128: return PJRT_Buffer_Type_C128;
      // clang-format on
  }
  return PJRT_Buffer_Type_INVALID;
}

std::shared_ptr<std::byte[]> zeros(int64_t bytes) { return std::make_shared<std::byte[]>(bytes); }

class HeldBytes final : public tape::HostArray {
 public:
  HeldBytes(pjrt::Device& owner, std::span<const std::byte> rows)
      : tape::HostArray(owner, std::ssize(rows)),
        rows_(std::make_shared<const std::vector<std::byte>>(rows.begin(), rows.end())) {}

  Rows rows() const override { return {rows_, rows_->data()}; }
  bool owns_memory() const override { return false; }

 private:
  std::shared_ptr<const std::vector<std::byte>> rows_;
};

// Calls `copy(offset in the whole, offset in the shard, bytes)` for each row of a device's tile.
void for_each_row(const hlo::Type& type, const hlo::Sharding& sharding, int64_t device,
                  const std::function<void(int64_t, int64_t, int64_t)>& copy) {
  const Dims shard = sharding.shard_dims(type.dims), tile = sharding.tile_of(device);
  // Dimensions after the last split one are copied as one run.
  size_t rank = shard.size();
  int64_t unit = byte_width(type.dtype);
  for (; rank > 0 && sharding.tiles()[rank - 1] == 1; --rank) unit *= shard[rank - 1];
  if (rank == 0) return copy(0, 0, unit);
  const std::function<void(size_t, int64_t, int64_t)> visit = [&](size_t dim, int64_t in_whole,
                                                                  int64_t in_shard) {
    const int64_t start = tile[dim] * shard[dim], count = std::min(shard[dim], type.dims[dim] - start);
    in_whole = in_whole * type.dims[dim] + start;
    in_shard *= shard[dim];
    if (dim + 1 == rank && count > 0) return copy(in_whole * unit, in_shard * unit, count * unit);
    for (int64_t i = 0; i < count; ++i) visit(dim + 1, in_whole + i, in_shard + i);
  };
  visit(0, 0, 0);
}

// One sample stands for a tensor, however many devices get a part of it.
class CountedUpload {
 public:
  explicit CountedUpload(int64_t bytes) : bytes_(bytes) {}
  CountedUpload(const CountedUpload&) = delete;
  CountedUpload& operator=(const CountedUpload&) = delete;
  ~CountedUpload() {
    static auto& time = metrics::metric("TransferToDeviceTime");
    static auto& bytes = metrics::metric("OutboundData");
    time.add(stopwatch_.nanoseconds());
    bytes.add(static_cast<double>(bytes_));
  }

 private:
  int64_t bytes_;
  metrics::Stopwatch stopwatch_;
  timeline::Span span_{"TransferToDevice"};
};

pjrt::Buffer copy_to(pjrt::Device& device, const void* rows, const hlo::Type& type) {
  return device.upload({static_cast<const std::byte*>(rows), static_cast<size_t>(type.bytes())},
                       pjrt_type(type.dtype), type.dims);
}

// Those of this process's devices. Padding is zero.
std::vector<Rows> split_into_shards(const void* whole, const hlo::Type& type, const hlo::Sharding& sharding,
                                    const Fleet& fleet) {
  std::map<Dims, Rows> by_tile;
  std::vector<Rows> shards;
  for (int64_t device = fleet.first; device < fleet.first + fleet.own_count(); ++device) {
    const auto [entry, is_new] = by_tile.try_emplace(sharding.tile_of(device));
    if (is_new) {
      const auto shard = zeros(hlo::Type{type.dtype, sharding.shard_dims(type.dims)}.bytes());
      for_each_row(type, sharding, device, [&](int64_t from, int64_t to, int64_t bytes) {
        std::memcpy(shard.get() + to, static_cast<const std::byte*>(whole) + from, bytes);
      });
      entry->second = shard;
    }
    shards.push_back(entry->second);
  }
  return shards;
}

}  // namespace

pjrt::Buffer upload(pjrt::Device& device, const void* rows, const hlo::Type& type) {
  const CountedUpload counted(type.bytes());
  return copy_to(device, rows, type);
}

tape::DatumRef borrow_memory(pjrt::Device& device, Rows rows, const hlo::Type& type) {
  return std::make_shared<tape::Datum>(
      tape::Datum{.buffer = device.view(std::move(rows), type.bytes(), pjrt_type(type.dtype), type.dims),
                  .is_borrowed = true});
}

std::shared_ptr<const tape::HostArray> hold_on_host(pjrt::Device& owner, std::span<const std::byte> rows) {
  return std::make_shared<const HeldBytes>(owner, rows);
}

void place_shards(tape::Datum& datum, std::span<const Rows> shards, const hlo::Type& type,
                  const Fleet& fleet) {
  const std::vector<pjrt::Device*>& devices = fleet.own;
  const hlo::Type shard = shard_type(type, datum.sharding);
  const CountedUpload counted(shard.bytes() * std::ssize(devices));
  std::vector<pjrt::Buffer> buffers;
  buffers.reserve(devices.size());
  for (size_t i = 0; i < devices.size(); ++i) buffers.push_back(copy_to(*devices[i], shards[i].get(), shard));
  datum.buffer = std::move(buffers.front());
  buffers.erase(buffers.begin());
  datum.other_buffers = std::move(buffers);
  datum.host.reset();
}

void place(tape::Datum& datum, const hlo::Type& type, const Fleet& fleet) {
  const std::vector<pjrt::Device*>& devices = fleet.own;
  if (!datum.host) {
    // It was made before SPMD began.
    for (size_t i = datum.other_buffers.size() + 1; i < devices.size(); ++i)
      datum.other_buffers.push_back(datum.buffer.copy_to(*devices[i]));
    return;
  }
  const bool may_adopt = fleet.size == 1 && fleet.shares_host_memory && datum.host.use_count() == 1 &&
                         datum.host->owns_memory() && type.bytes() != 0;
  const Rows rows = datum.host->rows();
  if (may_adopt) {
    datum.host.reset();
    datum.buffer = devices[0]->adopt(rows, type.bytes(), pjrt_type(type.dtype), type.dims);
    return;
  }
  const bool is_tiled = is_split(datum.sharding) && !datum.sharding->is_manual();
  place_shards(datum,
               is_tiled ? split_into_shards(rows.get(), type, *datum.sharding, fleet)
                        : std::vector(devices.size(), rows),
               type, fleet);
}

Rows download(const pjrt::Buffer& buffer) {
  const auto ready = buffer.ready();
  ready->wait();
  if (const auto& error = ready->error()) throw Error(*error);
  return buffer.contents();
}

Rows join_shards(std::span<const Rows> shards, const hlo::Type& type, const hlo::Sharding& sharding) {
  const auto whole = zeros(type.bytes());
  for (int64_t position = 0; position < std::ssize(shards); position += sharding.copies()) {
    const int64_t device = sharding.devices()[position];
    for_each_row(type, sharding, device, [&](int64_t to, int64_t from, int64_t bytes) {
      std::memcpy(whole.get() + to, static_cast<const std::byte*>(shards[device].get()) + from, bytes);
    });
  }
  return whole;
}

}  // namespace lazuli::runtime
