// Attention over one segment of keys, and the online-softmax merge of such segments.
#pragma once

#include "cache.h"
#include "elementwise.h"

namespace manyrail {

constexpr Index kSegmentSize = 256;  // keys; a multiple of every block size

// A view of online-softmax states, one for each query row: the weighted sum of values (not yet
// normalized), the maximum score, and the sum of exp(score - maximum).
class SoftmaxState {
 public:
  // The maximum and the sum take a whole vector, which keeps the next row aligned.
  static Index floats_per_row(Index width) { return width + kLanes; }

  SoftmaxState(float* memory, Index width) : memory_(memory), width_(width) {}
  SoftmaxState from_row(Index row) const { return {values(row), width_}; }
  float* values(Index row) const { return memory_ + row * floats_per_row(width_); }
  float& max_score(Index row) const { return values(row)[width_]; }
  float& sum_exp(Index row) const { return values(row)[width_ + 1]; }  // 0 if the row saw no key

  void clear(Index rows) const {
    for (Index row = 0; row < rows; ++row) sum_exp(row) = 0;
  }

  // Merges in the states of the next segment.
  void merge(const SoftmaxState& next, Index rows) const {
    for (Index row = 0; row < rows; ++row) {
      if (next.sum_exp(row) == 0) continue;
      if (sum_exp(row) == 0) {
        std::copy_n(next.values(row), floats_per_row(width_), values(row));
        continue;
      }
      const float new_max = std::max(max_score(row), next.max_score(row));
      const Vec factors = exp(Vec{max_score(row), next.max_score(row)} - new_max);
      const float old_scale = factors[0];
      const float next_scale = factors[1];
      for (Index d = 0; d < width_; d += kLanes) {
        store(values(row) + d,
              load(values(row) + d) * old_scale + load(next.values(row) + d) * next_scale);
      }
      sum_exp(row) = sum_exp(row) * old_scale + next.sum_exp(row) * next_scale;
      max_score(row) = new_max;
    }
  }

 private:
  float* memory_;
  Index width_;
};

// One KV head's keys and values in one segment.
//
// Ranges count from the segment's start, and scores are [TileRows][kSegmentSize]. With a cache of
// bfloat16 pairs, each row of queries or of softmax weights is converted to pairs in place.
template <class CacheT>
class Segment {
 public:
  // Finds the panels that hold `keys`, once for all tiles.
  Segment(const KVCache<CacheT>& cache, const std::int32_t* table, Index head, Range keys,
          float soft_cap)
      : cache_(cache), soft_cap_(soft_cap) {
    for (Index key = keys.first / kCachePanel * kCachePanel; key < keys.end; key += kCachePanel) {
      const Index block = table[key / cache.block_size];
      const Index offset = key % cache.block_size;
      const Index panel = key / kCachePanel;
      keys_[panel] = cache.keys(block, head) + offset * cache.head_size;
      values_[panel] = cache.values(block, head) + offset * kCachePanel;
      if constexpr (kScaled) scales_[panel] = cache.scales(block, head) + offset;
    }
  }

  // Has another segment's first `num_keys` keys prefetched while this one's values are multiplied,
  // when memory would otherwise be idle.
  void prefetch_next(const std::int32_t* table, Index head, Index num_keys) {
    for (Index key = 0; key < num_keys; key += kCachePanel) {
      next_keys_[key / kCachePanel] = cache_.keys(table[key / cache_.block_size], head) +
                                      key % cache_.block_size * cache_.head_size;
    }
  }

  // Attends one tile of queries to the segment. `visible` holds the keys that each row can see, and
  // `keys` spans them all. `should_prefetch` is set for the first tile, which finds nothing in the
  // CPU's cache.
  template <int TileRows>
  __attribute__((flatten)) void attend(const float* queries, const Range* visible, Range keys,
                                       bool should_prefetch, const SoftmaxState& result) const {
    // A short tile takes two panels at once, to have enough accumulators to hide FMA latency.
    constexpr int kPanelsPerTile = TileRows * kVectorsPerPanel <= kTileRows ? 2 : 1;
    alignas(kCacheLine) float scores[TileRows * kSegmentSize];
    const Index end = ceil_div(keys.end, kCachePanel);
    const Index num_value_panels = cache_.padded_head_size() / kCachePanel;
    for (Index panel = keys.first / kCachePanel; panel < end; panel += kPanelsPerTile) {
      dispatch_constant<kPanelsPerTile>(
          std::min<Index>(kPanelsPerTile, end - panel), [&](auto panels) {
            compute_scores<TileRows, panels>(queries, panel, should_prefetch, scores);
          });
    }
    compute_weights(scores, kSegmentSize, TileRows, keys, visible, result);
    for (Index panel = 0; panel < num_value_panels; panel += kPanelsPerTile) {
      dispatch_constant<kPanelsPerTile>(
          std::min<Index>(kPanelsPerTile, num_value_panels - panel), [&](auto panels) {
            compute_output<TileRows, panels>(scores, keys, panel, should_prefetch, result);
          });
    }
  }

