#include "backends/cpu/kernels/scratch.h"

#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "base/process.h"

namespace lazuli::cpu {
namespace {

constexpr size_t kFloatsInLine = 16, kFloatsKeptForEachCore = size_t{2} << 20;

class Spares {
 public:
  // The smallest that is large enough, or else a new one in place of the largest.
  std::vector<float> take(size_t count) {
    std::unique_lock lock(mutex_);
    std::vector<float> found;
    if (!by_size_.empty()) {
      const auto fitting = by_size_.lower_bound(count);
      found = std::move(by_size_.extract(fitting != by_size_.end() ? fitting : std::prev(fitting)).mapped());
      kept_ -= found.size();
    }
    lock.unlock();
    return found.size() >= count ? std::move(found) : std::vector<float>(count);
  }

  void keep(std::vector<float> floats) {
    const std::scoped_lock lock(mutex_);
    if (floats.empty() || kept_ + floats.size() > most_) return;
    const size_t size = floats.size();
    kept_ += size;
    by_size_.emplace(size, std::move(floats));
  }

 private:
  const size_t most_ = kFloatsKeptForEachCore * process::cores();
  std::mutex mutex_;
  std::multimap<size_t, std::vector<float>> by_size_;
  size_t kept_ = 0;
};

Spares& spares() {
  static auto& instance = *new Spares;
  return instance;
}

}  // namespace

Scratch::~Scratch() { spares().keep(std::move(floats_)); }

float* Scratch::room_for(int64_t count) {
  if (floats_.size() < count + kFloatsInLine) floats_ = spares().take(count + kFloatsInLine);
  void* start = floats_.data();
  size_t room = floats_.size() * sizeof(float);
  return static_cast<float*>(std::align(kFloatsInLine * sizeof(float), count * sizeof(float), start, room));
}

}  // namespace lazuli::cpu
