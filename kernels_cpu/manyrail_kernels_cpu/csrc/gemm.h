// The loops around a GEMM's microkernel: how the work is split among threads, caches and tiles.
//
// Threads split M (rows) and N (columns), never K (depth). K is cut into slabs at fixed positions,
// and each output adds its slabs in order, so neither the threads nor the batch can change a bit.
#pragma once

#include "layer.h"

namespace manyrail {

// A GEMM's input in the form that its microkernel reads: [slab][row][Stride items].
template <class Item, Index SlabDepth, Index Stride>
class PackedInputs {
 public:
  static constexpr Index kStride = Stride;
  static constexpr Index kRowBytes = Stride * sizeof(Item);

  // Calls `convert(floats, count, items)` for each slab of each row.
  template <class Convert>
  PackedInputs(const ThreadPool& pool, Rows x, Index depth, Convert convert)
      : num_rows_(x.count), depth_(depth) {
    const Index count = x.count * num_slabs();
    const auto convert_range = [&](Index first, Index end) {
      for (Index row = first / num_slabs(), slab = first % num_slabs(); first < end; ++first) {
        prefetch(x[row] + (slab + 1) * SlabDepth, SlabDepth);
        convert(x[row] + slab * SlabDepth, slab_depth(slab), at(row, slab));
        if (++slab == num_slabs()) slab = 0, ++row;
      }
    };
    if (x.count <= 2) {  // repeating the work on each thread is cheaper than a barrier
      thread_local Scratch memory;
      items_ = memory.reserve<Item>(count * Stride);
      convert_range(0, count);
    } else {
      items_ = pool.shared_scratch<Item>(ThreadPool::kSharedScratch1, count * Stride);
      pool.parallel_range(count, convert_range);
      pool.barrier();
    }
  }

  Index num_rows() const { return num_rows_; }
  Index num_slabs() const { return ceil_div(depth_, SlabDepth); }
  Index slab_depth(Index slab) const { return std::min(SlabDepth, depth_ - slab * SlabDepth); }
  Item* at(Index row, Index slab) const { return items_ + (slab * num_rows_ + row) * Stride; }

 private:
  Item* items_;
  Index num_rows_;
  Index depth_;
};

// A panel's two accumulators for one row.
using PanelSums = Vec[2];

// Prefetches `Streams` streams that lie `stride` bytes apart.
template <int Streams = 1>
class Prefetcher {
 public:
  explicit Prefetcher(const void* start, Index stride = 0)
      : next_(reinterpret_cast<std::uintptr_t>(start)), stride_(stride) {}

  // Asking for a line twice costs less than the mispredicted branch that would avoid it.
  ALWAYS_INLINE void advance(Index bytes) {
    for (Index i = 0; i < bytes; i += kCacheLine) {
      for (int s = 0; s < Streams; ++s)
        __builtin_prefetch(reinterpret_cast<void*>(next_ + i + s * stride_));
    }
    next_ += bytes;
  }

 private:
  std::uintptr_t next_;  // may run past any object
  Index stride_;
};

// A GEMM of many rows, which compute bounds.
//
// A task is a block of rows by a few panels. A slab of those rows stays in L2 while each panel's
// slab, in L1, meets all its tiles. Meanwhile the next is prefetched. `Gemm` provides:
//
//   inputs                 its `PackedInputs`
//   kRows                  the height of a tile
//   slab_address(p, s)     where a panel's slab is stored, and `slab_bytes(s)` its size
//   load_slab(p, s)        the slab as the microkernel reads it, which lasts until the next call
//   steps(s)               the microkernel's iterations, each of which prefetches
//   accumulate<Height>(weights, row, s, sums, prefetch)     the microkernel
template <class Gemm>
class BlockedGemm {
 public:
  BlockedGemm(const PackedLayer& layer, const Gemm& gemm, float* out)
      : layer_(layer), gemm_(gemm), out_(out) {}

  void run(const ThreadPool& pool, Range panels) const {
    const Index rows = gemm_.inputs.num_rows();
    const Index width = panels.size();
    // A narrow layer takes more blocks than the cache calls for, so that no thread is left idle.
    const Index num_blocks = std::max(ceil_div(rows, kMaxRows), pool.num_threads() / width);
    const Index height = round_up(ceil_div(rows, num_blocks), Gemm::kRows);
    const auto run_chunk = [&](Index first, Index end) {
      for (Index block = first / width; block * width < end; ++block) {
        const Range columns = Range{first, end}.relative_to(block * width - panels.first);
        run_task({block * height, std::min(rows, (block + 1) * height)}, columns.intersect(panels));
      }
    };
    pool.parallel_range_dynamic(ceil_div(rows, height) * width, kMaxPanels, run_chunk);
  }

