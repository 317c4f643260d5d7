// How quantized weights lie in a panel: group after group, each its scales, any offsets, and codes.
//
// Codes come as vectors of words, by turns for the panel's lower and upper columns. A word is one
// column's next four bytes or, as the low and then the high nibbles, its next eight. Codes of 5 or
// 6 bits come in chunks: the words of their nibbles, and then one word of the bits above those.
#pragma once

#include "layer.h"

namespace manyrail {

constexpr Index bits_of(DType type) {
  if (type == DType::kInt4 || type == DType::kLevels) return 4;
  return type == DType::kInt5 ? 5 : type == DType::kInt6 ? 6 : 8;
}

// One way to store codes. A quad is four codes that are neighbours in depth.
template <DType Type>
class Codes {
 public:
  static constexpr DType kType = Type;
  static constexpr Index kBits = bits_of(Type);
  // What `read` gives for a code of 0.
  static constexpr int kZero = Type == DType::kFp8                              ? 0
                               : Type == DType::kInt8 || Type == DType::kLevels ? kByteZero
                                                                                : 1 << (kBits - 1);

  explicit Codes(const Layer& layer)
      : levels_(read_as<Table>(layer.levels) + std::uint8_t(kZero)) {}

  static constexpr Index bytes_for(Index depth) { return depth * kPanel * kBits / 8; }

  // The bytes of a quad, in the lower (0) or upper (1) columns.
  ALWAYS_INLINE Words read(const char* codes, Index quad, Index half) const {
    const auto word = [&](Index index) {
      return read_as<Words>(codes + (index * 2 + half) * sizeof(Words));
    };
    if constexpr (kBits == 8) return word(quad);
    const Words nibbles = word(nibble_word(quad)) >> quad % 2 * 4 & 0x0f0f0f0f;
    if constexpr (Type == DType::kLevels) return look_up(levels_, nibbles);
    if constexpr (kHighBits == 0) return nibbles;
    const int lift = 4 - high_shift(quad);
    const Words high = lift >= 0 ? word(high_word(quad)) << lift : word(high_word(quad)) >> -lift;
    return nibbles | (high & ((1 << kHighBits) - 1) * 0x10101010u);
  }

  // Puts the bits of one code into memory that holds zeros.
  static ALWAYS_INLINE void write(char* codes, Index k, Index lane, unsigned bits) {
    const Index quad = k / 4;
    const auto byte = [&](Index word) -> char& {
      return codes[(word * kPanel + lane) * 4 + k % 4];
    };
    if constexpr (kBits == 8) {
      byte(quad) = bits;
    } else {
      byte(nibble_word(quad)) |= (bits & 15) << quad % 2 * 4;
      if constexpr (kHighBits > 0) byte(high_word(quad)) |= bits >> 4 << high_shift(quad);
    }
  }

  static ALWAYS_INLINE Vec value(Words quad, int byte) {
    const Words top = quad << (24 - 8 * byte);
    if constexpr (Type == DType::kFp8) return from_fp8(top);
    return to_floats(kZero ? Ints(top >> 24) - kZero : Ints(top) >> 24);
  }

 private:
  static constexpr Index kHighBits = kBits - 4;
  static constexpr Index kChunkQuads = kHighBits ? 8 / kHighBits : 2;
  static constexpr Index kChunkWords = kChunkQuads * kBits / 8;

  static constexpr Index nibble_word(Index quad) {
    return quad / kChunkQuads * kChunkWords + quad % kChunkQuads / 2;
  }
  static constexpr Index high_word(Index quad) {
    return (quad / kChunkQuads + 1) * kChunkWords - 1;
  }
  static constexpr Index high_shift(Index quad) { return quad % kChunkQuads * kHighBits; }

  Table levels_;
};

template <class Body>
void with_codes(const Layer& layer, Body body) {
  if (layer.dtype == DType::kInt4) return body(Codes<DType::kInt4>(layer));
  if (layer.dtype == DType::kInt5) return body(Codes<DType::kInt5>(layer));
  if (layer.dtype == DType::kInt6) return body(Codes<DType::kInt6>(layer));
  if (layer.dtype == DType::kInt8) return body(Codes<DType::kInt8>(layer));
  if (layer.dtype == DType::kLevels) return body(Codes<DType::kLevels>(layer));
  body(Codes<DType::kFp8>(layer));
}

struct Groups {
  Index count, scale_bytes, header_bytes, bytes;
  bool wide;

  explicit Groups(const Layer& layer)
      : count(ceil_div(layer.depth, layer.group_size)), wide(layer.scale_dtype == DType::kFloat32) {
    scale_bytes = kPanel * (wide ? 4 : 2);
    header_bytes = scale_bytes * (layer.has_offsets ? 2 : 1);
    bytes = header_bytes + layer.group_size * kPanel * bits_of(layer.dtype) / 8;
  }

  Index panel_bytes() const { return count * bytes; }

  ALWAYS_INLINE Vec scales(const char* group, Index half) const {
    return wide ? load(reinterpret_cast<const float*>(group) + half * kLanes)
                : load(reinterpret_cast<const Half*>(group) + half * kLanes);
  }

  ALWAYS_INLINE Vec offsets(const char* group, Index half) const {
    return scales(group + scale_bytes, half);
  }
};

// integer.cpp: the product with inputs rounded to bytes.
void multiply_rounded(const Team& team, const Layer& layer, Range panels, Rows x, float* out);

}  // namespace manyrail
