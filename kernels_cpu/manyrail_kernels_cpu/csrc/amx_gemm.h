// The GEMM's microkernels on AMX tiles. A packed panel already is two B tiles side by side.
#pragma once

#include "amx.h"
#include "float_gemm.h"
#include "integer_tile.h"

namespace manyrail::amx {

// A row of a panel has four bytes of each column: a pair of bfloat16, or four codes.
constexpr Index kPanelRowBytes = 4 * kPanelWidth;

// sums += A * the rows of a panel that start at `weights`.
template <class Input>
ALWAYS_INLINE void add_panel(const Accumulator<Input>& sums, const void* a, Index a_stride,
                             const void* weights) {
  const void* upper = static_cast<const char*>(weights) + kTileRowBytes;
  sums.template add</*StreamsA=*/true>(a, a_stride, {weights, upper}, kPanelRowBytes);
}

// bfloat16, at every row count. Panels must be padded with zeros to whole tiles, as the inputs are.
//
// Each instruction sums its 32 products from zero, so one running total is precise enough.
template <Index SlabDepth>
struct BFloatGemm : FloatGemm<BFloatPair, SlabDepth> {
  using Base = FloatGemm<BFloatPair, SlabDepth>;
  using Base::Base;

  static constexpr int kRows = kMaxRows;

  template <int Height, int Panels = 1>
  void accumulate(const BFloatPair* weights, Index row, Index slab, PanelSums* sums,
                  Prefetch prefetch, Index = 0) const {
    static_assert(Panels == 1, "the tiles hold the sums of one panel");
    accumulate_rows(weights, {row, row + Height}, slab, sums, prefetch);
  }

 private:
  __attribute__((noinline)) void accumulate_rows(const BFloatPair* weights, Range rows, Index slab,
                                                 PanelSums* sums, Prefetch prefetch) const {
    const BFloatPair* x = this->inputs.at(rows.first, slab);
    Prefetcher next_weights(prefetch.address);
    const Accumulator<BFloatPair> totals(rows.size(), kTileRowBytes);
    totals.load(sums, sizeof(PanelSums));
    for (Index pair = 0, end = this->steps(slab); pair < end; pair += kTileHeight) {
      add_panel(totals, x + pair, Base::kInputStride * sizeof(BFloatPair),
                weights + pair * kPanelWidth);
      next_weights.advance(kTileHeight * prefetch.step);
    }
    totals.store(sums, sizeof(PanelSums));
  }
};

// Each block of inputs has its own scale, so its dot products must leave the tiles to be scaled.
// That would outweigh the products of a smaller block, or of fewer rows.
constexpr Index kIntegerBlockSize = 32;
constexpr Index kMinIntegerRows = kTileHeight;

// Integers, for `BlockedGemm`. `VectorGemm` unpacks the weights, and its results are the same.
template <class VectorGemm, Scaling Mode>
struct IntegerGemm : VectorGemm {
  static constexpr int kRows = kMaxRows;

  template <int Height, class Slab>
  void accumulate(Slab weights, Index row, Index slab, PanelSums* sums, Prefetch prefetch) const {
    accumulate_rows(weights, {row, row + Height}, slab, sums, prefetch);
  }

 private:
  static constexpr Index kBlockSize = kIntegerBlockSize;
  using Block = InputBlock<kBlockSize>;
  using PanelDots = VecI32[2];
  static constexpr Index kStride = IntegerInputs<kBlockSize>::kStride;

  template <class Slab>
  __attribute__((noinline)) void accumulate_rows(Slab weights, Range rows, Index slab,
                                                 PanelSums* sums, Prefetch prefetch) const {
    const Block* blocks = this->inputs.at(rows.first, slab);
    Prefetcher next_weights(prefetch.address);
    const Accumulator<std::int8_t> tiles(rows.size(), kBlockSize);
    const auto start_block = [&](Index i) {
      tiles.clear();
      add_panel(tiles, blocks[i].codes, kStride * sizeof(Block),
                weights.codes + i * kBlockSize * kPanelWidth);
    };
    PanelDots dots[kRows];
    start_block(0);
    for (Index i = 0, end = this->steps(slab); i < end; ++i) {
      tiles.store(dots, sizeof(PanelDots));
      if (i + 1 < end) start_block(i + 1);  // the tiles work while this block is scaled
      next_weights.advance(prefetch.step);
      const GroupScales& group = weights.groups[this->panels.group_of(i * kBlockSize)];
      add_scaled(dots, blocks + i, rows.size(), group, sums);
    }
  }

  static ALWAYS_INLINE void add_scaled(const PanelDots* dots, const Block* blocks, Index rows,
                                       const GroupScales& group, PanelSums* __restrict sums) {
    for (Index r = 0; r < rows; ++r) {
      const Block& inputs = blocks[r * kStride];
      for (int half = 0; half < 2; ++half) {
        sums[r][half] = IntegerTile<1, kBlockSize, Mode>::add_scaled(
            sums[r][half], dots[r][half] + inputs.initial_sum, inputs, group, half);
      }
    }
  }
};

}  // namespace manyrail::amx