 private:
  static constexpr Index kInputBytes = 288 * 1024;
  static constexpr Index kMaxRows =
      std::min<Index>(256, kInputBytes / decltype(Gemm::inputs)::kRowBytes);
  static constexpr Index kMaxPanels = 8;

  void run_task(Range rows, Range panels) const {
    thread_local Scratch memory;
    PanelSums* sums = memory.reserve<PanelSums>(panels.size() * rows.size());
    const Index num_slabs = gemm_.inputs.num_slabs();
    for (Index slab = 0; slab < num_slabs; ++slab) {
      for (Index panel = panels.first; panel < panels.end; ++panel) {
        const char* next = panel + 1 < panels.end ? gemm_.slab_address(panel + 1, slab)
                           : slab + 1 < num_slabs ? gemm_.slab_address(panels.first, slab + 1)
                                                  : gemm_.slab_address(panels.end, 0);
        multiply_slab(rows, panel, slab, sums + (panel - panels.first) * rows.size(), next);
      }
    }
  }

  // Each tile prefetches a share of `next`.
  void multiply_slab(Range rows, Index panel, Index slab, PanelSums* sums, const char* next) const {
    const auto weights = gemm_.load_slab(panel, slab);
    const bool is_last = slab + 1 == gemm_.inputs.num_slabs();
    const Index steps = gemm_.steps(slab);
    const Index step = ceil_div(gemm_.slab_bytes(slab), steps * ceil_div(rows.size(), Gemm::kRows));
    for_each_tile<Gemm::kRows>(rows.size(), [&](auto height, Index first) {
      const Index row = rows.first + first;
      float* out = out_ + row * layer_.columns;
      for (int r = 0; slab == 0 && r < height; ++r) sums[first + r][0] = sums[first + r][1] = Vec{};
      if (is_last) layer_.prefetch_epilogue(height, panel, out);
      gemm_.template accumulate<height>(weights, row, slab, sums + first, {next, step});
      if (is_last) layer_.epilogue(sums[first], 2, height, panel, out);
      next += step * steps;
    });
  }

  const PackedLayer& layer_;
  const Gemm& gemm_;
  float* out_;
};

// A GEMM of a few rows, which memory bounds: threads stream ranges of the weights. `Gemm`
// provides:
//
//   kStreamedRows          the most rows that it takes this way
//   stream<MaxRows, Panels>(panel, panel_stride, prefetch_distance, out)    whole panels' outputs
template <class Gemm>
class StreamedGemm {
 public:
  StreamedGemm(const PackedLayer& layer, const Gemm& gemm, float* out)
      : layer_(layer), gemm_(gemm), out_(out) {}

  void run(const ThreadPool& pool, Range panels) const {
    const auto body = [&](Index first, Index end) {
      stream<kStreams>({panels.first + first, panels.first + end});
    };
    // Threads get unequal shares of the bandwidth. But several streams need long ranges.
    if constexpr (kStreams > 1) return pool.parallel_range(panels.size(), body);
    pool.parallel_range_dynamic(panels.size(), panels.size(), body);
  }

 private:
  // The best on Zen 5 for AVX-512, and on Zen 3 for the others.
  static constexpr int kStreams = kLanes == 16 ? 1 : 4;

  // Reads `Streams` distant panels at once, where that gets more bandwidth than one stream does.
  // Each takes registers for every row.
  template <int Streams>
  void stream(Range panels) const {
    constexpr int kMaxRows = Streams > 1 ? kStreams / Streams : Gemm::kStreamedRows;
    constexpr Index kPrefetchBytes = Streams > 1 ? 512 : 4096;
    const Index rows = gemm_.inputs.num_rows();
    const Index stride = rows <= kMaxRows ? panels.size() / Streams : 0;
    if (stride) {
      const char* start = gemm_.slab_address(panels.first, 0);
      const Index stride_bytes = gemm_.slab_address(panels.first + stride, 0) - start;
      Prefetcher<Streams>(start, stride_bytes).advance(kPrefetchBytes);
    }
    for (Index panel = panels.first; panel < panels.first + stride; ++panel) {
      for (int s = 0; s < Streams; ++s) layer_.prefetch_epilogue(rows, panel + s * stride, out_);
      gemm_.template stream<kMaxRows, Streams>(panel, stride, kPrefetchBytes, out_);
    }
    if constexpr (Streams > 1) stream<Streams / 2>({panels.first + Streams * stride, panels.end});
  }

  const PackedLayer& layer_;
  const Gemm& gemm_;
  float* out_;
};

}  // namespace manyrail
