// The inputs and the microkernel of a GEMM in float32, or in pairs of bfloat16.
#pragma once

#include "gemm.h"

namespace manyrail {

// Each slab is summed from zero, since one long float32 sum would lose too much precision.
template <class Weight, Index SlabDepth>
struct FloatGemm {
  static constexpr bool kPaired = std::is_same_v<Weight, BFloatPair>;
  static constexpr Index kDepthPerStep = kPaired ? 2 : 1;
  static constexpr int kRows = kTileRows;

  using Input = std::conditional_t<kPaired, BFloatPair, float>;
  // An odd number of cache lines, or a tile's rows would compete for the same few sets.
  static constexpr Index kInputStride = SlabDepth / kDepthPerStep + kCacheLine / sizeof(Input);

  PackedInputs<Input, SlabDepth, kInputStride> inputs;

  FloatGemm(const ThreadPool& pool, Rows x, Index depth)
      : inputs(pool, x, depth, [](auto... slab) { convert(slab...); }) {}

  Index steps(Index slab) const { return ceil_div(inputs.slab_depth(slab), kDepthPerStep); }

  // `sums` is [Height][Panels], and the panels lie `panel_stride` weights apart.
  template <int Height, int Panels = 1>
  __attribute__((noinline, flatten)) void accumulate(const Weight* weights, Index row, Index slab,
                                                     PanelSums* sums, Prefetch prefetch,
                                                     Index panel_stride = 0) const {
    if (!prefetch.address) __builtin_unreachable();
    Tile<Height, Panels> tile;
    tile.accumulate(inputs.at(row, slab), kInputStride, weights, panel_stride, steps(slab),
                    prefetch);
    tile.for_each([&](int r, int v) { sums[r * Panels + v / 2][v % 2] += tile.sums[r][v]; });
  }

 private:
  static ALWAYS_INLINE void convert(const float* x, Index count, Input* items) {
    if constexpr (kPaired) {
      to_bfloat_pairs(x, count, items);
    } else {
      std::copy_n(x, count, items);
    }
  }
};

}  // namespace manyrail
