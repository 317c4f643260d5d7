// A linear layer, and the order in which threads and tiles cover its product.
//
// Threads split rows and columns, never depth. In a gated layer each panel holds kLanes columns of
// the gate beside the same columns of the up projection, so the activation is applied in registers.
#pragma once

#include "functions.h"
#include "team.h"
#include "tile.h"

namespace manyrail {

// Filled in by matrix.py, which mirrors it.
struct Layer {
  void* packed;
  const float* bias;
  Index columns, depth;
  DType dtype;
  Index gated;
  Activation activation;
  // Of quantized weights only. The group size is a multiple of 16.
  Index group_size;
  DType scale_dtype;
  Index has_offsets, round_inputs;
  std::int8_t levels[16];  // of kLevels: the int8 code that each nibble stands for

  bool quantized() const { return dtype >= DType::kFp8; }
  Index per_panel() const { return gated ? kLanes : kPanel; }
  Index panels() const { return ceil_div(columns, per_panel()); }

  // The output column that the lower (0) or upper (1) half of a panel starts at.
  Index first(Index panel, Index half) const {
    return panel * per_panel() + (gated ? 0 : half * kLanes);
  }

  // The row of the checkpoint's weight that a panel's column holds, or -1 for padding.
  Index source(Index panel, Index lane) const {
    const Index half = lane / kLanes, column = first(panel, half) + lane % kLanes;
    return column < columns ? column + (gated ? half * columns : 0) : -1;
  }

  // Writes one panel of some rows of the output, from each row's lower and upper sums.
  void finish(const Vec* sums, Index sums_stride, Index rows, Index panel, float* out) const;
};

// Rows that lie `stride` apart.
template <class Input>
struct RowsOf {
  const Input* data;
  Index count, stride;

  const Input* operator[](Index row) const { return data + row * stride; }
};

using Rows = RowsOf<float>;

// A product's inputs in a narrower form, `per_row` items for each row, which every thread can read.
// Calls `round(row, items)` for each row.
template <class Item, class Round>
RowsOf<Item> round_rows(const Team& team, Index rows, Index per_row, Round round) {
  Item* items;
  const auto round_row = [&](Index row) { round(row, items + row * per_row); };
  if (rows <= 2) {  // each thread rounds for itself sooner than it could wait for the others
    thread_local Scratch memory;
    items = memory.take<Item>(rows * per_row);
    for (Index row = 0; row < rows; ++row) round_row(row);
  } else {
    items = team.shared<Item>(Team::kForLayer, rows * per_row);
    team.each(rows, round_row);
    team.wait();
  }
  return {items, rows, per_row};
}

// linear.cpp: the columns of the product that lie in these panels.
void multiply(const Team& team, const Layer& layer, Range panels, Rows x, float* out);

// What each kind of weight gives: dense.cpp, and quantized.cpp.
namespace dense {
Index panel_bytes(const Layer& layer);
void multiply(const Team& team, const Layer& layer, Range panels, Rows x, float* out);
void read_column(const Layer& layer, Index column, float* out);
// Multiplies by one panel of floats, as if it were the layer's.
void multiply_panel(const Layer& layer, const float* floats, Index panel, Rows x, float* out);
}  // namespace dense

namespace quantized {
Index panel_bytes(const Layer& layer);
void multiply(const Team& team, const Layer& layer, Range panels, Rows x, float* out);
void read_column(const Layer& layer, Index column, float* out);
}  // namespace quantized

// Calls `body(first_row, rows, panel)` for blocks of rows that stay in L2 while the panels pass.
template <int TileRows, class Body>
void for_each_block(const Team& team, Index rows, Index row_bytes, Range panels, Body body) {
  constexpr Index kBlockBytes = 288 * 1024;
  const Index most = std::max<Index>(8, kBlockBytes / row_bytes / TileRows) * TileRows;
  const Index height = round_up(ceil_div(rows, ceil_div(rows, most)), TileRows);
  const Index count = panels.size();
  team.deal(ceil_div(rows, height) * count, count, [&](Index task) {
    const Index row = task / count * height;
    body(row, std::min(height, rows - row), panels.first + task % count);
  });
}

// Covers a product with its `tile<Height, Panels>(row, panel, panels_apart, ahead)`, which fetches
// `ahead.step` bytes from `ahead.address` on for each of the `steps()` that it takes through a
// panel.
template <class Product>
class Tiling {
 public:
  explicit Tiling(const Product& product) : product_(product) {}

  void run(const Team& team, Index rows, Range panels) const {
    if (rows > Product::kRows) {
      return for_each_block<Product::kRows>(
          team, rows, product_.row_bytes(), panels,
          [&](Index row, Index height, Index panel) { reuse(row, height, panel); });
    }
    // While memory is the limit, each thread reads one unbroken stretch of the weights.
    team.split(panels.size(), [&](Index first, Index last) {
      Index panel = panels.first + first;
      const Index end = panels.first + last;
      if (rows <= 2)
        return with_constant<2>(rows, [&](auto height) { stream<height>(panel, end); });
      for (; panel < end; ++panel) reuse(0, rows, panel);
    });
  }

 private:
  // The best on Zen 5 for AVX-512, and on Zen 3 for the others.
  static constexpr int kStreams = kLanes == 16 ? 2 : 4;
  static constexpr Index kStreamAheadBytes = kLanes == 16 ? 2048 : 512;

  const char* start_of(Index panel) const {
    return static_cast<const char*>(product_.layer.packed) + panel * product_.panel_bytes();
  }

  // Memory is at its fastest when a thread reads in several places at once.
  template <int Height, int Streams = kStreams / Height>
  void stream(Index first, Index end) const {
    const Index apart = (end - first) / Streams;
    const Index step = ceil_div(product_.panel_bytes(), product_.steps());
    for (Index i = 0; apart && i < kStreamAheadBytes; i += kCacheLine) {
      for (int s = 0; s < Streams; ++s) __builtin_prefetch(start_of(first + s * apart) + i);
    }
    for (Index panel = first; panel < first + apart; ++panel) {
      product_.template tile<Height, Streams>(0, panel, apart,
                                              {start_of(panel) + kStreamAheadBytes, step});
    }
    if constexpr (Streams > 1) stream<Height, Streams / 2>(first + Streams * apart, end);
  }

  // More rows reuse a panel from the cache, and each of their tiles fetches a share of the next.
  void reuse(Index row, Index rows, Index panel) const {
    const Index steps = product_.steps();
    const Index step = ceil_div(product_.panel_bytes(), steps * ceil_div(rows, Product::kRows));
    const char* next = start_of(panel + 1);
    for_each_tile<Product::kRows>(rows, [&](auto height, Index first) {
      product_.template tile<height, 1>(row + first, panel, 0, {next, step});
      next += step * steps;
    });
  }

  const Product& product_;
};

}  // namespace manyrail