 protected:  // amx_segment.h replaces the two matmuls
  static constexpr bool kScaled = KVCache<CacheT>::kScaled;
  static constexpr bool kPaired = KVCache<CacheT>::kPaired;
  static constexpr Index kPanels = kSegmentSize / kCachePanel;
  static constexpr Index kVectorsPerPanel = kCachePanel / kLanes;

  template <class T>
  static const BFloatPair* as_pairs(const T* memory) {
    return reinterpret_cast<const BFloatPair*>(memory);
  }

  // KV blocks are scattered in memory, so the hardware prefetcher cannot predict the next one.
  void prefetch_panel(Index panel, Index distance) const {
    const CacheT* next = keys_[panel + distance];
    for (Index d = 0; d < cache_.head_size; d += kCachePanel) {
      if (next) prefetch_features<3>(next + d * kCachePanel);
      prefetch_features<2>(values_[panel] + d * cache_.block_size);
    }
  }

  // `Panels` panels of features, of one panel of the keys that `prefetch_next` named.
  template <int Panels>
  ALWAYS_INLINE void prefetch_next_keys(Index key_panel, Index feature_panel) const {
    const CacheT* next = next_keys_[key_panel];
    for (int p = 0; next && p < Panels; ++p) {
      prefetch_features<2>(next + (feature_panel + p) * kCachePanel * kCachePanel);
    }
  }

  // `kCachePanel` features of a panel of keys or of values, to L1 (3) or to L2 (2).
  template <int Locality>
  static ALWAYS_INLINE void prefetch_features(const CacheT* start) {
    for (Index i = 0; i < kCachePanel * kCachePanel; i += kCacheLine / sizeof(CacheT)) {
      __builtin_prefetch(start + i, 0, Locality);
    }
  }

  // scores = Q * K^T, for `Panels` panels of keys.
  template <int TileRows, int Panels>
  ALWAYS_INLINE void compute_scores(const float* queries, Index panel, bool should_prefetch,
                                    float* scores) const {
    if (should_prefetch) {
      for (int p = 0; p < Panels; ++p) prefetch_panel(panel + p, Panels);
    }
    const Index depth = cache_.head_size;
    const Index panel_stride = keys_[panel + Panels - 1] - keys_[panel];
    Tile<TileRows, Panels, kCachePanel> tile;
    if constexpr (kPaired) {
      tile.accumulate(as_pairs(queries), cache_.padded_head_size(), as_pairs(keys_[panel]),
                      panel_stride / 2, depth / 2);
    } else {
      tile.accumulate(queries, cache_.padded_head_size(), keys_[panel], panel_stride, depth);
    }
    tile.for_each([&](int r, int v) {
      if constexpr (kScaled)
        tile.sums[r][v] *=
            load(scales_[panel + v / kVectorsPerPanel] + v % kVectorsPerPanel * kLanes);
      store(scores + r * kSegmentSize + panel * kCachePanel + v * kLanes, tile.sums[r][v]);
    });
  }

  // Replaces the scores with exp(score - maximum), and with 0 outside `visible`, and starts each
  // row's state. In two passes, so that no row waits for its own maximum.
  __attribute__((noinline)) void compute_weights(float* scores, Index stride, Index rows,
                                                 Range keys, const Range* visible,
                                                 const SoftmaxState& result) const {
    const Range lanes{keys.first / kLanes * kLanes, round_up(keys.end, kLanes)};
    for (Index r = 0; r < rows; ++r) {
      result.max_score(r) = mask_scores(scores + r * stride, lanes, visible[r]);
    }
    for (Index r = 0; r < rows; ++r) {
      result.sum_exp(r) = exponentiate(scores + r * stride, lanes, result.max_score(r));
    }
  }

