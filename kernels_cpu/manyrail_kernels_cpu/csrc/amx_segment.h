// Attention over one segment on AMX tiles, for a cache of bfloat16 pairs.
//
// The cache's panels are read where they lie. Every 32 features of 16 keys are a B tile, and every
// 16 features of 16 values are one of half the depth. Steps along the keys are whole panels, so
// they lie at fixed positions whatever the queries and the block size. A key that a row cannot see
// has a weight of 0, which changes no sum.
#pragma once

#include "amx.h"
#include "segment.h"

namespace manyrail::amx {

class Segment : public manyrail::Segment<PairedBFloat> {
 public:
  using manyrail::Segment<PairedBFloat>::Segment;

  // Other head sizes use the vector kernels, for every query.
  bool fits_tiles() const { return cache_.head_size % kTileColumns == 0; }

  // Like `attend`, for any number of rows.
  void attend_on_tiles(const float* queries, const Range* visible, Index num_rows,
                       bool should_prefetch, const SoftmaxState& result) const {
    alignas(kCacheLine) ScoreRow scores[kMaxRows];
    for (Index row = 0; row < num_rows; row += kMaxRows) {
      const Index rows = std::min(kMaxRows, num_rows - row);
      const Range keys{visible[row].first, visible[row + rows - 1].end};
      if (keys.empty()) continue;
      const Range panels{keys.first / kCachePanel, ceil_div(keys.end, kCachePanel)};
      for_each_pair(panels, [&](auto width, Index panel) {
        for (int p = 0; should_prefetch && row == 0 && p < width; ++p)
          prefetch_panel(panel + p, width);
        compute_scores<width>(queries + row * cache_.head_size, rows, panel, scores);
      });
      compute_weights(scores[0], sizeof(ScoreRow) / sizeof(float), rows, keys, visible + row,
                      result.from_row(row));
      for_each_pair({0, cache_.head_size / kCachePanel}, [&](auto width, Index panel) {
        compute_output<width>(scores, rows, keys, panel, should_prefetch && row == 0,
                              result.from_row(row));
      });
    }
  }

 private:
  // Rows are an odd number of cache lines, or a tile's would compete for the same few sets.
  using ScoreRow = float[kSegmentSize + kCacheLine / sizeof(float)];

  static constexpr Index kPairsPerPanel = kCachePanel / 2;
  using ValueTile = VecU32[kPairsPerPanel];

  // Calls `body(width, first_panel)` for two panels at a time, and for any odd one.
  template <class Body>
  static ALWAYS_INLINE void for_each_pair(Range panels, Body body) {
    for (Index panel = panels.first; panel < panels.end; panel += 2) {
      dispatch_constant<2>(std::min<Index>(2, panels.end - panel),
                           [&](auto width) { body(width, panel); });
    }
  }

  // scores = Q * K^T, for `Width` panels of keys. The softmax overwrites those of unused slots.
  template <int Width>
  void compute_scores(const float* queries, Index rows, Index panel, ScoreRow* scores) const {
    const Index head_size = cache_.head_size;
    const Index step = head_size % 32 ? 16 : 32;
    const Accumulator<BFloatPair, Width> sums(rows, step * sizeof(BFloat));
    sums.clear();
    for (Index d = 0; d < head_size; d += step) {
      const void* keys[Width];
      for (int p = 0; p < Width; ++p) keys[p] = keys_[panel + p] + d * kCachePanel;
      sums.add(as_pairs(queries) + d / 2, head_size * sizeof(float), keys, kTileRowBytes);
    }
    sums.store(scores[0] + panel * kCachePanel, sizeof(ScoreRow));
  }

  // output = softmax weights * V, for `Width` panels of features.
  template <int Width>
  void compute_output(const ScoreRow* weights, Index rows, Range keys, Index panel,
                      bool should_prefetch, const SoftmaxState& result) const {
    const Accumulator<BFloatPair, Width> sums(rows, kCachePanel * sizeof(BFloat));
    sums.clear();
    for (Index key = keys.first / kCachePanel * kCachePanel; key < keys.end; key += kCachePanel) {
      const Range used = keys.relative_to(key).intersect({0, kCachePanel});
      if (should_prefetch) prefetch_next_keys<Width>(key / kCachePanel, panel);
      ValueTile copies[Width];
      const void* values[Width];
      for (int p = 0; p < Width; ++p) {
        values[p] = values_[key / kCachePanel] + (panel + p) * cache_.block_size * kCachePanel;
        if (used.size() < kCachePanel) values[p] = copy_used(values[p], used, copies[p]);
      }
      sums.add(as_pairs(weights[0]) + key / 2, sizeof(ScoreRow), values, kTileRowBytes);
    }
    sums.store(result.values(0) + panel * kCachePanel,
               SoftmaxState::floats_per_row(cache_.head_size) * sizeof(float));
  }

  // Copies a tile of values with zeros in its unused slots: those may hold NaN, and 0 * NaN is NaN.
  static const void* copy_used(const void* values, Range used, ValueTile& copy) {
    const auto is_used = [&](Index slot) { return used.first <= slot && slot < used.end; };
    for (Index pair = 0; pair < kPairsPerPanel; ++pair) {
      const std::uint32_t even = is_used(2 * pair) ? 0x0000ffff : 0;
      const std::uint32_t odd = is_used(2 * pair + 1) ? 0xffff0000 : 0;
      copy[pair] = read_as<VecU32>(as_pairs(values) + pair * kCachePanel) & (even | odd);
    }
    return copy;
  }
};

}  // namespace manyrail::amx
