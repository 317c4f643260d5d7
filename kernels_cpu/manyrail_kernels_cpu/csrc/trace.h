// A record of what each thread of a pool did, from which benchmarks/cores models other machines.
#pragma once

#include <time.h>

#include <vector>

#include "vec.h"

namespace manyrail {

// One thread's events. Each lasts until the next. Mirrored in benchmarks/cores/trace.py.
struct alignas(kCacheLine) Trace {
  enum Kind : Index {
    kKernel,       // the start of a kernel; otherwise like kOutsideLoop
    kOutsideLoop,  // work that every thread repeats
    kShare,        // this thread's share of a static loop
    kChunk,        // one chunk of a dynamic loop
    kWait,         // a barrier, or the end of the parallel region
  };

  struct Event {
    Kind kind;
    Index loop_size;
    Range items;
    Index cpu_nanoseconds;  // the thread's own clock, as there may be more threads than cores
  };

  std::vector<Event> events;

  __attribute__((noinline, cold)) void add(Kind kind, Index loop_size, Range items) {
    timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    events.push_back({kind, loop_size, items, now.tv_sec * Index(1'000'000'000) + now.tv_nsec});
  }
};

}  // namespace manyrail
