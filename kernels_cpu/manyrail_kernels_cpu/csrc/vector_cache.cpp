// Writes and reads a `VectorCache`, and multiplies by what was read.
#include "vector_cache.h"

#include "kernels.h"
#include "paged_batch.h"

namespace manyrail {
namespace {

// Calls `body` with `data` as a pointer to the type that `dtype` names.
template <class Body>
void dispatch_stored_type(void* data, DType dtype, Body body) {
  if (dtype == DType::kBFloat16) return body(static_cast<BFloat*>(data));
  if (dtype == DType::kFloat16) return body(static_cast<Half*>(data));
  if (dtype == DType::kFp8) return body(static_cast<Fp8*>(data));
  body(static_cast<float*>(data));
}

template <class Stored>
void widen_values(const Stored* values, Index count, float* out) {
  const Index whole = count / kLanes * kLanes;
  for (Index i = 0; i < whole; i += kLanes) store(out + i, load(values + i));
  if (whole == count) return;
  Stored tail[kLanes] = {};
  std::copy(values + whole, values + count, tail);
  store(out + whole, load(tail), count - whole);
}

template <int Height, int Panels>
__attribute__((noinline, flatten)) void multiply_tile(const MatrixView& x, Index row,
                                                      const float* panels, Index block_depth,
                                                      float* out) {
  using Sums = Tile<Height, Panels, kCachePanel>;
  const Index out_panel_stride = x.rows * kCachePanel;
  const auto target = [&](int r, int v) {
    float* panel = out + v / Sums::kVectors * out_panel_stride;
    return panel + (row + r) * kCachePanel + v % Sums::kVectors * kLanes;
  };
  Index first = 0;
  do {  // a depth of 0 gives zeros
    Sums tile;
    tile.accumulate(x.data + row * x.row_stride + first * x.depth_stride, x.row_stride,
                    panels + first * kCachePanel, x.depth * kCachePanel,
                    std::min(block_depth, x.depth - first), {}, x.depth_stride);
    if (first > 0) tile.for_each([&](int r, int v) { tile.sums[r][v] += load(target(r, v)); });
    tile.for_each([&](int r, int v) { store(target(r, v), tile.sums[r][v]); });
    first += block_depth;
  } while (first < x.depth);
}

}  // namespace

void VectorCache::prefetch(Index first_slot) const {
  Index slot_bytes = 0;
  dispatch_stored_type(data, dtype, [&](auto* values) { slot_bytes = width * sizeof *values; });
  // Not in the lambda: GCC drops the call of one that does nothing but prefetch.
  const char* panel = static_cast<const char*>(data) + first_slot * slot_bytes;
  for (Index i = 0; i < panel_width * slot_bytes; i += kCacheLine) __builtin_prefetch(panel + i);
}

void VectorCache::read(Index first_slot, float* out) const {
  dispatch_stored_type(data, dtype, [&](const auto* values) {
    widen_values(values + first_slot * width, panel_width * width, out);
  });
}

void VectorCache::read_columns(Index first_slot, float* out) const {
  if (panel_width == kCachePanel) return read(first_slot, out);
  thread_local Scratch memory;
  float* panel = memory.reserve<float>(width * panel_width);
  read(first_slot, panel);
  dispatch_power_of_two<kCachePanel / 2>(panel_width, [&](auto columns) {
    for (Index d = 0, depth = width; d < depth; ++d) {
      std::memcpy(out + d * kCachePanel, panel + d * columns, columns * sizeof(float));
    }
  });
}

void multiply_panels(const MatrixView& x, const float* panels, Index num_panels, float* out,
                     Index block_depth) {
  constexpr Index kPanelsPerTile = kPanelWidth / kCachePanel;
  for_each_tile(x.rows, [&](auto height, Index row) {
    for (Index p = 0; p < num_panels; p += kPanelsPerTile) {
      dispatch_constant<kPanelsPerTile>(std::min(kPanelsPerTile, num_panels - p), [&](auto count) {
        multiply_tile<decltype(height)::value, count>(x, row, panels + p * x.depth * kCachePanel,
                                                      block_depth, out + p * x.rows * kCachePanel);
      });
    }
  });
}

// Stores the `count` values of each token that ends a span in its entry, from `first_feature` on.
bool write_vectors(const ThreadPool& pool, void* cache, DType dtype, Index width, Index panel_width,
                   Index first_feature, Index count, const float* x, Index tokens, Index x_stride,
                   const int32_t* slots, const int32_t* query_starts, const int32_t* lengths,
                   const int32_t* block_tables, Index table_width, Index sequences,
                   Index block_size, Index span) {
  const EntryBatch batch{{query_starts, lengths, block_tables, table_width, sequences, block_size},
                         span};
  dispatch_stored_type(cache, dtype, [&](auto* values) {
    pool.parallel_for(tokens, [&](Index token) {
      if (slots[token] < 0 || !batch.ends_span(token)) return;
      const Index slot = batch.to_entry_slot(slots[token]);
      const Index column = slot % panel_width;
      auto* target = values + (slot - column) * width + first_feature * panel_width + column;
      for (Index d = 0; d < count; ++d) {
        convert_and_store(x[token * x_stride + d], target + d * panel_width);
      }
    });
  });
  return true;
}

}  // namespace manyrail
