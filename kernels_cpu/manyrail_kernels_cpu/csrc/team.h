// The threads that run a kernel. Every one of them calls it, and takes its share of the work.
//
// A kernel opens no parallel region of its own, so a recorded step runs in a single one, with a
// barrier of some 100 ns between kernels. Which thread computes an element never changes its bits.
#pragma once

#include <omp.h>

#include <atomic>
#include <new>
#include <thread>
#include <vector>

#include "vec.h"

namespace manyrail {

// Aligned memory that grows, but is not given back while its thread lives.
class Scratch {
 public:
  bool holds(Index bytes) const { return Index(lines_.size()) * kCacheLine >= bytes; }

  template <class T>
  T* take(Index count) {
    if (!holds(count * sizeof(T)))
      lines_ = std::vector<Line>(ceil_div(count * sizeof(T), kCacheLine));
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(kCacheLine) Line {
    unsigned char bytes[kCacheLine];
  };
  std::vector<Line> lines_;
};

class Team {
 public:
  // Shared memory comes in two kinds, so that a kernel can keep its own while it calls a layer.
  enum Use { kForKernel, kForLayer };

  // Calls `body(team)` on each of at most that many threads, from the pool that torch also uses.
  // Returns false if one of them ran out of memory.
  template <class Body>
  static bool run(int threads, Body body) {
    Common& common = callers_common();
    common.next.store(0, std::memory_order_relaxed);
#pragma omp parallel num_threads(threads)
    try {
      body(Team(common, omp_get_thread_num(), omp_get_num_threads()));
    } catch (const std::bad_alloc&) {  // leaving the region, it would end the process
      common.abandoned = true;
    }
    if (!common.abandoned) return true;
    common.arrived = 0, common.abandoned = false;
    return false;
  }

  // This thread as a team of one, for a task that calls a kernel.
  static Team alone() {
    thread_local Common common;
    common.next.store(0, std::memory_order_relaxed);
    return Team(common, 0, 1);
  }

  Index size() const { return size_; }

  // Calls `body(first, end)` on this thread's even share of `count` items.
  template <class Body>
  ALWAYS_INLINE void split(Index count, Body body) const {
    body(count * rank_ / size_, count * (rank_ + 1) / size_);
  }

  template <class Body>
  ALWAYS_INLINE void each(Index count, Body body) const {
    split(count, [&](Index first, Index end) {
      for (Index item = first; item < end; ++item) body(item);
    });
  }

  // Hands items to whichever thread is free, in shrinking runs of at most `longest`. The team must
  // wait before it deals again.
  template <class Body>
  ALWAYS_INLINE void deal(Index count, Index longest, Body body) const {
    for (Index first = common_.next.load(std::memory_order_relaxed); first < count;) {
      const Index end = first + std::min(longest, ceil_div(count - first, 2 * size_));
      if (!common_.next.compare_exchange_weak(first, end, std::memory_order_relaxed)) continue;
      for (; first < end; ++first) body(first);
    }
  }

  // Returns once every thread has called it.
  void wait() const {
    const unsigned round = common_.round.load(std::memory_order_relaxed);
    if (common_.arrived.fetch_add(1, std::memory_order_acq_rel) == size_ - 1) {
      common_.arrived.store(0, std::memory_order_relaxed);
      common_.next.store(0, std::memory_order_relaxed);
      return common_.round.store(round + 1, std::memory_order_release);
    }
    for (Index spins = 0; common_.round.load(std::memory_order_acquire) == round; ++spins) {
      spins < kSpinsBeforeYielding ? relax() : give_way();
    }
  }

  // The same memory for every thread. All must ask, and for the same amount.
  template <class T>
  T* shared(Use use, Index count) const {
    Scratch& memory = common_.scratch[use];
    if (!memory.holds(count * sizeof(T))) {
      wait();
      if (rank_ == 0) memory.take<T>(count);
      wait();
    }
    return memory.take<T>(count);
  }

 private:
  static constexpr int kSpinsBeforeYielding = 1000;

  struct Common {
    alignas(kCacheLine) std::atomic<Index> arrived{0};
    std::atomic<unsigned> round{0};
    std::atomic<bool> abandoned{false};
    alignas(kCacheLine) std::atomic<Index> next{0};
    alignas(kCacheLine) Scratch scratch[2];
  };

  Team(Common& common, Index rank, Index size) : common_(common), rank_(rank), size_(size) {}

  static Common& callers_common() {
    thread_local Common common;
    return common;
  }

  // A thread that is this late has lost its core, and may be waiting for ours; or it has given up.
  __attribute__((noinline)) void give_way() const {
    if (common_.abandoned) throw std::bad_alloc();
    std::this_thread::yield();
  }

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

  Common& common_;
  Index rank_, size_;
};

}  // namespace manyrail
