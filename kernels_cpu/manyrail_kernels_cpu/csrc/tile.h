// The one inner loop, under linear layers and under both products of attention.
//
// The right-hand matrix is stored in panels: `kPanel` columns, row after row. Each output element
// has one accumulator, which takes its products in order of depth. The shape of the tile decides
// only which elements are in registers together, so it cannot change a bit of any of them.
#pragma once

#include <type_traits>

#include "vec.h"

namespace manyrail {

constexpr Index kPanel = 2 * kLanes;
constexpr int kTileRows = kRegisters == 16 ? 6 : 8;  // two accumulators each, and room for operands

// A panel row of bfloat16 whose columns c and c + kLanes share a word, so that one shift and one
// mask widen all of it.
struct InterleavedBFloat {
  std::uint16_t bits;
};

// As a multiplier takes them: floats, or pairs of bfloat16 in the place of floats.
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
    const Words words = read_as<Words>(row);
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
  return dot_bfloats(sums, Words(weights), Words{} + read_as<std::uint32_t>(x));
}

// Memory to fetch while a tile is computed: `step` bytes further on for each step of depth.
struct Lookahead {
  const void* address = nullptr;
  Index step = 0;
};

// Panels may also be one vector wide.
template <int Rows, int Panels = 1, Index Width = kPanel>
struct Tile {
  static constexpr int kVectors = Width / kLanes;

  Vec sums[Rows][kVectors * Panels] = {};

  // sums += x[Rows][depth] * panels[Panels][depth][Width], in floats or in pairs of bfloat16
  template <class Input, class Weight>
  ALWAYS_INLINE void accumulate(const Input* x, Index x_stride, const Weight* panels,
                                Index panel_stride, Index depth, Lookahead ahead = {}) {
    auto next = reinterpret_cast<std::uintptr_t>(ahead.address);  // may run past any object
#pragma GCC unroll 2
    for (Index k = 0; k < depth; ++k, next += ahead.step) {
#pragma GCC unroll 8
      for (int p = 0; p < Panels; ++p) {
        if (ahead.address) {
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
          const Input* value = x + r * x_stride + k;
          Vec* own = sums[r] + kVectors * p;
          own[0] = multiply_add(value, low, own[0]);
          if constexpr (kVectors == 2) own[1] = multiply_add(value, high, own[1]);
        }
      }
    }
  }

  // Calls `body(row, vector)` for each sum, unrolled so that the sums can stay in registers.
  template <class Body>
  static ALWAYS_INLINE void each(Body body) {
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors * Panels; ++v) body(r, v);
    }
  }

  ALWAYS_INLINE void add(const Tile& other) {
    each([&](int r, int v) { sums[r][v] += other.sums[r][v]; });
  }
};

// Calls `body` with `count`, from 1 to Most, as a compile-time constant.
template <int Most, class Body>
ALWAYS_INLINE void with_constant(Index count, Body body) {
  if (count == Most) return body(std::integral_constant<int, Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(count, body);
}

// Covers `rows` with the fewest tiles, of even heights: a short last tile would leave the
// multipliers waiting on one another. Calls `body(height, first_row)` for each.
template <int MostRows = kTileRows, class Body>
ALWAYS_INLINE void for_each_tile(Index rows, Body body) {
  for (Index first = 0, left = ceil_div(rows, MostRows); left > 0; --left) {
    const Index height = ceil_div(rows - first, left);
    with_constant<MostRows>(height, [&](auto constant) { body(constant, first); });
    first += height;
  }
}

}  // namespace manyrail
