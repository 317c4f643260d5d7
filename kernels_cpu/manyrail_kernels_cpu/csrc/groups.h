// How quantized weights lie in a panel: group after group, each its scales, any offsets, and codes.
//
// Codes come as vectors of words, by turns for the panel's lower and upper columns. A word is one
// column's next four bytes or, as the low and then the high nibbles, its next eight.
#pragma once

#include "layer.h"

namespace manyrail {

template <DType Type>
struct Codes {
  static constexpr bool kNibbles = Type == DType::kInt4;
  static constexpr Index kPerWord = kNibbles ? 8 : 4;
  // What is stored for a code of 0.
  static constexpr int kZero = Type == DType::kInt4 ? 8 : Type == DType::kInt8 ? kByteZero : 0;

  static constexpr Index bytes_for(Index depth) { return depth / kPerWord * kPanel * 4; }

  // The bytes of the four codes from depth 4 * `quad` on, in the lower (0) or upper (1) columns.
  static ALWAYS_INLINE Words read(const char* codes, Index quad, Index half) {
    if constexpr (Type != DType::kInt4)
      return read_as<Words>(codes + (quad * 2 + half) * sizeof(Words));
    const Words nibbles = read_as<Words>(codes + (quad / 2 * 2 + half) * sizeof(Words));
    return nibbles >> quad % 2 * 4 & 0x0f0f0f0f;
  }

  static ALWAYS_INLINE Vec value(Words quad, int byte) {
    const Words top = quad << (24 - 8 * byte);
    if constexpr (Type == DType::kFp8) return from_fp8(top);
    return to_floats(kZero ? Ints(top >> 24) - kZero : Ints(top) >> 24);
  }
};

template <class Body>
void with_codes(DType dtype, Body body) {
  if (dtype == DType::kInt4) return body(Codes<DType::kInt4>{});
  if (dtype == DType::kInt8) return body(Codes<DType::kInt8>{});
  body(Codes<DType::kFp8>{});
}

struct Groups {
  Index count, scale_bytes, header_bytes, bytes;
  bool wide;

  explicit Groups(const Layer& layer)
      : count(ceil_div(layer.depth, layer.group_size)), wide(layer.scale_dtype == DType::kFloat32) {
    scale_bytes = kPanel * (wide ? 4 : 2);
    header_bytes = scale_bytes * (layer.has_offsets ? 2 : 1);
    bytes = header_bytes + layer.group_size * kPanel / (layer.dtype == DType::kInt4 ? 2 : 1);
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
void multiply_rounded(const Team& team, const Layer& layer, Rows x, float* out);

}  // namespace manyrail
