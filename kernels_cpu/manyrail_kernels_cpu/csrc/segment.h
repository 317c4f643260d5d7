// Softmax attention of some queries over one segment of keys, and the folding of such segments.
#pragma once

#include "cache.h"
#include "functions.h"

namespace manyrail {

constexpr Index kSegment = 256;  // keys; a multiple of every block size

// Rows of attention over some of the keys, not yet divided by their sums.
class Partial {
 public:
  static Index floats(Index width) { return width + kLanes; }

  Partial(float* memory, Index width) : memory_(memory), width_(width) {}
  Partial from(Index row) const { return {values(row), width_}; }
  float* values(Index row) const { return memory_ + row * floats(width_); }
  float& peak(Index row) const { return values(row)[width_]; }
  float& sum(Index row) const { return values(row)[width_ + 1]; }  // 0 if the row saw no key

  void clear(Index rows) const {
    for (Index row = 0; row < rows; ++row) sum(row) = 0;
  }

  void fold(const Partial& next, Index rows) const {
    for (Index row = 0; row < rows; ++row) {
      if (next.sum(row) == 0) continue;
      if (sum(row) == 0) {
        std::copy_n(next.values(row), floats(width_), values(row));
        continue;
      }
      const float top = std::max(peak(row), next.peak(row));
      const Vec factors = exp(Vec{peak(row), next.peak(row)} - top);
      const float ours = factors[0], theirs = factors[1];
      for (Index d = 0; d < width_; d += kLanes) {
        store(values(row) + d, load(values(row) + d) * ours + load(next.values(row) + d) * theirs);
      }
      sum(row) = sum(row) * ours + next.sum(row) * theirs;
      peak(row) = top;
    }
  }

 private:
  float* memory_;
  Index width_;
};

// One KV head's keys and values in one segment. Ranges count from the segment's start, and scores
// are [Height][kSegment]. With a paired cache, each row of queries or of weights has been rounded
// to pairs where it lies.
template <class Stored>
class Segment {
 public:
  // Finds the panels that hold `keys`, once for all tiles.
  Segment(const Cache<Stored>& cache, const std::int32_t* table, Index head, Range keys,
          float soft_cap)
      : cache_(cache), soft_cap_(soft_cap) {
    for (Index key = keys.first / kCachePanel * kCachePanel; key < keys.end; key += kCachePanel) {
      const Index block = table[key / cache.block_size], offset = key % cache.block_size;
      const Index panel = key / kCachePanel;
      keys_[panel] = cache.keys(block, head) + offset * cache.head_size;
      values_[panel] = cache.values(block, head) + offset * kCachePanel;
      if constexpr (kScaled) scales_[panel] = cache.scales(block, head) + offset;
    }
  }

  // `own` holds the keys that each row can see, and `keys` spans them all.
  template <int Height>
  __attribute__((flatten)) void reduce(const float* queries, const Range* own, Range keys,
                                       bool cold, const Partial& result) const {
    // A small tile is made wide, or its few sums would each wait for their last product.
    constexpr int kWide = Height * kVectors <= kTileRows ? 2 : 1;
    alignas(kCacheLine) float scores[Height * kSegment];
    const Index end = ceil_div(keys.end, kCachePanel), features = cache_.width() / kCachePanel;
    for (Index panel = keys.first / kCachePanel; panel < end; panel += kWide) {
      with_constant<kWide>(std::min<Index>(kWide, end - panel), [&](auto panels) {
        score<Height, panels>(queries, panel, cold, scores);
      });
    }
    for (int r = 0; r < Height; ++r) {
      float* row = scores + r * kSegment;
      soften(row, keys, own[r], result.peak(r), result.sum(r));
      if constexpr (kPaired) {
        const Index first = keys.first / kLanes * kLanes;
        const Index count = round_up(keys.end, kLanes) - first;
        round_to_pairs(row + first, count, reinterpret_cast<BFloatPair*>(row) + first / 2);
      }
    }
    for (Index panel = 0; panel < features; panel += kWide) {
      with_constant<kWide>(std::min<Index>(kWide, features - panel), [&](auto panels) {
        weigh<Height, panels>(scores, keys, panel, result);
      });
    }
  }

 private:
  static constexpr bool kScaled = Cache<Stored>::kScaled, kPaired = Cache<Stored>::kPaired;
  static constexpr Index kPanels = kSegment / kCachePanel, kVectors = kCachePanel / kLanes;

  template <class T>
  static const BFloatPair* as_pairs(const T* memory) {
    return reinterpret_cast<const BFloatPair*>(memory);
  }

  // Blocks are scattered, so the processor cannot guess what comes next.
  void fetch(Index panel, Index ahead) const {
    const Index bytes = cache_.head_size * kCachePanel * sizeof(Stored);
    const char* next = reinterpret_cast<const char*>(keys_[panel + ahead]);
    const char* values = reinterpret_cast<const char*>(values_[panel]);
    for (Index i = 0; next && i < bytes; i += kCacheLine) __builtin_prefetch(next + i);
    for (Index i = 0; i < bytes; i += kCacheLine) __builtin_prefetch(values + i, 0, 2);
  }

