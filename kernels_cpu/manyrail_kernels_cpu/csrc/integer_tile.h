// The integer GEMM's microkernel, and the quantized inputs that it reads.
//
// A token's inputs are quantized in blocks of 16 or 32, each with its own scale, like llama.cpp's
// Q8_1. The dot product over a block is exact, and each output adds its blocks in order of K, so
// neither the tiling nor the batch can change a result.
#pragma once

#include "gemm.h"
#include "quantized.h"

namespace manyrail {

// One block of quantized inputs.
//
// An integer accumulator starts from the bits of `kRoundingMagic`, so that, read as a float, it
// equals `kRoundingMagic` plus the dot product. That saves the conversion from int to float.
template <Index BlockSize>
struct InputBlock {
  std::int8_t codes[BlockSize];
  float scale;
  float scaled_magic;  // exact, since the scale's last two bits are 0
  float input_sum;     // the sum of the dequantized inputs, which a weight's offset multiplies
  std::int32_t initial_sum;  // of an accumulator; it also cancels the weights' zero point

  // The dot product times `scale`, in one instruction.
  ALWAYS_INLINE Vec scaled(VecI32 sums) const {
    if constexpr (kHasFma) return fma(Vec(sums), splat(scale), -splat(scaled_magic));
    return (Vec(sums) - kRoundingMagic) * scale;
  }

  // Four adjacent codes, broadcast to every lane.
  ALWAYS_INLINE VecU32 quad(Index index) const {
    return VecU32{} + read_as<std::uint32_t>(codes + 4 * index);
  }
};

// Quantizes `kLanes` blocks, so that their maxima, scales and sums each take one vector.
template <Index BlockSize>
ALWAYS_INLINE void quantize_blocks(const float* x, int zero_point, InputBlock<BlockSize>* blocks) {
  Vec maxima[kLanes] = {};
  for (Index b = 0; b < kLanes; ++b) {
    for (Index k = 0; k < BlockSize; k += kLanes) {
      maxima[b] = abs_max(maxima[b], load(x + b * BlockSize + k));
    }
  }
  const Vec scales = Vec(VecU32(reduce_each(maxima, abs_max) * (1.0f / 127)) & ~3u);
  // Zeros and subnormals round to 0. A NaN is passed on by the scale.
  const Vec inverses = scales >= std::numeric_limits<float>::min() ? 1 / scales : Vec{};
  VecI32 code_sums[kLanes] = {};
  for (Index b = 0; b < kLanes; ++b) {
    for (Index k = 0; k < BlockSize; k += kLanes) {
      const Vec shifted =
          fma(load(x + b * BlockSize + k), splat(inverses[b]), splat(kRoundingMagic));
      const VecI32 codes = VecI32(VecU32(shifted) << 24) >> 24;
      const Bytes bytes = to_bytes(codes);
      std::memcpy(blocks[b].codes + k, &bytes, sizeof bytes);
      code_sums[b] += codes;
    }
  }
  const VecI32 sums = reduce_each(code_sums, [](VecI32 a, VecI32 b) { return a + b; });
  const Vec scaled_magics = scales * kRoundingMagic;
  const Vec input_sums = scales * to_floats(sums);
  const VecI32 initial_sums = VecI32(splat(kRoundingMagic)) - zero_point * sums;
  for (Index b = 0; b < kLanes; ++b) {
    blocks[b].scale = scales[b];
    blocks[b].scaled_magic = scaled_magics[b];
    blocks[b].input_sum = input_sums[b];
    blocks[b].initial_sum = initial_sums[b];
  }
}

constexpr Index kIntegerSlabDepth = 2 * kSuperBlockDepth;

template <Index BlockSize>
using IntegerInputs =
    PackedInputs<InputBlock<BlockSize>, kIntegerSlabDepth, kIntegerSlabDepth / BlockSize>;

// What a block's dot product is multiplied by, besides the inputs' scale. Each of these costs one
// FMA more than the last, which competes with the dot products for the same two ports.
enum class Scaling {
  kPerChannel,  // nothing: the epilogue applies `row_scales`
  kGrouped,
  kAffine  // its group's scale, and its offset is added
};

// One panel's totals for `Height` rows.
template <int Height, Index BlockSize, Scaling Mode>
struct IntegerTile : Tile<Height> {
  using Block = InputBlock<BlockSize>;

