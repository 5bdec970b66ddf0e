#include "compile/disk_cache.h"

#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <random>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "base/attempt.h"
#include "base/settings.h"
#include "tape/diagnostics.h"

namespace lazuli::compile {
namespace {

namespace fs = std::filesystem;

// An entry is this, a checksum, and the executable.
constexpr std::string_view kMagic = "lazuli program 1\n";
constexpr size_t kHeaderBytes = kMagic.size() + sizeof(Hash);
constexpr std::string_view kSuffix = ".lazuli";

std::string first_bytes(const fs::path& path, uintmax_t count) {
  std::string bytes(count, '\0');
  std::ifstream file(path, std::ios::binary);
  bytes.resize(file.read(bytes.data(), std::ssize(bytes)).gcount());
  return bytes;
}

using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

// A claim or a partial entry has a word between the key and the suffix, and is locked while its process
// lives.
bool is_abandoned(const fs::path& path) {
  if (!path.stem().has_extension()) return false;
  const File file(std::fopen(path.c_str(), "re"), std::fclose);
  return file && flock(fileno(file.get()), LOCK_SH | LOCK_NB) == 0;
}

// Any plugin may compile for the very processor that it runs on.
std::string processor() {
  std::ifstream info("/proc/cpuinfo");
  std::string text;
  for (std::string line; std::getline(info, line) && !line.empty();) {
    for (const char* field : {"vendor_id", "cpu family", "model", "flags", "Features", "CPU "}) {
      if (line.starts_with(field)) text += line;
    }
  }
  return text;
}

Hash machine_of(pjrt::Client& client, const std::string& library, const std::string& environment) {
  constexpr uintmax_t kLibraryHeader = 4096;  // It has the build's id.
  std::error_code ignored;
  return Hasher()
      .add(LAZULI_VERSION)
      .add(client.platform_version())
      .add(fs::file_size(library, ignored))
      .add(first_bytes(library, kLibraryHeader))
      .add(client.devices().front().kind())
      .add(client.replica_device_ids())
      .add(processor())
      .add(environment)
      .finish();
}

std::string header(const Hash& checksum) {
  return std::string(kMagic).append(reinterpret_cast<const char*>(&checksum), sizeof checksum);
}

}  // namespace

std::shared_ptr<const DiskCache> DiskCache::from_settings(pjrt::Client& client, const std::string& library,
                                                          const std::string& environment) {
  const auto folder = settings::text("XLA_PERSISTENT_CACHE_PATH");
  if (!folder) return nullptr;
  return std::make_shared<const DiskCache>(
      fs::absolute(*folder), settings::flag("XLA_PERSISTENT_CACHE_READ_ONLY"),
      settings::integer("LAZULI_PERSISTENT_CACHE_MB") << 20, machine_of(client, library, environment));
}

DiskCache::DiskCache(fs::path folder, bool is_read_only, int64_t max_bytes, const Hash& machine)
    : folder_(std::move(folder)), is_read_only_(is_read_only), max_bytes_(max_bytes), machine_(machine) {}

fs::path DiskCache::path_of(const Hash& key) const {
  const Hash name = Hasher().add(machine_).add(key).finish();
  return folder_ / fmt::format("{:016x}{:016x}{}", name.high, name.low, kSuffix);
}

Hash DiskCache::checksum(const Hash& key, std::string_view source, std::string_view payload) const {
  return Hasher().add(machine_).add(key).add(source).add(payload).finish();
}

bool DiskCache::has(const Hash& key) const {
  std::error_code ignored;
  return fs::is_regular_file(path_of(key), ignored);
}

std::optional<std::string> DiskCache::read(const Hash& key, std::string_view source) const {
  const fs::path path = path_of(key);
  std::error_code error;
  const uintmax_t size = fs::file_size(path, error);
  if (error || std::cmp_greater(size, max_bytes_)) return std::nullopt;
  const std::string entry = first_bytes(path, size);
  std::string payload = entry.substr(std::min(kHeaderBytes, entry.size()));
  if (!entry.starts_with(header(checksum(key, source, payload)))) return std::nullopt;
  if (!is_read_only_) fs::last_write_time(path, fs::file_time_type::clock::now(), error);
  return payload;
}

DiskCache::Claim::~Claim() {
  if (file_ == nullptr) return;
  std::error_code ignored;
  fs::remove(path_, ignored);
  (void)std::fclose(file_);
}

// A file that is locked, and is removed before it is let go. A process that dies lets go too.
DiskCache::Claim DiskCache::claim(const Hash& key) const {
  constexpr std::chrono::minutes kLongestWait(10);
  constexpr std::chrono::milliseconds kPause(10);
  const fs::path path = fs::path(path_of(key)).replace_extension(fmt::format("claim{}", kSuffix));
  std::error_code ignored;
  if (!is_read_only_) fs::create_directories(folder_, ignored);
  const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
  for (bool is_first = true; !is_read_only_ && std::chrono::steady_clock::now() < deadline;
       is_first = false) {
    if (!is_first && has(key)) break;
    File file(std::fopen(path.c_str(), "ae"), std::fclose);
    if (!file) break;
    if (flock(fileno(file.get()), LOCK_EX | LOCK_NB) == 0) return {path, file.release()};
    if (errno != EWOULDBLOCK) break;
    std::this_thread::sleep_for(kPause);
  }
  return {path, nullptr};
}

// Under another name first, so that no reader meets half an entry.
void DiskCache::write(const Hash& key, std::string_view source, const pjrt::Executable& executable) const {
  if (is_read_only_) return;
  const fs::path path = path_of(key);
  const fs::path partial =
      fs::path(path).replace_extension(fmt::format("{}-{:x}{}", getpid(), std::random_device()(), kSuffix));
  const auto error = error_of([&] {
    const std::string payload = executable.serialize();
    const int64_t bytes = std::ssize(payload) + static_cast<int64_t>(kHeaderBytes);
    require(bytes <= max_bytes_, "a program of {} bytes is more than LAZULI_PERSISTENT_CACHE_MB allows",
            bytes);
    fs::create_directories(folder_);
    make_room(bytes);
    const File lock(std::fopen(partial.c_str(), "we"), std::fclose);
    if (lock) flock(fileno(lock.get()), LOCK_EX);
    std::ofstream file(partial, std::ios::binary);
    file << header(checksum(key, source, payload)) << payload;
    file.close();
    if (!file) fail("{}", std::error_code(errno, std::generic_category()).message());
    // A host that does not see the lock may have removed it, which costs only this entry.
    if (fs::exists(partial)) fs::rename(partial, path);
  });
  if (!error) return;
  std::error_code ignored;
  fs::remove(partial, ignored);
  if (has_warned_.exchange(true)) return;
  tape::diagnostics::post(
      tape::diagnostics::Topic::kWarning,
      fmt::format("The compile cache in {} cannot take new programs: {}", folder_.string(), error->what()));
}

// Removes what killed writers left, and the least recently used entries. Other processes may be doing the
// same.
void DiskCache::make_room(int64_t bytes) const {
  std::vector<std::tuple<fs::file_time_type, int64_t, fs::path>> entries;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
    std::error_code gone;
    const auto size = static_cast<int64_t>(entry.file_size(gone));
    if (gone || entry.path().extension() != kSuffix) continue;
    if (is_abandoned(entry.path()) && fs::remove(entry.path(), gone)) continue;
    entries.emplace_back(entry.last_write_time(gone), size, entry.path());
    bytes += size;
  }
  std::ranges::sort(entries);
  for (const auto& [time, size, path] : entries) {
    if (bytes <= max_bytes_) return;
    fs::remove(path);
    bytes -= size;
  }
}

}  // namespace lazuli::compile
