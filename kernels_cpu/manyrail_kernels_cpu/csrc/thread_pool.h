// The thread pool that runs a kernel, and scratch memory.
//
// Kernels are SPMD: every thread calls the kernel and takes its share of each parallel loop. A
// kernel opens no OpenMP region of its own, so a graph's consecutive kernels share one, with a
// barrier between them. Which thread computes an element never changes its bits.
#pragma once

#include <omp.h>

#include <atomic>
#include <new>
#include <thread>
#include <vector>

#include "trace.h"
#include "vec.h"

namespace manyrail {

// Cache-line-aligned scratch memory. It grows on demand and never shrinks.
class Scratch {
 public:
  bool has_capacity(Index bytes) const { return Index(lines_.size()) * kCacheLine >= bytes; }

  // Room for `count` values. Growing discards the contents.
  template <class T>
  T* reserve(Index count) {
    if (!has_capacity(count * sizeof(T)))
      lines_ = std::vector<CacheLine>(ceil_div(count * sizeof(T), kCacheLine));
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(kCacheLine) CacheLine {
    unsigned char bytes[kCacheLine];
  };
  std::vector<CacheLine> lines_;
};

// One thread's handle on the pool: its index, the parallel loops and the barrier.
class ThreadPool {
 public:
  // There are two shared buffers, so that a kernel can keep the first while a part of it,
  // such as a GEMM, uses the second.
  enum ScratchUse { kSharedScratch0, kSharedScratch1 };

  ThreadPool(const ThreadPool&) = delete;  // it counts its thread's barriers

  // Calls `body(pool)` on up to `max_threads` threads of the OpenMP pool, which torch also uses.
  // Returns false if one of them ran out of memory. `traces` is null, or has one for each thread.
  template <class Body>
  static bool run(int max_threads, Body body, Trace* traces = nullptr) {
    SharedState& state = state_of_caller();
    if (!state.start_run(max_threads)) return false;
#pragma omp parallel num_threads(max_threads)
    try {
      const int thread_id = omp_get_thread_num();
      const ThreadPool pool(state, thread_id, omp_get_num_threads(),
                            traces ? traces + thread_id : nullptr);
      pool.trace(Trace::kKernel);
      body(pool);
      pool.trace(Trace::kWait);
    } catch (const std::bad_alloc&) {  // an exception that left the region would abort
      state.failed = true;
    }
    return !state.failed;
  }

  // A pool of the calling thread alone, for a task that runs a whole GEMM itself.
  static ThreadPool single_thread() {
    thread_local SharedState state;
    return ThreadPool(state, 0, 1, nullptr);
  }

  Index num_threads() const { return num_threads_; }

  // Calls `body(first, end)` on this thread's even share of `count` items.
  template <class Body>
  ALWAYS_INLINE void parallel_range(Index count, Body body) const {
    const Range share{count * thread_id_ / num_threads_, count * (thread_id_ + 1) / num_threads_};
    trace(Trace::kShare, count, share);
    body(share.first, share.end);
    trace(Trace::kOutsideLoop);
  }

  // Calls `body(item)` for each item of this thread's even share (static scheduling).
  template <class Body>
  ALWAYS_INLINE void parallel_for(Index count, Body body) const {
    parallel_range(count, [&](Index first, Index end) {
      for (Index item = first; item < end; ++item) body(item);
    });
  }

  // Calls `body(row, columns)` on this thread's even share of a matrix of floats, so that threads
  // share even a single row. Rows are cut only at multiples of `kSpanColumns`.
  template <class Body>
  ALWAYS_INLINE void parallel_for_columns(Index rows, Index width, Body body) const {
    const Index spans_per_row = ceil_div(width, kSpanColumns);
    parallel_range(rows * spans_per_row, [&](Index first, Index end) {
      while (first < end) {
        const Index span = first % spans_per_row;
        const Index end_span = std::min(spans_per_row, span + end - first);
        body(first / spans_per_row,
             Range{span * kSpanColumns, std::min(width, end_span * kSpanColumns)});
        first += end_span - span;
      }
    });
  }

  // Calls `body(first, end)` for chunks of at most `max_chunk` items, on whichever thread is free.
  // Two of these loops must have a barrier between them.
  //
  // Chunks come in batches of one for each thread, and a batch takes half of what is left
  // (factoring). So a ticket's number tells its chunk, and drawing one never has to be retried.
  // Each thread starts with the ticket of its own index.
  template <class Body>
  ALWAYS_INLINE void parallel_range_dynamic(Index count, Index max_chunk, Body body) const {
    const auto chunk_size_at = [&](Index item) {
      return std::min(max_chunk, ceil_div(count - item, 2 * num_threads_));
    };
    Index batch_ticket = 0;  // the batch's first
    Index batch_item = 0;
    Index chunk_size = chunk_size_at(0);
    for (Index ticket = thread_id_;; ticket = next_ticket(ticket)) {
      for (; ticket >= batch_ticket + num_threads_ && batch_item < count;
           batch_ticket += num_threads_) {
        batch_item = std::min(count, batch_item + chunk_size * num_threads_);
        chunk_size = chunk_size_at(batch_item);
      }
      const Index first = batch_item + (ticket - batch_ticket) * chunk_size;
      if (first >= count) break;
      const Range chunk{first, std::min(count, first + chunk_size)};
      trace(Trace::kChunk, count, chunk);
      body(chunk.first, chunk.end);
      if (count <= num_threads_) break;  // the first tickets covered it
    }
    trace(Trace::kOutsideLoop);
  }

