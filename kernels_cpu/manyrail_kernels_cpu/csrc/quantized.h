// The packed layout of quantized weights.
//
// A panel is a sequence of super-blocks of 256 inputs; the last is padded only to a multiple of 32.
// Each has a header, with the scales and any offsets of its groups, and then its codes (the
// quantized values). Factored scales are an int8 for each group times a float16 for all of them.
//
// Codes are stored as vectors of 32-bit words, alternating between the panel's lower and upper
// columns. A word holds one column's next four 8-bit codes, or its next eight 4-bit codes: four in
// the low nibbles, then four in the high. 5-bit and 6-bit codes come in chunks: the words of their
// low four bits, and then one word of the remaining high bits.
//
// Twice an E2M1 number (MXFP4, NVFP4) is an integer, so those are a codebook with halved scales.
#pragma once

#include "layer.h"

namespace manyrail {

constexpr Index kSuperBlockDepth = 256;
constexpr Index kCodeBlockDepth = 32;  // whole words and chunks, in every format
constexpr Index kMinGroupSize = 16;

constexpr Index bits_of(DType type) {
  if (type == DType::kInt4 || type == DType::kCodebook || type == DType::kE2M1) return 4;
  return type == DType::kInt5 ? 5 : type == DType::kInt6 ? 6 : 8;
}

// What `CodeFormat::read` gives for a code of 0.
constexpr int zero_point_of(DType type) {
  if (type == DType::kFp8) return 0;
  if (type == DType::kInt8 || type == DType::kCodebook) return kInt8ZeroPoint;
  if (type == DType::kE2M1) return 12;  // twice the largest magnitude
  return 1 << (bits_of(type) - 1);
}

// How many quads of these codes one accumulator of `dot_narrow` holds, or 0 for `dot_int8`.
constexpr Index narrow_quads_of(DType type) {
  if (!kInt16Sums) return 0;
  if (type == DType::kInt5 || type == DType::kE2M1) return 4;
  return type == DType::kInt4 ? 8 : type == DType::kInt6 ? 2 : 0;
}

// Reads and writes the codes of one storage type. A quad is four codes that are adjacent along K.
template <DType Type>
class CodeFormat {
 public:
  static constexpr DType kType = Type;
  static constexpr Index kBits = bits_of(Type);
  static constexpr int kZeroPoint = zero_point_of(Type);
  static constexpr Index kNarrowQuads = narrow_quads_of(Type);

  explicit CodeFormat(const PackedLayer& layer)
      : codebook_(read_as<ByteTable>(layer.codebook) + std::uint8_t(kZeroPoint)) {}

  static constexpr Index bytes_for(Index depth) { return depth * kPanelWidth * kBits / 8; }

  // The bytes of a quad, in the lower (0) or upper (1) columns.
  ALWAYS_INLINE VecU32 read(const char* codes, Index quad, Index half) const {
    const auto word = [&](Index index) {
      return read_as<VecU32>(codes + (index * 2 + half) * sizeof(VecU32));
    };
    if constexpr (kBits == 8) return word(quad);
    const VecU32 nibbles = word(nibble_word(quad)) >> quad % 2 * 4 & 0x0f0f0f0f;
    if constexpr (Type == DType::kCodebook || Type == DType::kE2M1) {
      return shuffle_bytes(codebook_, nibbles);
    }
    if constexpr (kHighBits == 0) return nibbles;
    const int shift = 4 - high_shift(quad);
    const VecU32 high =
        shift >= 0 ? word(high_word(quad)) << shift : word(high_word(quad)) >> -shift;
    return nibbles | (high & kHighMask);
  }

  // Stores a quad's bits, which for a codebook are indices. The memory must start zeroed.
  static ALWAYS_INLINE void write(char* codes, Index quad, Index half, VecU32 bytes) {
    const auto add_to_word = [&](Index index, VecU32 bits) {
      char* word = codes + (index * 2 + half) * sizeof(VecU32);
      bits |= read_as<VecU32>(word);
      std::memcpy(word, &bits, sizeof bits);
    };
    if constexpr (kBits == 8) return add_to_word(quad, bytes);
    add_to_word(nibble_word(quad), (bytes & 0x0f0f0f0f) << quad % 2 * 4);
    if constexpr (kHighBits > 0) {
      add_to_word(high_word(quad), (bytes & kHighMask) >> 4 << high_shift(quad));
    }
  }

  // One of a quad's four codes as floats, before scaling.
  static ALWAYS_INLINE Vec value(VecU32 quad, int byte) {
    const VecU32 top = quad << (24 - 8 * byte);
    if constexpr (Type == DType::kFp8) return from_fp8(top);
    return to_floats(kZeroPoint ? VecI32(top >> 24) - kZeroPoint : VecI32(top) >> 24);
  }

 private:
  static constexpr Index kHighBits = kBits - 4;
  static constexpr unsigned kHighMask = ((1 << kHighBits) - 1) * 0x10101010u;
  static constexpr Index kChunkQuads = kHighBits ? 8 / kHighBits : 2;
  static constexpr Index kChunkWords = kChunkQuads * kBits / 8;

