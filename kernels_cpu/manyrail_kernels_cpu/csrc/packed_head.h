// One KV head of one of an encoder's sequences, packed as the left operands of two matmuls:
//
//   scores[keys][queries]     = keys[keys][features] * queries[features][queries]
//   output[features][queries] = values^T[features][keys] * weights[keys][queries]
//
// Each right operand is one GEMM panel, with a query in each lane. An `Input` is a float, or a pair
// of bfloat16 that are adjacent along the matmul's depth.
#pragma once

#include "amx.h"
#include "layer.h"

namespace manyrail {

constexpr Index kKeysPerBlock = 128;  // few enough for a panel's scores to stay in L1

template <class Input>
class PackedHead {
 public:
  static constexpr bool kPaired = std::is_same_v<Input, BFloatPair>;
  static constexpr bool kUsesAmx = kHasAmx && kPaired;
  static constexpr Index kValuesPerInput = kPaired ? 2 : 1;
  // Keys and features are padded with zeros to a multiple of this, so AMX tiles keep one shape.
  static constexpr Index kPadding = kUsesAmx ? amx::kMaxRows : kValuesPerInput;

  // A vector of inputs, from the first `count` of a row's values, times `scale`.
  static ALWAYS_INLINE Vec load_inputs(const float* row, Index count, float scale = 1) {
    const Vec first = load(row, count) * scale;
    if constexpr (kPaired) {
      return Vec(to_bfloats(first, load(row + kLanes, count - kLanes) * scale));
    } else {
      return first;
    }
  }

  // A vector of inputs, from the `kValuesPerInput` vectors that `vector_at(i)` gives.
  template <class VectorAt>
  static ALWAYS_INLINE Vec merge_inputs(VectorAt vector_at) {
    if constexpr (kPaired) {
      return Vec(to_bfloat_pairs(vector_at(0), vector_at(1)));
    } else {
      return vector_at(0);
    }
  }

  explicit PackedHead(Index head_size)
      : head_size_(head_size),
        num_features_(round_up(head_size, kPadding)),
        key_stride_(round_up(num_features_ / kValuesPerInput, kLanes)) {}

  // The rows that a panel of queries, or of output, must have room for.
  Index panel_rows() const { return round_up(num_features_, kLanes); }
  // The rows that a panel of queries must fill.
  Index query_rows() const { return key_stride_; }

  // The result lasts until this thread packs another head.
  void pack(Rows keys, Rows values) {
    thread_local Scratch memory;
    const Index num_blocks = ceil_div(keys.count, kKeysPerBlock);
    const Index key_inputs = num_blocks * kKeysPerBlock * key_stride_;
    keys_ = memory.reserve<Input>(key_inputs + num_blocks * panel_rows() * kValueStride);
    values_ = keys_ + key_inputs;
    constexpr Index kKeysPerVector = kLanes * kValuesPerInput;
    for (Index first = 0; first < keys.count; first += kKeysPerVector) {
      prefetch_rows(keys, {first + kKeysPerVector, first + 2 * kKeysPerVector});
      pack_keys(keys, {first, first + kKeysPerVector});
      prefetch_rows(values, {first + kKeysPerVector, first + 2 * kKeysPerVector});
      pack_values(values, first);
    }
  }

  // In both, `keys` lie in one block, and start and end at multiples of `kPadding`.
  template <int Vectors>
  void compute_scores(Range keys, const Vec* queries, Vec* scores) const {
    multiply<Vectors>(keys_ + keys.first * key_stride_, key_stride_, keys.size(),
                      num_features_ / kValuesPerInput, queries, scores);
  }

  template <int Vectors>
  void compute_output(Range keys, const Vec* weights, Vec* output) const {
    multiply<Vectors>(values_at(keys.first), kValueStride, num_features_,
                      keys.size() / kValuesPerInput, weights, output);
  }

 private:
  static constexpr Index kValueStride = kKeysPerBlock / kValuesPerInput;

  Input* values_at(Index key) const {
    const Index block = key / kKeysPerBlock;
    return values_ + block * panel_rows() * kValueStride + key % kKeysPerBlock / kValuesPerInput;
  }

  // A head's rows are too far apart for the hardware's prefetcher.
  void prefetch_rows(Rows x, Range rows) const {
    for (Index row = rows.first; row < std::min(rows.end, x.count); ++row) {
      prefetch(x[row], head_size_);
    }
  }

  void pack_keys(Rows keys, Range rows) const {
    const Index stride = key_stride_;
    for (Index key = rows.first; key < rows.end; ++key) {
      const Index count = key < keys.count ? head_size_ : 0;
      Vec* target = reinterpret_cast<Vec*>(keys_ + key * stride);
      for (Index d = 0; d < stride * kValuesPerInput; d += kLanes * kValuesPerInput) {
        *target++ = load_inputs(keys[key] + d, count - d);
      }
    }
  }

  // Fills one vector of each feature's row.
  void pack_values(Rows values, Index first_key) const {
    Vec* target = reinterpret_cast<Vec*>(values_at(first_key));
    for (Index d = 0; d < num_features_; d += kLanes) {
      const auto load_row = [&, count = head_size_ - d](Index row) {
        return merge_inputs([&](Index i) {
          const Index key = first_key + row * kValuesPerInput + i;
          return key < values.count ? load(values[key] + d, count) : Vec{};
        });
      };
      transpose(load_row, [&](Index i, Vec x) { target[(d + i) * (kValueStride / kLanes)] = x; });
    }
  }

  // out[rows][Vectors] = x[rows][depth] * panel[depth][Vectors]
  template <int Vectors>
  __attribute__((noinline, flatten)) static void multiply(const Input* x, Index stride, Index rows,
                                                          Index depth, const Vec* panel, Vec* out) {
    if constexpr (kUsesAmx) {
      const amx::Accumulator<BFloatPair, Vectors> sums(amx::kMaxRows, amx::kTileRowBytes);
      for (Index row = 0; row < rows; row += amx::kMaxRows) {
        sums.clear();
        for (Index k = 0; k < depth; k += amx::kTileHeight) {
          const void* tiles[Vectors];
          for (int v = 0; v < Vectors; ++v) tiles[v] = panel + k * Vectors + v;
          sums.template add</*StreamsA=*/true>(x + row * stride + k, stride * sizeof(Input), tiles,
                                               Vectors * sizeof(Vec));
        }
        sums.store(out + row * Vectors, Vectors * sizeof(Vec));
      }
    } else {
      for_each_tile(rows, [&](auto height, Index row) {
        const Input* tile_rows = x + row * stride;
        const Prefetch next_rows{tile_rows + height * stride, height * Index(sizeof(Input))};
        if (!next_rows.address) __builtin_unreachable();
        Tile<height, 1, Vectors * kLanes> tile;
        tile.accumulate(tile_rows, stride, reinterpret_cast<const Input*>(panel), 0, depth,
                        next_rows);
        tile.for_each([&](int r, int v) { out[(row + r) * Vectors + v] = tile.sums[r][v]; });
      });
    }
  }

  Index head_size_;
  Index num_features_;  // with padding
  Index key_stride_;
  Input* keys_ = nullptr;    // [key][key_stride_]
  Input* values_ = nullptr;  // [block][panel_rows()][kValueStride]
};

}  // namespace manyrail