  ALWAYS_INLINE void load(const PanelSums* rows, Index stride = 1) {
    this->for_each([&](int r, int half) { this->sums[r][half] = rows[r * stride][half]; });
  }

  ALWAYS_INLINE void store(PanelSums* rows, Index stride = 1) const {
    this->for_each([&](int r, int half) { rows[r * stride][half] = this->sums[r][half]; });
  }

  // Adds one block. `blocks` is that of the first row, and `Codes` reads like a `CodeFormat`.
  template <class Codes>
  ALWAYS_INLINE void add_block(const Block* blocks, const Codes& format, const char* codes,
                               const GroupScales& group) {
    // int16 accumulators must start at 0, so `initial_sum` is added once they have been widened.
    constexpr bool kIsNarrow = Codes::kNarrowQuads > 0;
    constexpr Index kStride = IntegerInputs<BlockSize>::kStride;
    // Plain loops: behind a lambda, GCC keeps a copy of the accumulators in memory.
    VecI32 dots[Height][2];
    VecI32 widened[Height][2] = {};  // what int16 accumulators held when they were full
#pragma GCC unroll 8
    for (int r = 0; r < Height; ++r) {
      dots[r][0] = dots[r][1] = VecI32{} + (kIsNarrow ? 0 : blocks[r * kStride].initial_sum);
    }
#pragma GCC unroll 8
    for (Index quad = 0; quad < BlockSize / 4; ++quad) {
      if constexpr (kIsNarrow) {
        if (quad > 0 && quad % Codes::kNarrowQuads == 0) drain(dots, widened);
      }
      const VecU32 low = format.read(codes, quad, 0);
      const VecU32 high = format.read(codes, quad, 1);
#pragma GCC unroll 8
      for (int r = 0; r < Height; ++r) {
        const VecU32 inputs = blocks[r * kStride].quad(quad);
        dots[r][0] = add_products<Codes>(dots[r][0], low, inputs);
        dots[r][1] = add_products<Codes>(dots[r][1], high, inputs);
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < 2 * Height; ++i) {
      const int r = i / 2;
      const int half = i % 2;
      const Block& inputs = blocks[r * kStride];
      VecI32 dot = dots[r][half];
      if constexpr (kIsNarrow) dot = widen_int16_sums(dot) + widened[r][half] + inputs.initial_sum;
      this->sums[r][half] = add_scaled(this->sums[r][half], dot, inputs, group, half);
    }
  }

  template <class Codes>
  static ALWAYS_INLINE VecI32 add_products(VecI32 dot, VecU32 weights, VecU32 inputs) {
    if constexpr (Codes::kNarrowQuads > 0) {
      dot = dot_narrow(dot, weights, inputs);
    } else {
      dot = dot_int8(dot, weights, inputs);
    }
    keep_in_register(dot);
    return dot;
  }

  // Moves int16 accumulators' sums to `widened`.
  static ALWAYS_INLINE void drain(VecI32 (*dots)[2], VecI32 (*widened)[2]) {
#pragma GCC unroll 16
    for (int i = 0; i < 2 * Height; ++i) {
      widened[i / 2][i % 2] += widen_int16_sums(std::exchange(dots[i / 2][i % 2], VecI32{}));
    }
  }

  // `dot` started from the block's `initial_sum`.
  static ALWAYS_INLINE Vec add_scaled(Vec total, VecI32 dot, const Block& inputs,
                                      const GroupScales& group, int half) {
    if constexpr (Mode == Scaling::kPerChannel) {
      return fma(Vec(dot) - kRoundingMagic, splat(inputs.scale), total);
    }
    total = fma(inputs.scaled(dot), group.scales[half], total);
    if constexpr (Mode == Scaling::kGrouped) return total;
    return fma(group.offsets[half], splat(inputs.input_sum), total);
  }
};

}  // namespace manyrail
