// Matmuls of a few rows, which cost what reading the weights does. Each task reads one stretch of memory.
#include <algorithm>

#include "backends/cpu/kernels/huge_pages.h"
#include "backends/cpu/kernels/routines.h"
#include "backends/cpu/kernels/streams.h"

namespace lazuli::cpu {
namespace {

using streaming::kBand;
using streaming::kStrip;
using streaming::Scaling;

// In weights. A task starts slowly, so there are more tasks than threads only where they are long.
constexpr int64_t kSmallestTask = int64_t{1} << 15, kLongTask = int64_t{1} << 21;
constexpr int64_t kMostSumsOfTask = int64_t{1} << 16;
// Over so many products of int8, a sum in float32 is exact.
constexpr int64_t kExactDepth = 1024;

void add(const float* terms, int64_t count, float* __restrict totals) {
  for (int64_t i = 0; i < count; ++i) totals[i] += terms[i];
}

void add_integers(const float* terms, int64_t count, uint32_t* totals) {
  for (int64_t i = 0; i < count; ++i) totals[i] += static_cast<int32_t>(terms[i]);
}

class Product {
 public:
  explicit Product(const Call& call)
      : call_(call),
        x_(call.operands[0]),
        values_(call.operands[1]),
        result_(call.results[0]),
        rows_(x_.type.dims[0]),
        depth_(x_.type.dims[1]),
        columns_(result_.type.dims[1]),
        is_transposed_(call.numbers[0] != 0),
        scaling_(static_cast<Scaling>(call.numbers[1])),
        group_(call.numbers[2]),
        loops_(streaming_loops(call.numbers[3] != 0)) {
    size_t next = 2;
    if (scaling_ != Scaling::kNone) scales_ = &call.operands[next++];
    if (scaling_ == Scaling::kZeroPoint || scaling_ == Scaling::kOffset) zeros_ = &call.operands[next++];
    if (next < call.operands.size()) bias_ = numbers_of(call.operands[next]);
  }

  void run() const {
    const int64_t size = depth_ * columns_, threads = call_.pool.threads();
    const int64_t tasks = size < threads * kLongTask ? std::clamp<int64_t>(size / kSmallestTask, 1, threads)
                                                     : size / (threads * kLongTask) * threads;
    const int64_t length = part_length(tasks), parts = divide_up(depth_, length);
    parts > 1 || is_exact() ? run_in_parts(length, parts, divide_up(tasks, parts)) : run_whole(tasks);
  }

 private:
  bool is_exact() const { return result_.type.dtype == hlo::DType::kInt32; }
  bool is_int4() const { return scaling_ == Scaling::kPaired; }
  int64_t strips() const { return divide_up(columns_, kStrip); }
  int64_t room_rows() const { return divide_up(rows_, kBand) * kBand; }

  // Weights that lie row after row are cut between rows, as long as the partial sums are few beside them.
  int64_t part_length(int64_t tasks) const {
    if (is_exact()) return kExactDepth;
    if (is_transposed_ || is_int4()) return depth_;
    const int64_t unit = scaling_ == Scaling::kNone ? kStrip : group_;
    const int64_t parts =
        std::clamp<int64_t>(depth_ / (32 * rows_), 1, std::min(tasks, call_.pool.threads()));
    return divide_up(divide_up(depth_, parts), unit) * unit;
  }

  streaming::Weights weights(int64_t first, int64_t length) const {
    const int64_t stride = values_.type.dims.back();
    streaming::Weights part{numbers_of(values_, is_transposed_ ? first : first * stride),
                            length,
                            columns_,
                            stride,
                            is_transposed_,
                            scaling_,
                            group_};
    if (scales_ != nullptr) part.scales = numbers_of(*scales_, first / group_ * columns_);
    if (zeros_ != nullptr) part.zeros = numbers_of(*zeros_, first / group_ * columns_);
    return part;
  }

  // The sums are for the columns from `first` on.
  void multiply(int64_t first_term, int64_t length, int64_t first, int64_t end, float* sums,
                int64_t stride) const {
    thread_local Scratch scratch;
    float* const packed = scratch.room_for(packed_size(rows_, length));
    loops_.pack(numbers_of(x_, first_term), rows_, length, depth_, packed);
    loops_.multiply(packed, rows_, weights(first_term, length), first, end, sums, stride);
  }

  void finish(float* sums, int64_t row, int64_t first, int64_t count) const {
    std::byte* const place = result_.data + (row * columns_ + first) * byte_width(result_.type.dtype);
    loops_.finish(sums, count, bias_, first, place, numbers_of(result_).format);
  }

  void run_whole(int64_t tasks) const {
    tasks = std::min(strips(), divide_up(divide_up(room_rows() * columns_, kMostSumsOfTask), tasks) * tasks);
    call_.pool.run_briefly(tasks, [&](int64_t index) {
      thread_local Scratch scratch;
      const Share share(strips(), tasks, index);
      const int64_t first = share.first * kStrip, width = std::min(share.size * kStrip, columns_ - first),
                    stride = sums_stride(width);
      float* const sums = scratch.room_for(room_rows() * stride);
      multiply(0, depth_, first, first + width, sums, stride);
      for (int64_t row = 0; row < rows_; ++row) finish(sums + row * stride, row, first, width);
    });
  }

  void run_in_parts(int64_t length, int64_t parts, int64_t across) const {
    thread_local Scratch scratch;
    const int64_t stride = sums_stride(columns_), size = room_rows() * stride;
    float* const sums = scratch.room_for(parts * size);
    across = std::min(across, strips());
    call_.pool.run_briefly(parts * across, [&](int64_t index) {
      const Share share(strips(), across, index % across);
      const int64_t part = index / across, first = share.first * kStrip;
      multiply(part * length, std::min(length, depth_ - part * length), first,
               std::min(first + share.size * kStrip, columns_), sums + part * size + first, stride);
    });
    const int64_t tasks = std::clamp<int64_t>(parts * rows_ * columns_ / kSmallestTask, 1,
                                              std::min(rows_, call_.pool.threads()));
    call_.pool.run_briefly(tasks, [&](int64_t index) {
      const Share share(rows_, tasks, index);
      for (int64_t row = share.first; row < share.first + share.size; ++row) {
        float* const own = sums + row * stride;
        if (is_exact()) {
          auto* const totals = reinterpret_cast<uint32_t*>(result_.data) + row * columns_;
          std::fill_n(totals, columns_, 0);
          for (int64_t part = 0; part < parts; ++part)
            vectorized([&] { add_integers(own + part * size, columns_, totals); });
          continue;
        }
        for (int64_t part = 1; part < parts; ++part)
          vectorized([&] { add(own + part * size, columns_, own); });
        finish(own, row, 0, columns_);
      }
    });
  }

  const Call& call_;
  const Array &x_, &values_, &result_;
  const Array *scales_ = nullptr, *zeros_ = nullptr;
  streaming::Numbers bias_;
  int64_t rows_, depth_, columns_;
  bool is_transposed_;
  Scaling scaling_;
  int64_t group_;
  const streaming::Loops& loops_;
};

}  // namespace

void few_rows_matmul(const Call& call) {
  note_streamed(call.operands[1].bytes());
  Product(call).run();
}

}  // namespace lazuli::cpu