  // The same, with a call of `body(item)` for each item.
  template <class Body>
  ALWAYS_INLINE void parallel_for_dynamic(Index count, Index max_chunk, Body body) const {
    parallel_range_dynamic(count, max_chunk, [&](Index first, Index end) {
      for (Index item = first; item < end; ++item) body(item);
    });
  }

  // Returns once every thread has called it.
  //
  // A dissemination barrier: in each round a thread advances its own counter, and waits for those
  // of `kRadix - 1` others, `kRadix` times further away than in the last round. 64 threads take
  // two rounds, and no cache line has two writers.
  __attribute__((noinline)) void barrier() const {  // so that a profile shows the waiting
    trace(Trace::kWait);
    ++num_barriers_;
    if (thread_id_ == 0) tickets_drawn().store(0, std::memory_order_relaxed);
    for (Index stride = 1; stride < num_threads_; stride *= kRadix) {
      state_.progress[thread_id_].value.store(++progress_, std::memory_order_release);
      for (Index spins = 0; !have_peers_arrived(stride); ++spins) {
        spins < kSpinsBeforeYielding ? cpu_relax() : yield_or_throw();
      }
    }
    trace(Trace::kOutsideLoop);
  }

  ALWAYS_INLINE void trace(Trace::Kind kind, Index loop_size = 0, Range items = {}) const {
    if (trace_) trace_->add(kind, loop_size, items);
  }

  // Scratch memory that all threads share. Every thread must call this, with the same `count`.
  template <class T>
  T* shared_scratch(ScratchUse use, Index count) const {
    Scratch& memory = state_.scratch[use];
    if (!memory.has_capacity(count * sizeof(T))) {
      barrier();
      if (thread_id_ == 0) memory.reserve<T>(count);
      barrier();
    }
    return memory.reserve<T>(count);
  }

 private:
  static constexpr int kSpinsBeforeYielding = 1000;
  static constexpr Index kRadix = 8;
  static constexpr Index kSpanColumns = 256;
  static constexpr Index kMaxRoundsPerRun = 1 << 24;

  // Alone on a pair of cache lines, since processors prefetch a line's neighbour.
  struct alignas(2 * kCacheLine) Counter {
    std::atomic<Index> value{0};
  };

  struct SharedState {
    // Dynamic loops use these by turns, so that one can be zeroed before a barrier ends.
    Counter tickets_drawn[2];
    // The barrier rounds that each thread has reached. They only grow, and so need no reset.
    std::vector<Counter> progress;
    Index initial_progress = 0;
    std::atomic<bool> failed{false};
    Scratch scratch[2];

    // Returns false if it runs out of memory.
    bool start_run(Index num_threads) try {
      if (Index(progress.size()) < num_threads) progress = std::vector<Counter>(num_threads);
      initial_progress += kMaxRoundsPerRun;
      tickets_drawn[0].value.store(0, std::memory_order_relaxed);
      failed.store(false, std::memory_order_relaxed);
      return true;
    } catch (const std::bad_alloc&) {
      return false;
    }
  };

  ThreadPool(SharedState& state, Index thread_id, Index num_threads, Trace* trace)
      : state_(state),
        thread_id_(thread_id),
        num_threads_(num_threads),
        trace_(trace),
        progress_(state.initial_progress) {}

  std::atomic<Index>& tickets_drawn() const {
    return state_.tickets_drawn[num_barriers_ % 2].value;
  }

  Index next_ticket(Index last) const {
    if (num_threads_ == 1) return last + 1;
    return num_threads_ + tickets_drawn().fetch_add(1, std::memory_order_relaxed);
  }

  // Reads every peer's counter, even after a late one, so that the cache misses overlap.
  bool have_peers_arrived(Index stride) const {
    bool have_arrived = true;
    const Index reach = std::min(stride * kRadix, num_threads_);
    for (Index distance = stride; distance < reach; distance += stride) {
      const Index peer = thread_id_ - distance + (thread_id_ < distance ? num_threads_ : 0);
      have_arrived &= state_.progress[peer].value.load(std::memory_order_acquire) >= progress_;
    }
    return have_arrived;
  }

  static SharedState& state_of_caller() {
    thread_local SharedState state;
    return state;
  }

  // After a long wait, the awaited thread has been descheduled and may need our core, or has
  // failed.
  __attribute__((noinline)) void yield_or_throw() const {
    if (state_.failed) throw std::bad_alloc();
    std::this_thread::yield();
  }

  static void cpu_relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

  SharedState& state_;
  Index thread_id_;
  Index num_threads_;
  Trace* trace_;  // or null
  mutable Index progress_;
  mutable Index num_barriers_ = 0;
};

}  // namespace manyrail
