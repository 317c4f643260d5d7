// Has the operating system commit a cache's memory before a step needs it.
#include "kernels.h"

namespace manyrail {

// Faults in the blocks of `slots`, a layer on each thread. Left to the kernels, one thread would
// zero each layer's huge page while all the others waited.
bool touch_blocks(const ThreadPool& pool, char* cache, Index layers, Index num_blocks,
                  Index block_bytes, Index block_size, const int32_t* slots, Index tokens) {
  pool.parallel_for_dynamic(layers, 1, [&](Index layer) {
    for (Index token = 0; token < tokens; ++token) {
      if (slots[token] < 0 || slots[token] % block_size) continue;
      char* block = cache + (layer * num_blocks + slots[token] / block_size) * block_bytes;
      __atomic_fetch_or(block + block_bytes - 1, 0, __ATOMIC_RELAXED);  // a write that keeps it
    }
  });
  return true;
}

}  // namespace manyrail