  static constexpr Index nibble_word(Index quad) {
    return quad / kChunkQuads * kChunkWords + quad % kChunkQuads / 2;
  }
  static constexpr Index high_word(Index quad) {
    return (quad / kChunkQuads + 1) * kChunkWords - 1;
  }
  static constexpr Index high_shift(Index quad) { return quad % kChunkQuads * kHighBits; }

  ByteTable codebook_;
};

// Calls `body` with the `CodeFormat` of the layer's storage type.
template <class Body>
void dispatch_code_format(const PackedLayer& layer, Body body) {
  if (layer.dtype == DType::kInt4) return body(CodeFormat<DType::kInt4>(layer));
  if (layer.dtype == DType::kInt5) return body(CodeFormat<DType::kInt5>(layer));
  if (layer.dtype == DType::kInt6) return body(CodeFormat<DType::kInt6>(layer));
  if (layer.dtype == DType::kInt8) return body(CodeFormat<DType::kInt8>(layer));
  if (layer.dtype == DType::kCodebook) return body(CodeFormat<DType::kCodebook>(layer));
  if (layer.dtype == DType::kE2M1) return body(CodeFormat<DType::kE2M1>(layer));
  body(CodeFormat<DType::kFp8>(layer));
}

// One group's scales and offsets as floats, for the lower and the upper columns.
struct GroupScales {
  Vec scales[2];
  Vec offsets[2];
};

using SuperBlockScales = GroupScales[kSuperBlockDepth / kMinGroupSize];

// One super-block of one panel.
struct SuperBlock {
  char* header;  // [coarse scales, coarse offsets], if factored; then [scales, offsets][group]
  char* codes;
  Index depth;  // with padding
  Index num_groups;
};

// Finds a layer's super-blocks, and decodes their headers.
class QuantizedPanels {
 public:
  explicit QuantizedPanels(const PackedLayer& layer)
      : layer_(layer),
        group_shift_(__builtin_ctzll(layer.group_size)),
        scale_bytes_(bytes_per_scale(layer.scale_dtype)),
        coarse_bytes_(layer.scale_dtype == DType::kInt8 ? sizeof(Half) : 0),
        super_block_bytes_(stored_bytes(kSuperBlockDepth)),
        panel_bytes_(layer.depth / kSuperBlockDepth * super_block_bytes_ +
                     stored_bytes(layer.depth % kSuperBlockDepth)) {}

  Index num_super_blocks() const { return ceil_div(layer_.depth, kSuperBlockDepth); }
  Index group_of(Index k) const { return k >> group_shift_; }
  Index scale_bytes() const { return scale_bytes_; }
  Index coarse_bytes() const { return coarse_bytes_; }
  Index panel_bytes() const { return panel_bytes_; }

  // Where in a panel a super-block starts, or the panel ends.
  Index offset_of(Index index) const { return std::min(index * super_block_bytes_, panel_bytes_); }

  char* address(Index panel, Index index) const {
    return static_cast<char*>(layer_.packed) + panel * panel_bytes_ + offset_of(index);
  }

  SuperBlock at(Index panel, Index index) const {
    const Index depth = std::min(kSuperBlockDepth, layer_.depth - index * kSuperBlockDepth);
    char* header = address(panel, index);
    return {header, header + header_bytes(depth), padded(depth), num_groups(depth)};
  }

  // The parts of a header. `part` is 0 for scales and 1 for offsets.
  char* coarse_values(const SuperBlock& block, Index part) const {
    return block.header + part * kPanelWidth * coarse_bytes_;
  }
  char* group_values(const SuperBlock& block, Index part) const {
    return coarse_values(block, num_parts()) + part * block.num_groups * kPanelWidth * scale_bytes_;
  }

  // Writes `block.num_groups` entries. Their offsets are set only if the layer has some.
  void read_scales(const SuperBlock& block, GroupScales* groups) const;

 private:
  static Index bytes_per_scale(DType type) {
    if (type == DType::kNone) return 0;
    return type == DType::kFloat32 ? 4 : type == DType::kFloat16 ? 2 : 1;
  }

  static Index padded(Index depth) { return round_up(depth, kCodeBlockDepth); }
  Index num_parts() const { return layer_.has_offsets ? 2 : 1; }
  Index num_groups(Index depth) const { return group_of(padded(depth) + layer_.group_size - 1); }

  // Whole vectors, which keeps the codes aligned.
  Index header_bytes(Index depth) const {
    const Index per_column = num_parts() * (coarse_bytes_ + num_groups(depth) * scale_bytes_);
    return round_up(per_column * kPanelWidth, sizeof(Vec));
  }

  Index stored_bytes(Index depth) const {
    if (depth == 0) return 0;
    return header_bytes(depth) + padded(depth) * kPanelWidth * bits_of(layer_.dtype) / 8;
  }

  const PackedLayer& layer_;
  Index group_shift_;
  Index scale_bytes_;
  Index coarse_bytes_;
  Index super_block_bytes_;
  Index panel_bytes_;
};

// GEMM with the inputs quantized to int8. Defined in integer_gemm.cpp.
void multiply_int8(const ThreadPool& pool, const PackedLayer& layer, Range panels, Rows x,
                   float* out);

}  // namespace manyrail
