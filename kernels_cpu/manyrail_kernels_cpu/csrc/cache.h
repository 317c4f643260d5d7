// One layer's KV cache: [block][KV head][keys, values, any scales].
//
// Keys and values are stored as panels for `Tile`:
//   keys    [block_size / kCachePanel][head_size][kCachePanel]         a column is a token
//   values  [padded_head_size / kCachePanel][block_size][kCachePanel]  a column is a feature
//   scales  [2][block_size] floats, of the keys and of the values; only in an int8 cache
//
// For bfloat16 dot products, every two rows of a panel are merged into one row of pairs.
#pragma once

#include "tile.h"

namespace manyrail {

// No wider than the smallest block, so every instruction set takes the same block sizes.
constexpr Index kCachePanel = std::min<Index>(kPanelWidth, 16);

// One element of a `BFloatPair`.
struct PairedBFloat : BFloat {};

template <class CacheT>
struct KVCache {
  static constexpr bool kScaled = std::is_same_v<CacheT, std::int8_t>;
  static constexpr bool kPaired = std::is_same_v<CacheT, PairedBFloat>;

  // The index of an element within a panel.
  static constexpr Index index_of(Index row, Index column) {
    return kPaired ? (row / 2 * kCachePanel + column) * 2 + row % 2 : row * kCachePanel + column;
  }

  CacheT* data;
  Index block_size;
  Index kv_heads;
  Index head_size;

  // The head size, padded to whole panels.
  Index padded_head_size() const { return round_up(head_size, kCachePanel); }

  // The elements of one head of one block.
  Index page_size() const {
    return block_size * (head_size + padded_head_size() + kScaled * 2 * sizeof(float));
  }

  CacheT* keys(Index block, Index head) const {
    return data + (block * kv_heads + head) * page_size();
  }

  CacheT* values(Index block, Index head) const {
    return keys(block, head) + block_size * head_size;
  }

  float* scales(Index block, Index head) const {
    return reinterpret_cast<float*>(values(block, head) + block_size * padded_head_size());
  }

  // Prefetches the lines that `write` will change. A token has a little of each line of its keys.
  void prefetch_slot(Index slot, Index head) const {
    constexpr Index kPerLine = kCacheLine / sizeof(CacheT);
    const Index block = slot / block_size;
    const Index offset = slot % block_size;
    const CacheT* key_panel = keys(block, head) + offset / kCachePanel * head_size * kCachePanel;
    for (Index i = 0; i < head_size * kCachePanel; i += kPerLine)
      __builtin_prefetch(key_panel + i, 1);
    for (Index d = 0; d < head_size; d += kCachePanel) {
      __builtin_prefetch(values(block, head) + d * block_size + index_of(offset, 0), 1);
    }
  }

  void write(Index slot, Index head, const float* key, const float* value) const {
    const Index block = slot / block_size;
    const Index offset = slot % block_size;
    CacheT* key_panel = keys(block, head) + offset / kCachePanel * head_size * kCachePanel;
    CacheT* value_panels = values(block, head);
    float key_scale = 1;
    float value_scale = 1;
    if constexpr (kScaled) {
      key_scale = abs_max_of_row(key, head_size) / 127;
      scales(block, head)[offset] = key_scale;
      value_scale = abs_max_of_row(value, head_size) / 127;
      scales(block, head)[block_size + offset] = value_scale;
    }
    key_panel += index_of(0, offset % kCachePanel);
    value_panels += index_of(offset, 0);
    // Converting apart from scattering lets the compiler vectorize it.
    const auto write_features = [&](Index first, auto count) {
      CacheT keys[kCachePanel], values[kCachePanel];
      for (Index d = 0; d < count; ++d) {
        convert_and_store(key[first + d] / key_scale, keys + d);
        convert_and_store(value[first + d] / value_scale, values + d);
      }
      for (Index d = 0; d < count; ++d) {
        key_panel[first * kCachePanel + index_of(d, 0)] = keys[d];
        value_panels[first * block_size + index_of(0, d)] = values[d];
      }
    };
    Index first = 0;
    for (; first + kCachePanel <= head_size; first += kCachePanel) {
      write_features(first, std::integral_constant<Index, kCachePanel>{});
    }
    write_features(first, std::min(head_size - first, kCachePanel));
  }

  // Copies `Count` tokens of one head to the first head of `target`'s first block. They must lie in
  // one panel on both sides, and be whole pairs.
  template <int Count>
  void copy_tokens(Index slot, Index head, const KVCache& target, Index target_offset) const {
    constexpr Index kRowsPerCopy = kPaired ? 2 : 1;
    const Index block = slot / block_size;
    const Index offset = slot % block_size;
    const auto key_columns = [&](CacheT* keys, Index token) {
      const Index column = token % kCachePanel;
      return keys + (token - column) * head_size + index_of(0, column);
    };
    const CacheT* from = key_columns(keys(block, head), offset);
    CacheT* to = key_columns(target.keys(0, 0), target_offset);
    for (Index i = 0, end = head_size * kCachePanel; i < end; i += kRowsPerCopy * kCachePanel) {
      std::memcpy(to + i, from + i, Count * kRowsPerCopy * sizeof(CacheT));
    }

    from = values(block, head) + offset * kCachePanel;
    to = target.values(0, 0) + target_offset * kCachePanel;
    for (Index d = 0; d < head_size; d += kCachePanel) {
      std::memcpy(to + d * target.block_size, from + d * block_size,
                  Count * kCachePanel * sizeof(CacheT));
    }

    for (Index row = 0; kScaled && row < 2; ++row) {
      std::copy_n(scales(block, head) + row * block_size + offset, Count,
                  target.scales(0, 0) + row * target.block_size + target_offset);
    }
  }
};

// Calls `body` with a `KVCache` of the type that `dtype` names.
template <class Body>
void dispatch_cache_type(void* data, DType dtype, Index block_size, Index kv_heads, Index head_size,
                         Body body) {
  const auto typed = [&](auto stored) {
    using CacheT = decltype(stored);
    body(KVCache<CacheT>{static_cast<CacheT*>(data), block_size, kv_heads, head_size});
  };
  if constexpr (kHasBFloatDot) {
    if (dtype == DType::kBFloatPairs) return typed(PairedBFloat{});
  }
  if (dtype == DType::kBFloat16) return typed(BFloat{});
  if (dtype == DType::kFloat16) return typed(Half{});
  if (dtype == DType::kFp8) return typed(Fp8{});
  if (dtype == DType::kInt8) return typed(std::int8_t{});
  typed(float{});
}

}  // namespace manyrail
