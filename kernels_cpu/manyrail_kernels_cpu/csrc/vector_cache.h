// A cache of one vector for each entry (a token, or a span of them), as latent attention and the
// indexers keep, and the GEMM that they compute with.
//
// Both widen what they read to float32 first. Each value then takes part in many products, one for
// each head, so that costs little, and one GEMM serves every cache dtype.
#pragma once

#include <limits>

#include "cache.h"

namespace manyrail {

// One layer: [slots / panel_width][width][panel_width]. With a `panel_width` of 1, that is a row
// for each slot.
struct VectorCache {
  void* data;
  DType dtype;
  Index width;
  Index panel_width;  // divides `kCachePanel`

  // Starts to fetch the panel that starts at `first_slot`.
  void prefetch(Index first_slot) const;
  // Widens the panel that starts at `first_slot`.
  void read(Index first_slot, float* out) const;
  // The same, into `panel_width` of the columns of `out[width][kCachePanel]`.
  void read_columns(Index first_slot, float* out) const;
};

// A view of a matrix, which is transposed by swapping its sizes and its strides.
struct MatrixView {
  const float* data;
  Index rows;
  Index depth;
  Index row_stride;
  Index depth_stride;
};

// Where a column starts in `[panels][rows][kCachePanel]`.
inline Index column_offset(Index column, Index rows) {
  return column / kCachePanel * rows * kCachePanel + column % kCachePanel;
}

// out[panel][x.rows][kCachePanel] = x * panels[panel][x.depth][kCachePanel]
// Products are summed in blocks of `block_depth`, and then the blocks, which rounds less.
void multiply_panels(const MatrixView& x, const float* panels, Index num_panels, float* out,
                     Index block_depth = std::numeric_limits<Index>::max());

}  // namespace manyrail
