// Memory for the small objects that each recorded operator makes. They are freed by the thousand at a flush,
// which overflows the C library's quick lists.
#pragma once

#include <cstddef>
#include <new>
#include <utility>

namespace lazuli {

// A block may be given back on any thread.
template <size_t kBytes>
class FreeList {
 public:
  static void* take() {
    Blocks& own = blocks();
    if (own.first == nullptr) return ::operator new(kBytes);
    ++own.room;
    return std::exchange(own.first, own.first->next);
  }

  static void give(void* block) {
    Blocks& own = blocks();
    if (own.room == 0) return ::operator delete(block);
    --own.room;
    own.first = new (block) Link{own.first};
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr size_t kMostKept = 0;
#else
  static constexpr size_t kMostKept = size_t{1} << 14;
#endif

  struct Link {
    Link* next;
  };

  // It has no destructor, since other destructors may still give blocks back as the thread ends.
  struct Blocks {
    Link* first = nullptr;
    size_t room = 0;
    bool is_open = false;
  };

  struct Closer {
    Blocks& own;

    ~Closer() {
      while (own.first != nullptr) ::operator delete(std::exchange(own.first, own.first->next));
      own.room = 0;
    }
  };

  static Blocks& blocks() {
    thread_local constinit Blocks own;
    if (!own.is_open) [[unlikely]] {
      thread_local const Closer closer{own};
      own = {.room = kMostKept, .is_open = true};
    }
    return own;
  }
};

// For `std::allocate_shared`.
template <typename T>
struct FromFreeList {
  using value_type = T;

  FromFreeList() = default;
  template <typename Other>
  explicit FromFreeList(FromFreeList<Other> /*other*/) {}

  T* allocate(size_t /*one*/) { return static_cast<T*>(FreeList<sizeof(T)>::take()); }
  void deallocate(T* object, size_t /*one*/) { FreeList<sizeof(T)>::give(object); }
  bool operator==(const FromFreeList&) const = default;
};

}  // namespace lazuli
