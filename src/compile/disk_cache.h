// Compiled programs in a directory that processes share, one file each. An entry counts only if it was made
// from the very same text, by the same versions, for the same hardware, and is whole.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "base/hash.h"
#include "pjrt/client.h"

namespace lazuli::compile {

class DiskCache {
 public:
  class Claim {
   public:
    Claim(std::filesystem::path path, std::FILE* file) : path_(std::move(path)), file_(file) {}
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;
    ~Claim();

   private:
    std::filesystem::path path_;
    std::FILE* file_;
  };

  // Null unless XLA_PERSISTENT_CACHE_PATH is set.
  static std::shared_ptr<const DiskCache> from_settings(pjrt::Client& client, const std::string& library,
                                                        const std::string& environment);

  DiskCache(std::filesystem::path folder, bool is_read_only, int64_t max_bytes, const Hash& machine);

  // None of these throws. A failure to write is a warning, once.
  bool has(const Hash& key) const;
  std::optional<std::string> read(const Hash& key, std::string_view source) const;
  void write(const Hash& key, std::string_view source, const pjrt::Executable& executable) const;

  // Waits while another process has claimed the entry, and is compiling it. Others wait for this one in turn.
  Claim claim(const Hash& key) const;

 private:
  std::filesystem::path path_of(const Hash& key) const;
  Hash checksum(const Hash& key, std::string_view source, std::string_view payload) const;
  void make_room(int64_t bytes) const;

  std::filesystem::path folder_;
  bool is_read_only_;
  int64_t max_bytes_;
  Hash machine_;
  mutable std::atomic<bool> has_warned_ = false;
};

}  // namespace lazuli::compile
