// A linear layer's packed weights.
//
// In a gated layer each panel holds kLanes columns of the gate beside the same columns of the up
// projection, so the epilogue applies the activation in registers.
#pragma once

#include "elementwise.h"
#include "thread_pool.h"
#include "tile.h"

namespace manyrail {

// Mirrored by `PackedLayer` in matrix.py, which fills it in.
struct PackedLayer {
  void* packed;
  const float* bias;
  Index columns;  // output features
  Index depth;    // input features
  DType dtype;
  Index gated;
  ActivationFunction activation;
  // Of quantized weights only: see quantized.h.
  Index group_size;   // a power of two, from 16 to 256
  DType scale_dtype;  // kInt8 if they are factored, and kNone if there are only `row_scales`
  Index has_offsets;
  Index code_shift;  // with factored offsets: added to each code before it is scaled
  Index quantize_inputs;
  const float* row_scales;   // or null: a second scale, for each row of the checkpoint's weight
  std::int8_t codebook[16];  // of kCodebook and kE2M1: the integer that each nibble stands for

  bool quantized() const { return dtype >= DType::kFp8 && dtype != DType::kInt16; }
  Index columns_per_panel() const { return gated ? kLanes : kPanelWidth; }
  Index num_panels() const { return ceil_div(columns, columns_per_panel()); }

  Range share_of_panels(Index part, Index num_parts) const {
    return {num_panels() * part / num_parts, num_panels() * (part + 1) / num_parts};
  }

  // The output column that the lower (0) or upper (1) half of a panel starts at.
  Index first_column(Index panel, Index half) const {
    return panel * columns_per_panel() + (gated ? 0 : half * kLanes);
  }

  // The row of the checkpoint's weight that a panel's column holds, or -1 for padding.
  Index source_row(Index panel, Index lane) const {
    const Index half = lane / kLanes;
    const Index column = first_column(panel, half) + lane % kLanes;
    return column < columns ? column + (gated ? half * columns : 0) : -1;
  }

  // Applies any row scales, bias and activation, and stores one panel of `rows` output rows.
  void epilogue(const Vec* sums, Index sums_stride, Index rows, Index panel, float* out) const;

  // Prefetches what that reads and writes. Unlike the weights, no stream leads there.
  ALWAYS_INLINE void prefetch_epilogue(Index rows, Index panel, float* out) const {
    const Index start = first_column(panel, 0);
    const Index width = columns_per_panel();
    for (const float* values : {row_scales, bias}) {
      if (!values) continue;
      prefetch(values + start, width);
      if (gated) prefetch(values + columns + start, width);
    }
    for (Index row = 0; row < rows; ++row) prefetch_for_writing(out + row * columns + start, width);
  }
};

// A view of `count` rows that lie `stride` elements apart.
struct Rows {
  const float* data;
  Index count;
  Index stride;

  const float* operator[](Index row) const { return data + row * stride; }
};

// Computes the output columns that lie in `panels`. Defined in linear.cpp.
void multiply(const ThreadPool& pool, const PackedLayer& layer, Range panels, Rows x, float* out);

// The same interface for each kind of weight: see dense.cpp and quantized.cpp.
namespace dense {
Index panel_bytes(const PackedLayer& layer);
void multiply(const ThreadPool& pool, const PackedLayer& layer, Range panels, Rows x, float* out);
void read_column(const PackedLayer& layer, Index column, float* out);
}  // namespace dense

namespace int16 {  // int16_gemm.cpp. Its columns cannot be read back
Index panel_bytes(const PackedLayer& layer);
void multiply(const ThreadPool& pool, const PackedLayer& layer, Range panels, Rows x, float* out);
}  // namespace int16

namespace quantized {
Index panel_bytes(const PackedLayer& layer);
void multiply(const ThreadPool& pool, const PackedLayer& layer, Range panels, Rows x, float* out);
void read_column(const PackedLayer& layer, Index column, float* out);
}  // namespace quantized

}  // namespace manyrail
