// A map from fingerprints that forgets its least recently used entry when full. Callers lock.
#pragma once

#include <cstddef>
#include <list>
#include <unordered_map>
#include <utility>

#include "base/hash.h"

namespace lazuli {

template <typename T>
class LruCache {
 public:
  explicit LruCache(size_t capacity) : capacity_(capacity) {}

  // The pointer lasts until the next insertion or erasure.
  const T* find(const Hash& key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return &found->second->second;
  }

  void insert(const Hash& key, T value) {
    erase(key);
    entries_.emplace_front(key, std::move(value));
    index_.emplace(key, entries_.begin());
    if (entries_.size() > capacity_) erase(entries_.back().first);
  }

  void erase(Hash key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return;
    entries_.erase(found->second);
    index_.erase(found);
  }

  size_t size() const { return entries_.size(); }

 private:
  using Entries = std::list<std::pair<Hash, T>>;

  size_t capacity_;
  Entries entries_;
  std::unordered_map<Hash, typename Entries::iterator, HashOfHash> index_;
};

}  // namespace lazuli
