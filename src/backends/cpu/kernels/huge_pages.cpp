#include "backends/cpu/kernels/huge_pages.h"

#include <sys/mman.h>

#include <cstdint>
#include <fstream>
#include <mutex>
#include <string>
#include <unordered_map>

namespace lazuli::cpu {
namespace {

constexpr size_t kSmallestArray = size_t{64} << 10, kHugePage = size_t{2} << 20,
                 kMostArrays = size_t{1} << 14;
// Moving costs as much as some ten readings. It is tried again now and then, as another array may have the
// address.
constexpr uint32_t kFirstMove = 16, kBetweenMoves = 4096;
// MADV_COLLAPSE, which the C library may not name. Linux before 6.1 refuses it.
constexpr int kCollapse = 25;

// That advice would disregard the system's setting.
bool are_allowed() {
  std::string setting;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), setting);
  return !setting.empty() && setting.find("[never]") == std::string::npos;
}

uint32_t count_reading(const void* array) {
  static auto& mutex = *new std::mutex;
  static auto& readings = *new std::unordered_map<const void*, uint32_t>;
  const std::scoped_lock lock(mutex);
  if (readings.size() > kMostArrays) readings.clear();
  return ++readings[array];
}

}  // namespace

void note_streamed(std::span<const std::byte> array) {
  static const bool may_move = are_allowed();
  if (!may_move || array.size() < kSmallestArray || count_reading(array.data()) % kBetweenMoves != kFirstMove)
    return;
  // The pages at the ends hold other memory too, whose contents stay. One that is not wholly mapped is
  // refused alone.
  const auto start = reinterpret_cast<uintptr_t>(array.data());
  for (uintptr_t page = start / kHugePage * kHugePage; page < start + array.size(); page += kHugePage)
    madvise(reinterpret_cast<void*>(page), kHugePage, kCollapse);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace lazuli::cpu