  template <int Height, int Panels>
  ALWAYS_INLINE void score(const float* queries, Index panel, bool cold, float* scores) const {
    for (int p = 0; cold && p < Panels; ++p) fetch(panel + p, Panels);
    const Index depth = cache_.head_size, apart = keys_[panel + Panels - 1] - keys_[panel];
    Tile<Height, Panels, kCachePanel> tile;
    if constexpr (kPaired) {
      tile.accumulate(as_pairs(queries), cache_.width(), as_pairs(keys_[panel]), apart / 2,
                      depth / 2);
    } else {
      tile.accumulate(queries, cache_.width(), keys_[panel], apart, depth);
    }
    tile.each([&](int r, int v) {
      if constexpr (kScaled)
        tile.sums[r][v] *= load(scales_[panel + v / kVectors] + v % kVectors * kLanes);
      store(scores + r * kSegment + panel * kCachePanel + v * kLanes, tile.sums[r][v]);
    });
  }

  // Turns one row's scores into weights over the tile's keys: 0 outside the row's `own`.
  __attribute__((noinline)) void soften(float* scores, Range keys, Range own, float& peak,
                                        float& sum) const {
    const Range lanes{keys.first / kLanes * kLanes, round_up(keys.end, kLanes)};
    if (own.empty()) {
      std::fill(scores + lanes.first, scores + lanes.end, 0.0f);
      sum = 0;
      return;
    }
    for (Index i = lanes.first; soft_cap_ && i < lanes.end; i += kLanes) {
      store(scores + i, soft_cap_ * tanh(load(scores + i) / soft_cap_));
    }
    std::fill(scores + lanes.first, scores + own.first, -kInfinity);
    std::fill(scores + own.end, scores + lanes.end, -kInfinity);
    Vec peaks = splat(-kInfinity), sums{};
    for (Index i = lanes.first; i < lanes.end; i += kLanes) peaks = max(peaks, load(scores + i));
    const float top = peak = max_of_lanes(peaks);
    for (Index i = lanes.first; i < lanes.end; i += kLanes) {
      Vec weights = exp(load(scores + i) - top);
      sums += weights;
      if constexpr (kScaled)
        weights *= load(scales_[i / kCachePanel] + cache_.block_size + i % kCachePanel);
      store(scores + i, weights);
    }
    sum = sum_of_lanes(sums);
  }

  // Adds some keys' weighted values. The keys lie in one panel.
  template <int Height, int Panels>
  ALWAYS_INLINE void add_values(Tile<Height, Panels, kCachePanel>& tile, const float* weights,
                                const Stored* values, Range keys) const {
    const Index apart = cache_.block_size * kCachePanel;
    if constexpr (!kPaired) {
      values += keys.first % kCachePanel * kCachePanel;
      tile.accumulate(weights + keys.first, kSegment, values, apart, keys.end - keys.first);
    } else {
      const Index first = keys.first / 2, end = keys.end / 2;
      const BFloatPair* rows = as_pairs(values) + first % (kCachePanel / 2) * kCachePanel;
      if (end - first == kCachePanel / 2) {  // a constant depth, to be unrolled
        return tile.accumulate(as_pairs(weights) + first, kSegment, rows, apart / 2,
                               kCachePanel / 2);
      }
      tile.accumulate(as_pairs(weights) + first, kSegment, rows, apart / 2, end - first);
      if (keys.end % 2 == 0) return;
      // The last key's partner is an unused slot, and no weight would cancel a NaN there.
      Words lone[Panels];
      for (int p = 0; p < Panels; ++p) {
        lone[p] = read_as<Words>(rows + (end - first) * kCachePanel + p * apart / 2) & 0xffff;
      }
      tile.accumulate(as_pairs(weights) + end, kSegment, as_pairs(lone), kCachePanel, 1);
    }
  }

  template <int Height, int Panels>
  ALWAYS_INLINE void weigh(const float* weights, Range keys, Index panel,
                           const Partial& result) const {
    const Index features = panel * cache_.block_size * kCachePanel;
    Tile<Height, Panels, kCachePanel> tile;
    for (Index key = keys.first, end; key < keys.end; key = end) {
      end = std::min(keys.end, key / kCachePanel * kCachePanel + kCachePanel);
      add_values(tile, weights, values_[key / kCachePanel] + features, {key, end});
    }
    tile.each([&](int r, int v) {
      store(result.values(r) + panel * kCachePanel + v * kLanes, tile.sums[r][v]);
    });
  }

  const Cache<Stored>& cache_;
  float soft_cap_;
  const Stored* keys_[kPanels + 2] = {};
  const Stored* values_[kPanels] = {};
  const float* scales_[kPanels] = {};
};

}  // namespace manyrail