  // Caps a row's scores, hides those outside `visible`, and returns their maximum.
  ALWAYS_INLINE float mask_scores(float* scores, Range lanes, Range visible) const {
    if (visible.empty()) {
      std::fill(scores + lanes.first, scores + lanes.end, -kInfinity);
      return 0;
    }
    for (Index i = lanes.first; soft_cap_ && i < lanes.end; i += kLanes) {
      store(scores + i, soft_cap_ * tanh(load(scores + i) / soft_cap_));
    }
    const auto hide = [&](Index i) {
      const VecI32 keys = lane_indices() + int(i);
      const VecI32 is_visible = keys >= int(visible.first) && keys < int(visible.end);
      store(scores + i, is_visible ? load(scores + i) : splat(-kInfinity));
    };
    for (Index i = lanes.first; i < visible.first; i += kLanes) hide(i);
    for (Index i = visible.end / kLanes * kLanes; i < lanes.end; i += kLanes) hide(i);
    Vec maxima = splat(-kInfinity);
    for (Index i = lanes.first; i < lanes.end; i += kLanes) maxima = max(maxima, load(scores + i));
    return max_of_lanes(maxima);
  }

  // Returns the sum of the exponentials.
  ALWAYS_INLINE float exponentiate(float* scores, Range lanes, float max_score) const {
    Vec sums{};
    for (Index i = lanes.first; i < lanes.end; i += kLanes) {
      const Vec excess = load(scores + i) - max_score;
      Vec weights = kPaired ? coarse_exp(excess) : exp(excess);
      sums += weights;
      if constexpr (kScaled)
        weights *= load(scales_[i / kCachePanel] + cache_.block_size + i % kCachePanel);
      if constexpr (kPaired) {
        const VecU32 pairs = to_bfloats(weights, weights);
        std::memcpy(scores + i / 2, &pairs, sizeof pairs / 2);
      } else {
        store(scores + i, weights);
      }
    }
    return sum_of_lanes(sums);
  }

  // Accumulates the weighted values of `keys`, which lie in one panel.
  template <int TileRows, int Panels>
  ALWAYS_INLINE void add_values(Tile<TileRows, Panels, kCachePanel>& tile, const float* weights,
                                const CacheT* values, Range keys) const {
    const Index panel_stride = cache_.block_size * kCachePanel;
    if constexpr (!kPaired) {
      values += keys.first % kCachePanel * kCachePanel;
      tile.accumulate(weights + keys.first, kSegmentSize, values, panel_stride,
                      keys.end - keys.first);
    } else {
      const Index first = keys.first / 2;
      const Index end = keys.end / 2;
      const BFloatPair* rows = as_pairs(values) + first % (kCachePanel / 2) * kCachePanel;
      if (end - first == kCachePanel / 2) {  // a constant depth, to be unrolled
        return tile.accumulate(as_pairs(weights) + first, kSegmentSize, rows, panel_stride / 2,
                               kCachePanel / 2);
      }
      tile.accumulate(as_pairs(weights) + first, kSegmentSize, rows, panel_stride / 2, end - first);
      if (keys.end % 2 == 0) return;
      // The last key is paired with an unused slot. That may hold NaN, so it is masked to zero.
      VecU32 last_values[Panels];
      for (int p = 0; p < Panels; ++p) {
        last_values[p] =
            read_as<VecU32>(rows + (end - first) * kCachePanel + p * panel_stride / 2) & 0xffff;
      }
      tile.accumulate(as_pairs(weights) + end, kSegmentSize, as_pairs(last_values), kCachePanel, 1);
    }
  }

  // output = softmax weights * V, for `Panels` panels of features.
  template <int TileRows, int Panels>
  ALWAYS_INLINE void compute_output(const float* weights, Range keys, Index panel,
                                    bool should_prefetch, const SoftmaxState& result) const {
    const Index panel_offset = panel * cache_.block_size * kCachePanel;
    Tile<TileRows, Panels, kCachePanel> tile;
    for (Index key = keys.first, end; key < keys.end; key = end) {
      end = std::min(keys.end, key / kCachePanel * kCachePanel + kCachePanel);
      if (should_prefetch) prefetch_next_keys<Panels>(key / kCachePanel, panel);
      add_values(tile, weights, values_[key / kCachePanel] + panel_offset, {key, end});
    }
    tile.for_each([&](int r, int v) {
      store(result.values(r) + panel * kCachePanel + v * kLanes, tile.sums[r][v]);
    });
  }

  const KVCache<CacheT>& cache_;
  float soft_cap_;
  const CacheT* keys_[kPanels + 2] = {};  // the prefetch looks up to two panels ahead
  const CacheT* values_[kPanels] = {};
  const CacheT* next_keys_[kPanels] = {};
  const float* scales_[kPanels] = {};
};

}  // namespace manyrail
