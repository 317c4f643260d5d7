// GEMM with floating-point weights, which are packed into panels in the checkpoint's dtype.
#include "amx_gemm.h"
#include "float_gemm.h"
#include "kernels.h"

namespace manyrail {
namespace {

constexpr Index kSlabDepth = 512;

// Calls `body` with a value of the type that the layer's panels hold.
template <class Body>
void dispatch_weight_type(const PackedLayer& layer, Body body) {
  if constexpr (kHasBFloatDot) {
    if (layer.dtype == DType::kBFloatPairs) return body(BFloatPair{});
  }
  if (layer.dtype == DType::kBFloat16) return body(InterleavedBFloat{});
  if (layer.dtype == DType::kFloat16) return body(Half{});
  body(float{});
}

// The memory layout of a panel of `Weight`.
template <class Weight>
struct PanelLayout {
  static constexpr bool kPaired = std::is_same_v<Weight, BFloatPair>;
  static constexpr bool kInterleaved = std::is_same_v<Weight, InterleavedBFloat>;
  static constexpr Index kDepthPerRow = kPaired ? 2 : 1;
  using Value = std::conditional_t<kPaired || kInterleaved, BFloat, Weight>;

  static constexpr bool kUsesAmx = kHasAmx && kPaired;
  using Microkernel =
      std::conditional_t<kUsesAmx, amx::BFloatGemm<kSlabDepth>, FloatGemm<Weight, kSlabDepth>>;

  static Index rows(const PackedLayer& layer) {
    return round_up(ceil_div(layer.depth, kDepthPerRow), kUsesAmx ? amx::kTileHeight : 1);
  }

  static Index bytes(const PackedLayer& layer) {
    return rows(layer) * kPanelWidth * sizeof(Weight);
  }

  static Value* values(const PackedLayer& layer, Index panel) {
    return reinterpret_cast<Value*>(static_cast<char*>(layer.packed) + panel * bytes(layer));
  }

  // The index in a panel of the weight at depth `k` in column `lane`.
  static constexpr Index index_of(Index k, Index lane) {
    if (kPaired) return (k / 2 * kPanelWidth + lane) * 2 + k % 2;
    return k * kPanelWidth + (kInterleaved ? lane % kLanes * 2 + lane / kLanes : lane);
  }
};

// The microkernel reads dense panels where they are stored.
template <class Weight>
class DenseGemm : public PanelLayout<Weight>::Microkernel {
 public:
  static constexpr int kStreamedRows = kTileRows;

  DenseGemm(const ThreadPool& pool, const PackedLayer& layer, Rows x)
      : PanelLayout<Weight>::Microkernel(pool, x, layer.depth), layer_(layer) {}

  Index slab_bytes(Index slab) const { return this->steps(slab) * kStepBytes; }

  const char* slab_address(Index panel, Index slab) const {
    return static_cast<const char*>(layer_.packed) + panel * panel_bytes() + slab * kSlabBytes;
  }

  const Weight* load_slab(Index panel, Index slab) const {
    return reinterpret_cast<const Weight*>(slab_address(panel, slab));
  }

  template <int MaxRows, int Panels>
  void stream(Index panel, Index panel_stride, Index prefetch_distance, float* out) const {
    dispatch_constant<MaxRows>(this->inputs.num_rows(), [&](auto height) {
      PanelSums sums[height * Panels] = {};
      for (Index slab = 0; slab < this->inputs.num_slabs(); ++slab) {
        const Prefetch prefetch{slab_address(panel, slab) + prefetch_distance, kStepBytes};
        this->template accumulate<height, Panels>(load_slab(panel, slab), 0, slab, sums, prefetch,
                                                  panel_stride * panel_bytes() / sizeof(Weight));
      }
      for (int p = 0; p < Panels; ++p)
        layer_.epilogue(sums[p], 2 * Panels, height, panel + p * panel_stride, out);
    });
  }

 private:
  static constexpr Index kStepBytes = kPanelWidth * sizeof(Weight);
  static constexpr Index kSlabBytes = kSlabDepth / PanelLayout<Weight>::kDepthPerRow * kStepBytes;

  Index panel_bytes() const { return PanelLayout<Weight>::bytes(layer_); }

  const PackedLayer& layer_;
};

template <class PanelLayout>
void pack_panel(const PackedLayer& layer, const typename PanelLayout::Value* weight, Index panel) {
  constexpr Index kChunk = 64;  // of K, so that the rows being filled stay in L1
  auto* values = PanelLayout::values(layer, panel);
  for (Index first = 0; first < layer.depth; first += kChunk) {
    const Index end = std::min(first + kChunk, layer.depth);
    for (Index lane = 0; lane < kPanelWidth; ++lane) {
      const Index row = layer.source_row(panel, lane);
      if (row < 0) continue;  // packed memory starts as zeros
      const auto* source = weight + row * layer.depth;
      for (Index k = first; k < end; ++k) values[PanelLayout::index_of(k, lane)] = source[k];
    }
  }
}

}  // namespace

bool pack_dense(const ThreadPool& pool, const PackedLayer* layer, const void* weight) {
  dispatch_weight_type(*layer, [&](auto type) {
    using Packed = PanelLayout<decltype(type)>;
    const auto* values = static_cast<const typename Packed::Value*>(weight);
    pool.parallel_for(layer->num_panels(),
                      [&](Index panel) { pack_panel<Packed>(*layer, values, panel); });
  });
  return true;
}

Index dense::panel_bytes(const PackedLayer& layer) {
  Index bytes;
  dispatch_weight_type(layer,
                       [&](auto type) { bytes = PanelLayout<decltype(type)>::bytes(layer); });
  return bytes;
}

void dense::multiply(const ThreadPool& pool, const PackedLayer& layer, Range panels, Rows x,
                     float* out) {
  dispatch_weight_type(layer, [&](auto type) {
    const DenseGemm<decltype(type)> gemm(pool, layer, x);
    if (x.count <= gemm.kStreamedRows) return StreamedGemm(layer, gemm, out).run(pool, panels);
    BlockedGemm(layer, gemm, out).run(pool, panels);
  });
}

void dense::read_column(const PackedLayer& layer, Index column, float* out) {
  dispatch_weight_type(layer, [&](auto type) {
    using Packed = PanelLayout<decltype(type)>;
    const auto* values = Packed::values(layer, column / kPanelWidth);
    for (Index k = 0; k < layer.depth; ++k)
      out[k] = widen(values[Packed::index_of(k, column % kPanelWidth)]);
  });
}

}  // namespace manyrail
