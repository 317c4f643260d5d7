// The GEMM microkernel, which linear layers and both matmuls of attention use.
//
// C[M][N] += A[M][K] * B[K][N], where "rows" is M, "columns" is N and "depth" is K. B is packed
// into panels: `kPanelWidth` columns wide (`kCachePanel` in the KV cache), row after row. Each
// element of C has one accumulator, which adds its products in order of K. The shape of a tile
// decides only which elements are in registers together, so it never changes a result.
#pragma once

#include <type_traits>

#include "vec.h"

namespace manyrail {

constexpr Index kPanelWidth = 2 * kLanes;
constexpr int kTileRows = kRegisters == 16 ? 6 : 8;  // two accumulators each, and room for operands

// A panel row of bfloat16 whose columns c and c + kLanes share a word, so that one shift and one
// mask widen all of it.
struct InterleavedBFloat {
  std::uint16_t bits;
};

// Loads a vector of weights: as floats, or as the raw bits of bfloat16 pairs.
template <class Weight>
ALWAYS_INLINE Vec load_weights(const Weight* row) {
  if constexpr (std::is_same_v<Weight, BFloatPair>) {
    return read_as<Vec>(row);
  } else {
    return load(row);
  }
}

template <class Weight>
ALWAYS_INLINE void load_panel_row(const Weight* row, Vec& low, Vec& high) {
  if constexpr (std::is_same_v<Weight, InterleavedBFloat>) {
    const VecU32 words = read_as<VecU32>(row);
    low = Vec(words << 16);
    high = Vec(words & 0xffff0000);
  } else {
    low = load_weights(row);
    high = load_weights(row + kLanes);
  }
}

ALWAYS_INLINE Vec multiply_add(const float* x, Vec weights, Vec sums) {
  return fma(splat(*x), weights, sums);
}

ALWAYS_INLINE Vec multiply_add(const BFloatPair* x, Vec weights, Vec sums) {
  return dot_bfloats(sums, VecU32(weights), VecU32{} + read_as<std::uint32_t>(x));
}

// What to prefetch while a tile is computed: `address` advances by `step` bytes for each k.
struct Prefetch {
  const void* address = nullptr;
  Index step = 0;
};

// A register tile of accumulators: `Rows` by `Panels` panels, each one or two vectors wide.
template <int Rows, int Panels = 1, Index Width = kPanelWidth>
struct Tile {
  static constexpr int kVectors = Width / kLanes;

  Vec sums[Rows][kVectors * Panels] = {};

  // sums += x[Rows][depth] * panels[Panels][depth][Width], in floats or in pairs of bfloat16.
  // `x_step` is the stride of x along K, which is not 1 if x is transposed.
  template <class Input, class Weight>
  ALWAYS_INLINE void accumulate(const Input* x, Index x_stride, const Weight* panels,
                                Index panel_stride, Index depth, Prefetch prefetch = {},
                                Index x_step = 1) {
    auto next = reinterpret_cast<std::uintptr_t>(prefetch.address);  // may run past any object
#pragma GCC unroll 2
    for (Index k = 0; k < depth; ++k, next += prefetch.step) {
#pragma GCC unroll 8
      for (int p = 0; p < Panels; ++p) {
        if (prefetch.address) {
          __builtin_prefetch(reinterpret_cast<void*>(next + p * panel_stride * sizeof(Weight)));
        }
        const Weight* row = panels + p * panel_stride + k * Width;
        Vec low, high;
        if constexpr (kVectors == 2) {
          load_panel_row(row, low, high);
        } else {
          low = load_weights(row);
        }
#pragma GCC unroll 8
        for (int r = 0; r < Rows; ++r) {
          const Input* value = x + r * x_stride + k * x_step;
          Vec* row_sums = sums[r] + kVectors * p;
          row_sums[0] = multiply_add(value, low, row_sums[0]);
          if constexpr (kVectors == 2) row_sums[1] = multiply_add(value, high, row_sums[1]);
        }
      }
    }
  }

  // Calls `body(row, vector)` for each sum, unrolled so that the sums can stay in registers.
  template <class Body>
  static ALWAYS_INLINE void for_each(Body body) {
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors * Panels; ++v) body(r, v);
    }
  }

  ALWAYS_INLINE void add(const Tile& other) {
    for_each([&](int r, int v) { sums[r][v] += other.sums[r][v]; });
  }
};

// Calls `body` with `count`, from 1 to Max, as a compile-time constant.
template <int Max, class Body>
ALWAYS_INLINE void dispatch_constant(Index count, Body body) {
  if (count == Max) return body(std::integral_constant<int, Max>{});
  if constexpr (Max > 1) dispatch_constant<Max - 1>(count, body);
}

// The same for a power of two.
template <int Max, class Body>
ALWAYS_INLINE void dispatch_power_of_two(Index count, Body body) {
  if (count == Max) return body(std::integral_constant<int, Max>{});
  if constexpr (Max > 1) dispatch_power_of_two<Max / 2>(count, body);
}

// Splits `rows` into the fewest tiles, and calls `body(height, first_row)` for each. The heights
// are balanced, since a short last tile has too few accumulators to hide the latency of an FMA.
template <int MaxRows = kTileRows, class Body>
ALWAYS_INLINE void for_each_tile(Index rows, Body body) {
  const Index num_tiles = ceil_div(rows, MaxRows);
  if (num_tiles == 0) return;
  const Index least_height = rows / num_tiles;
  for (Index tile = 0, first = 0; tile < num_tiles; ++tile) {
    const Index height = least_height + (tile < rows % num_tiles);
    dispatch_constant<MaxRows>(height, [&](auto constant) { body(constant, first); });
    first += height;
  }
}

}  // namespace manyrail
