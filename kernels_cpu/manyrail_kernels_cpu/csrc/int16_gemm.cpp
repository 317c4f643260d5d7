// GEMM of float weights and inputs that are both rounded to int16, at twice the rate of float32.
//
// Each group of 32 values along K is scaled by its norm. By Cauchy-Schwarz, the dot product of two
// groups then fits an int32, while a typical value keeps more bits than it has in float16.
#include "gemm.h"
#include "kernels.h"

namespace manyrail {
namespace {

constexpr Index kGroupSize = 32;
constexpr Index kPairsPerGroup = kGroupSize / 2;
constexpr Index kGroupsPerSlab = 16;

constexpr float kMaxCode = 32767;
constexpr float kMaxNorm = 46300;  // under 2^15.5, with room for rounding
// Where squares underflow, this keeps the codes' norm small instead.
constexpr float kMinScale = 0x1p-70f;

// A row's group. Inputs and weights pair their values alike, so the order does not matter.
struct Group {
  std::uint32_t pairs[kPairsPerGroup];
  float scale;
};

// That group of each of a panel's columns.
struct PanelGroup {
  VecU32 pairs[kPairsPerGroup][2];
  Vec scales[2];
};

// Rounds the first `count` values, and pads them with zeros. A NaN, an infinity or a norm from 2^64
// up leaves a scale that is not finite, and so is every product with the group.
ALWAYS_INLINE void round_group(const float* values, Index count, Group& group) {
  Vec x[kGroupSize / kLanes];
  Vec squares{};
  Vec largest{};
  for (Index v = 0; v < kGroupSize / kLanes; ++v) {
    x[v] = load(values + v * kLanes, count - v * kLanes);
    squares = fma(x[v], x[v], squares);
    largest = max(largest, abs(x[v]));
  }
  const float for_norm = std::sqrt(sum_of_lanes(squares)) * (1 / kMaxNorm);
  group.scale = std::max({for_norm, max_of_lanes(largest) * (1 / kMaxCode), kMinScale});
  const Vec inverse = splat(1 / group.scale);
  for (Index v = 0; v < kGroupSize / kLanes; v += 2) {
    const VecU32 low = VecU32(fma(x[v], inverse, splat(kRoundingMagic)));
    const VecU32 high = VecU32(fma(x[v + 1], inverse, splat(kRoundingMagic)));
    const VecU32 pairs = (low & 0xffff) | high << 16;
    std::memcpy(group.pairs + v / 2 * kLanes, &pairs, sizeof pairs);
  }
}

Index num_groups(Index depth) { return ceil_div(depth, kGroupSize); }

PanelGroup* groups_of(const PackedLayer& layer, Index panel) {
  return static_cast<PanelGroup*>(layer.packed) + panel * num_groups(layer.depth);
}

// The microkernel, for `BlockedGemm`.
class Int16Gemm {
 public:
  static constexpr int kRows = 6;  // each takes four accumulators; AVX2 spills the two of floats

  PackedInputs<Group, kGroupsPerSlab * kGroupSize, kGroupsPerSlab> inputs;

  Int16Gemm(const ThreadPool& pool, const PackedLayer& layer, Rows x)
      : inputs(pool, x, layer.depth,
               [](const float* values, Index count, Group* groups) {
                 for (Index k = 0; k < count; k += kGroupSize)
                   round_group(values + k, count - k, *groups++);
               }),
        layer_(layer) {}

  Index steps(Index slab) const { return groups_in(slab) * kPairsPerGroup; }
  Index slab_bytes(Index slab) const { return groups_in(slab) * sizeof(PanelGroup); }

  const char* slab_address(Index panel, Index slab) const {
    return reinterpret_cast<const char*>(load_slab(panel, slab));
  }

  const PanelGroup* load_slab(Index panel, Index slab) const {
    return groups_of(layer_, panel) + slab * kGroupsPerSlab;
  }

  template <int Height>
  __attribute__((noinline, flatten)) void accumulate(const PanelGroup* weights, Index row,
                                                     Index slab, PanelSums* sums,
                                                     Prefetch prefetch) const {
    auto next = reinterpret_cast<std::uintptr_t>(prefetch.address);  // may run past any object
    const Group* x = inputs.at(row, slab);
    Tile<Height> tile;
    for (const Group* end = x + groups_in(slab); x < end; ++x, ++weights) {
      VecI32 dots[Height][2] = {};
#pragma GCC unroll 16
      for (Index pair = 0; pair < kPairsPerGroup; ++pair, next += prefetch.step) {
        __builtin_prefetch(reinterpret_cast<void*>(next));
        tile.for_each([&](int r, int v) {
          const VecU32 input = VecU32{} + x[r * kGroupsPerSlab].pairs[pair];
          const VecU32 weight = weights->pairs[pair][v];
          dots[r][v] = pair ? dot_int16(dots[r][v], weight, input) : dot_int16(weight, input);
          keep_in_register(dots[r][v]);
        });
      }
      tile.for_each([&](int r, int v) {
        const Vec scales = weights->scales[v] * x[r * kGroupsPerSlab].scale;
        tile.sums[r][v] = fma(to_floats(dots[r][v]), scales, tile.sums[r][v]);
      });
    }
    tile.for_each([&](int r, int v) { sums[r][v] += tile.sums[r][v]; });
  }

 private:
  Index groups_in(Index slab) const { return num_groups(inputs.slab_depth(slab)); }

  const PackedLayer& layer_;
};

}  // namespace

bool pack_int16(const ThreadPool& pool, const PackedLayer* layer, const float* weight) {
  pool.parallel_for(layer->num_panels(), [&](Index panel) {
    for (Index column = 0; column < kPanelWidth; ++column) {
      const Index row = layer->source_row(panel, column);
      if (row < 0) continue;  // packed memory starts as zeros
      const Index half = column / kLanes;
      const Index lane = column % kLanes;
      PanelGroup* target = groups_of(*layer, panel);
      for (Index k = 0; k < layer->depth; k += kGroupSize, ++target) {
        Group group;
        round_group(weight + row * layer->depth + k, layer->depth - k, group);
        for (Index i = 0; i < kPairsPerGroup; ++i) target->pairs[i][half][lane] = group.pairs[i];
        target->scales[half][lane] = group.scale;
      }
    }
  });
  return true;
}

Index int16::panel_bytes(const PackedLayer& layer) {
  return num_groups(layer.depth) * sizeof(PanelGroup);
}

void int16::multiply(const ThreadPool& pool, const PackedLayer& layer, Range panels, Rows x,
                     float* out) {
  if constexpr (kHasInt16Dot) {
    const Int16Gemm gemm(pool, layer, x);
    BlockedGemm(layer, gemm, out).run(pool, panels);
  }
}

}  // namespace manyrail
