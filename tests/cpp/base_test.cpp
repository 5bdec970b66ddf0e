#include <cstdlib>
#include <memory>
#include <thread>
#include <unordered_set>
#include <vector>

#include "base/completion.h"
#include "base/free_list.h"
#include "base/hash.h"
#include "base/lru_cache.h"
#include "base/metrics.h"
#include "base/settings.h"
#include "support.h"

namespace lazuli {
namespace {

Hash key(uint64_t number) { return Hasher().add(number).finish(); }

TEST(FreeList, KeepsLiveObjectsApartWhicheverThreadFreesThem) {
  std::vector<std::shared_ptr<int>> held;
  const auto fill = [&] {
    held.clear();
    for (int i = 0; i < 20'000; ++i) held.push_back(std::allocate_shared<int>(FromFreeList<int>(), i));
  };
  for (int round = 0; round < 2; ++round) {
    std::thread(fill).join();
    fill();
  }
  for (int i = 0; i < std::ssize(held); ++i) ASSERT_EQ(*held[i], i);
}

TEST(Hash, DependsOnOrderAndOnWhereListsEnd) {
  using List = std::vector<int64_t>;
  EXPECT_EQ(Hasher().add(1).add(2).finish(), Hasher().add(1).add(2).finish());
  EXPECT_NE(Hasher().add(1).add(2).finish(), Hasher().add(2).add(1).finish());
  EXPECT_NE(Hasher().add(List{1, 2}).add(List{3}).finish(), Hasher().add(List{1}).add(List{2, 3}).finish());
  EXPECT_NE(Hasher().add("ab").add("c").finish(), Hasher().add("a").add("bc").finish());
  EXPECT_NE(Hasher().add(0).finish(), Hasher().add(0).add(0).finish());
}

TEST(Hash, SmallPairsDoNotCollide) {
  std::unordered_set<Hash, HashOfHash> seen;
  for (uint64_t i = 0; i < 10000; ++i) seen.insert(Hasher().add(i / 100).add(i % 100).finish());
  EXPECT_EQ(seen.size(), 10000U);
}

TEST(LruCache, ForgetsTheLeastRecentlyUsed) {
  LruCache<int> cache(2);
  cache.insert(key(1), 10);
  cache.insert(key(2), 20);
  EXPECT_EQ(*cache.find(key(1)), 10);
  cache.insert(key(3), 30);
  EXPECT_EQ(cache.find(key(2)), nullptr);
  cache.insert(key(1), 11);
  EXPECT_EQ(*cache.find(key(1)), 11);
  EXPECT_EQ(cache.size(), 2U);
}

TEST(Settings, RefuseBadValuesAndTakeEmptyOnesAsUnset) {
  constexpr const char* kName = "LAZULI_PERSISTENT_CACHE_MB";
  setenv(kName, " 7 ", 1);
  EXPECT_EQ(settings::integer(kName), 7);
  for (const char* bad : {"0", "7x", "99999999999999999999"}) {
    setenv(kName, bad, 1);
    EXPECT_EQ(error_kind_of([&] { settings::integer(kName); }), ErrorKind::kValue);
  }
  setenv(kName, "", 1);
  EXPECT_EQ(settings::integer(kName), 2048);
}

TEST(Settings, AreReadOnlyAsTheTableHasThem) {
  EXPECT_EQ(error_kind_of([] { settings::flag("LAZULI_PERSISTENT_CACHE_MB"); }), ErrorKind::kRuntime);
  EXPECT_EQ(error_kind_of([] { settings::is_set("LAZULI_NO_SUCH_SETTING"); }), ErrorKind::kRuntime);
}

TEST(Completion, HandsAnErrorFromOneThreadToAnother) {
  Completion completion;
  EXPECT_FALSE(completion.done());
  const std::jthread worker([&] { completion.finish(Error(ErrorKind::kIndex, "out of range")); });
  completion.wait();
  EXPECT_EQ(completion.error().value().kind(), ErrorKind::kIndex);
}

TEST(Metrics, CountFromSeveralThreadsAndClear) {
  {
    std::vector<std::jthread> threads(4);
    for (std::jthread& thread : threads) thread = std::jthread([] { metrics::counter("test").add(5); });
  }
  EXPECT_EQ(metrics::counter_values().at("test"), 20);
  metrics::clear_counters();
  EXPECT_FALSE(metrics::counter_values().contains("test"));
}

TEST(Metrics, ASampleCanBeAmendedUntilItIsCleared) {
  metrics::Metric metric;
  const int64_t sample = metric.add(1);
  metric.amend(sample, 2);
  EXPECT_EQ(metric.summary().total, 3);
  metric.clear();
  metric.amend(sample, 2);
  EXPECT_EQ(metric.summary().total, 0);
}

}  // namespace
}  // namespace lazuli
