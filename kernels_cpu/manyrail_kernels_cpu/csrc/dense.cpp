// Layers whose weights are floats, packed into panels at the checkpoint's width.
#include "kernels.h"

namespace manyrail {
namespace {

// Depth is summed in stretches at fixed positions: one long sum would lose too many digits.
constexpr Index kStretch = 1024;

template <class Stored>
using Packed = std::conditional_t<std::is_same_v<Stored, BFloat>, PairedBFloat, Stored>;

// Where a panel row keeps its column number `lane`.
template <class Stored>
constexpr Index place_of(Index lane) {
  return std::is_same_v<Stored, BFloat> ? lane % kLanes * 2 + lane / kLanes : lane;
}

template <class Weight>
struct Product {
  static constexpr int kRows = kTileRows;

  const Layer& layer;
  Rows x;
  float* out;

  Index steps() const { return layer.depth; }
  Index row_bytes() const { return layer.depth * sizeof(float); }
  Index panel_bytes() const { return layer.depth * kPanel * sizeof(Weight); }

  template <int Height, int Panels>
  void tile(Index row, Index panel, Index apart, Lookahead ahead) const {
    const Weight* weights = static_cast<const Weight*>(layer.packed) + panel * layer.depth * kPanel;
    tile_from<Height, Panels>(weights, row, panel, apart, ahead);
  }

  template <int Height, int Panels>
  __attribute__((noinline, flatten)) void tile_from(const Weight* weights, Index row, Index panel,
                                                    Index apart, Lookahead ahead) const {
    const Index depth = layer.depth;
    Tile<Height, Panels> tile;
    for (Index k = 0; k < depth; k += kStretch) {
      const Lookahead from{static_cast<const char*>(ahead.address) + k * ahead.step, ahead.step};
      if (!from.address) __builtin_unreachable();
      Tile<Height, Panels> part;
      part.accumulate(x[row] + k, x.stride, weights + k * kPanel, apart * depth * kPanel,
                      std::min(kStretch, depth - k), from);
      tile.add(part);
    }
    for (int p = 0; p < Panels; ++p) {
      layer.finish(tile.sums[0] + 2 * p, 2 * Panels, Height, panel + p * apart,
                   out + row * layer.columns);
    }
  }
};

template <class Stored>
void pack_panel(const Layer& layer, const Stored* weight, Index panel) {
  const Index depth = layer.depth;
  for (Index lane = 0; lane < kPanel; ++lane) {
    const Index source = layer.source(panel, lane);
    if (source < 0) continue;  // packed memory starts as zeros
    Stored* target = static_cast<Stored*>(layer.packed) + panel * depth * kPanel;
    for (Index k = 0; k < depth; ++k) {
      target[k * kPanel + place_of<Stored>(lane)] = weight[source * depth + k];
    }
  }
}

}  // namespace

bool pack_dense(const Team& team, const Layer* layer, const void* weight) {
  with_dtype(layer->dtype, [&](auto stored) {
    const auto* values = static_cast<const decltype(stored)*>(weight);
    team.each(layer->panels(), [&](Index panel) { pack_panel(*layer, values, panel); });
  });
  return true;
}

Index dense::panel_bytes(const Layer& layer) {
  return layer.depth * kPanel * (layer.dtype == DType::kFloat32 ? 4 : 2);
}

void dense::multiply(const Team& team, const Layer& layer, Rows x, float* out) {
  with_dtype(layer.dtype, [&](auto stored) {
    const Product<Packed<decltype(stored)>> product{layer, x, out};
    Tiling(product).run(team, x.count);
  });
}

void dense::multiply_panel(const Layer& layer, const float* floats, Index panel, Rows x,
                           float* out) {
  const Product<float> product{layer, x, out};
  for_each_tile(x.count, [&](auto height, Index row) {
    product.tile_from<height, 1>(floats, row, panel, 0, {floats, 0});
  });
}

void dense::read_column(const Layer& layer, Index column, float* out) {
  with_dtype(layer.dtype, [&](auto stored) {
    const auto* table = static_cast<const Packed<decltype(stored)>*>(layer.packed);
    const Index panel = column / kPanel, lane = column % kPanel;
    for (Index k = 0; k < layer.depth; ++k) {
      Vec low, high;
      load_panel_row(table + (panel * layer.depth + k) * kPanel, low, high);
      out[k] = (lane < kLanes ? low : high)[lane % kLanes];
    }
  });
}

}  // namespace manyrail
