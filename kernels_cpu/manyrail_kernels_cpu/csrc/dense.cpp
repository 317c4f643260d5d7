// Layers whose weights are floats, packed into panels at the checkpoint's width.
#include "kernels.h"

namespace manyrail {
namespace {

// Depth is summed in stretches at fixed positions: one long sum would lose too many digits.
constexpr Index kStretch = 1024;

template <class T>
ALWAYS_INLINE void keep_in_memory(T& value) {
  asm("" : "+m"(value));
}

// Calls `body` with a value of the type that the layer's panels hold.
template <class Body>
void with_weight(const Layer& layer, Body body) {
  if constexpr (kBFloatDots) {
    if (layer.dtype == DType::kBFloatPairs) return body(BFloatPair{});
  }
  if (layer.dtype == DType::kBFloat16) return body(InterleavedBFloat{});
  if (layer.dtype == DType::kFloat16) return body(Half{});
  body(float{});
}

// Where a panel keeps the checkpoint's values.
template <class Weight>
struct Panel {
  static constexpr bool kPaired = std::is_same_v<Weight, BFloatPair>;
  static constexpr bool kInterleaved = std::is_same_v<Weight, InterleavedBFloat>;
  static constexpr Index kDepthPerRow = kPaired ? 2 : 1;
  using Value = std::conditional_t<kPaired || kInterleaved, BFloat, Weight>;

  static Index rows(const Layer& layer) { return ceil_div(layer.depth, kDepthPerRow); }
  static Index bytes(const Layer& layer) { return rows(layer) * kPanel * sizeof(Weight); }

  static Value* values(const Layer& layer, Index panel) {
    return reinterpret_cast<Value*>(static_cast<char*>(layer.packed) + panel * bytes(layer));
  }

  static constexpr Index place(Index k, Index lane) {
    if (kPaired) return (k / 2 * kPanel + lane) * 2 + k % 2;
    return k * kPanel + (kInterleaved ? lane % kLanes * 2 + lane / kLanes : lane);
  }
};

template <class Weight>
struct Product {
  using Input = std::conditional_t<Panel<Weight>::kPaired, BFloatPair, float>;
  static constexpr int kRows = kTileRows;
  static constexpr Index kStretchSteps = kStretch / Panel<Weight>::kDepthPerRow;

  const Layer& layer;
  RowsOf<Input> x;
  float* out;

  Index steps() const { return Panel<Weight>::rows(layer); }
  Index row_bytes() const { return steps() * sizeof(Input); }
  Index panel_bytes() const { return Panel<Weight>::bytes(layer); }

  template <int Height, int Panels>
  void tile(Index row, Index panel, Index apart, Lookahead ahead) const {
    const Weight* weights = static_cast<const Weight*>(layer.packed) + panel * steps() * kPanel;
    tile_from<Height, Panels>(weights, row, panel, apart, ahead);
  }

  template <int Height, int Panels>
  __attribute__((noinline, flatten)) void tile_from(const Weight* weights, Index row, Index panel,
                                                    Index apart, Lookahead ahead) const {
    const Index depth = steps();
    Tile<Height, Panels> tile;
    keep_in_memory(tile);  // in registers, it would crowd out the operands
    for (Index k = 0; k < depth; k += kStretchSteps) {
      const Lookahead from{static_cast<const char*>(ahead.address) + k * ahead.step, ahead.step};
      if (!from.address) __builtin_unreachable();
      Tile<Height, Panels> part;
      part.accumulate(x[row] + k, x.stride, weights + k * kPanel, apart * depth * kPanel,
                      std::min(kStretchSteps, depth - k), from);
      tile.add(part);
      keep_in_memory(tile);
    }
    for (int p = 0; p < Panels; ++p) {
      layer.finish(tile.sums[0] + 2 * p, 2 * Panels, Height, panel + p * apart,
                   out + row * layer.columns);
    }
  }
};

// The inputs, in the form that multiplies such weights.
template <class Weight>
auto inputs_for(const Team& team, const Layer& layer, Rows x) {
  if constexpr (Panel<Weight>::kPaired) {
    // An odd number of cache lines, or a tile's rows would compete for the same few sets.
    const Index stride = (ceil_div(layer.depth, 2 * kLanes) | 1) * kLanes;
    return round_rows<BFloatPair>(team, x.count, stride, [&](Index row, BFloatPair* pairs) {
      round_to_pairs(x[row], layer.depth, pairs);
    });
  } else {
    return x;
  }
}

template <class Panel>
void pack_panel(const Layer& layer, const typename Panel::Value* weight, Index panel) {
  auto* values = Panel::values(layer, panel);
  for (Index lane = 0; lane < kPanel; ++lane) {
    const Index source = layer.source(panel, lane);
    if (source < 0) continue;  // packed memory starts as zeros
    for (Index k = 0; k < layer.depth; ++k) {
      values[Panel::place(k, lane)] = weight[source * layer.depth + k];
    }
  }
}

}  // namespace

bool pack_dense(const Team& team, const Layer* layer, const void* weight) {
  with_weight(*layer, [&](auto type) {
    using Packed = Panel<decltype(type)>;
    const auto* values = static_cast<const typename Packed::Value*>(weight);
    team.each(layer->panels(), [&](Index panel) { pack_panel<Packed>(*layer, values, panel); });
  });
  return true;
}

Index dense::panel_bytes(const Layer& layer) {
  Index bytes;
  with_weight(layer, [&](auto type) { bytes = Panel<decltype(type)>::bytes(layer); });
  return bytes;
}

void dense::multiply(const Team& team, const Layer& layer, Range panels, Rows x, float* out) {
  with_weight(layer, [&](auto type) {
    using Weight = decltype(type);
    const Product<Weight> product{layer, inputs_for<Weight>(team, layer, x), out};
    Tiling(product).run(team, x.count, panels);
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
  with_weight(layer, [&](auto type) {
    using Packed = Panel<decltype(type)>;
    const auto* values = Packed::values(layer, column / kPanel);
    for (Index k = 0; k < layer.depth; ++k)
      out[k] = widen(values[Packed::place(k, column % kPanel)]);
  });
}

}  // namespace manyrail
