// Loads, stores and reductions of the small vector type that every kernel is written in.
//
// The build turns floating-point contraction off, so a product and a sum fuse only where `fma` is
// called. That is what lets differently unrolled loops give the same bits.
#pragma once

#include <algorithm>
#include <limits>
#include <utility>

#include "isa.h"

namespace manyrail {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
// The maximum of no scores. It is finite, so that the difference of two is not NaN.
constexpr float kNoMaximum = std::numeric_limits<float>::lowest();
constexpr Index kCacheLine = 64;

struct Half {
  std::uint16_t bits;
};
struct BFloat {
  std::uint16_t bits;
};
// Two values that are adjacent along K: the operand of one lane of a bfloat16 dot product.
struct BFloatPair {
  BFloat even, odd;
};
struct Fp8 {
  std::uint8_t bits;
};  // float8_e4m3fn

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// The half-open interval [first, end).
struct Range {
  Index first;
  Index end;

  Index size() const { return end - first; }
  bool empty() const { return first >= end; }
  Range intersect(Range other) const {
    return {std::max(first, other.first), std::min(end, other.end)};
  }
  Range relative_to(Index start) const { return {first - start, end - start}; }
};

ALWAYS_INLINE Vec splat(float x) { return x - Vec{}; }  // unlike adding, this keeps -0
ALWAYS_INLINE Vec to_floats(VecI32 x) { return __builtin_convertvector(x, Vec); }

// Both keep a NaN in `a`, and ignore one in `b`.
ALWAYS_INLINE Vec max(Vec a, Vec b) { return b > a ? b : a; }
ALWAYS_INLINE Vec min(Vec a, Vec b) { return b < a ? b : a; }

ALWAYS_INLINE Vec abs(Vec x) { return Vec(VecU32(x) & 0x7fffffff); }

// The magic number for rounding: adding it to a float below 2^22 leaves the nearest integer, ties
// to even, in the low bits of the sum.
constexpr float kRoundingMagic = 0x1.8p23f;

// Decodes the fp8 code in each lane's top byte; NaN becomes 480. The code is first read as a normal
// number x. If it is subnormal, its value is 2x - 2^-6, and only then is that smaller than x.
ALWAYS_INLINE Vec from_fp8(VecU32 top) {
  const Vec normal = Vec((top >> 4 & 0x07f00000) + (120u << 23));
  const Vec subnormal = fma(normal, splat(2), splat(-0x1p-6f));
  return Vec(VecU32(subnormal < normal ? subnormal : normal) | (top & 0x80000000));
}

// Decodes E8M0, which is an exponent alone. Only its smallest value is subnormal as a float.
ALWAYS_INLINE Vec from_e8m0(VecU32 exponents) {
  return max(Vec(exponents << 23), splat(0x1p-127f));
}

ALWAYS_INLINE Vec load(const float* source) { return read_as<Vec>(source); }
ALWAYS_INLINE Vec load(const Half* source) { return from_halves(read_as<Shorts>(source)); }

ALWAYS_INLINE Vec load(const BFloat* source) {
  return Vec(from_shorts(read_as<Shorts>(source)) << 16);
}

ALWAYS_INLINE Vec load(const std::int8_t* source) {
  return to_floats(from_bytes(read_as<Bytes>(source)));
}

ALWAYS_INLINE Vec load(const Fp8* source) {
  const VecI32 bytes = from_bytes(read_as<Bytes>(source));
  return Vec(VecI32(from_fp8(VecU32(bytes) << 24)) | ((bytes & 0x7f) == 0x7f));
}

ALWAYS_INLINE float widen(float x) { return x; }
ALWAYS_INLINE float widen(Half x) { return from_halves(Shorts{x.bits})[0]; }
ALWAYS_INLINE float widen(BFloat x) { return Vec(VecU32{x.bits} << 16)[0]; }

ALWAYS_INLINE void store(float* target, Vec x) { std::memcpy(target, &x, sizeof x); }

// Masked load and store, for the tail of a row: only the first `count` lanes, if that is not all.
ALWAYS_INLINE Vec load(const float* source, Index count, float padding = 0) {
  if (count >= kLanes) return load(source);
  return load_first(source, std::max<Index>(count, 0), splat(padding));
}

ALWAYS_INLINE void store(float* target, Vec x, Index count) {
  if (count >= kLanes) return store(target, x);
  store_first(target, x, std::max<Index>(count, 0));
}

ALWAYS_INLINE void prefetch(const float* source, Index count) {
  for (Index i = 0; i < count; i += kCacheLine / sizeof(float)) __builtin_prefetch(source + i);
}

ALWAYS_INLINE void prefetch_for_writing(float* target, Index count) {
  for (Index i = 0; i < count; i += kCacheLine / sizeof(float)) __builtin_prefetch(target + i, 1);
}

// Converts `count` floats to bfloat16 pairs, zero-padded to a whole vector. `pairs` may alias `x`.
ALWAYS_INLINE void to_bfloat_pairs(const float* x, Index count, BFloatPair* pairs) {
  for (Index i = 0; i < count; i += 2 * kLanes) {
    const Index remaining = count - i;
    const VecU32 rounded =
        to_bfloats(load(x + i, remaining), load(x + i + kLanes, remaining - kLanes));
    std::memcpy(pairs + i / 2, &rounded, sizeof rounded);
  }
}

template <int... Half>
ALWAYS_INLINE VecU32 interleave_halves(VecU32 x, std::integer_sequence<int, Half...>) {
  using Halves = std::uint16_t __attribute__((vector_size(4 * kLanes)));
  const Halves halves = Halves(x);
  return VecU32(Halves{halves[Half / 2 + Half % 2 * kLanes]...});
}

// Rounds two vectors to bfloat16, and pairs them lane by lane.
ALWAYS_INLINE VecU32 to_bfloat_pairs(Vec even, Vec odd) {
  return interleave_halves(to_bfloats(even, odd), std::make_integer_sequence<int, 2 * kLanes>{});
}

// Converts to a storage type, rounding to nearest even. Types with a small range saturate, since
// one infinite key would turn a whole sequence into NaN.
ALWAYS_INLINE void convert_and_store(float x, float* target) { *target = x; }

ALWAYS_INLINE void convert_and_store(float x, Half* target) {
  target->bits = to_half(std::clamp(x, -65504.0f, 65504.0f));
}

ALWAYS_INLINE void convert_and_store(float x, BFloat* target) {
  const std::uint32_t bits = read_as<std::uint32_t>(&x);
  const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;  // unlike isnan, this is vectorized
  target->bits = is_nan ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

ALWAYS_INLINE void convert_and_store(float x, Fp8* target) {
  const float size = std::min(std::fabs(x), 448.0f);
  const float subnormal = size * 0x1p9f + kRoundingMagic;
  const std::uint32_t bits = read_as<std::uint32_t>(&size);
  const std::uint32_t normal = (bits - (120u << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
  const std::uint32_t code = size < 0x1p-6f ? read_as<std::uint32_t>(&subnormal) & 15 : normal;
  target->bits = std::isnan(x) ? 0x7f : code | std::signbit(x) << 7;
}

ALWAYS_INLINE void convert_and_store(float x, std::int8_t* target) {
  *target = std::isnan(x)
                ? 0
                : std::int8_t(std::clamp(x, -127.0f, 127.0f) + kRoundingMagic - kRoundingMagic);
}

// A butterfly shuffle: lane i takes the value of lane i ^ Bit.
template <int Bit, class Vector, int... Lane>
ALWAYS_INLINE Vector shuffle_xor(Vector x, std::integer_sequence<int, Lane...>) {
  return Vector{x[Lane ^ Bit]...};
}

template <int Bit, class Vector>
ALWAYS_INLINE Vector shuffle_xor(Vector x) {
  return shuffle_xor<Bit>(x, std::make_integer_sequence<int, kLanes>{});
}

// Horizontal reduction. The order is a fixed tree for each vector width.
template <Index Distance = kLanes / 2, class Vector, class Combine>
ALWAYS_INLINE auto reduce(Vector x, Combine combine) {
  if constexpr (Distance == 0) {
    return +x[0];
  } else {
    return reduce<Distance / 2>(combine(x, shuffle_xor<Distance>(x)), combine);
  }
}

template <int... Lane>
ALWAYS_INLINE VecI32 lane_indices(std::integer_sequence<int, Lane...>) {
  return VecI32{Lane...};
}

ALWAYS_INLINE VecI32 lane_indices() {
  return lane_indices(std::make_integer_sequence<int, kLanes>{});
}

// Reduces `kLanes` vectors at once, in a quarter of the work: lane i gets the result for `x[i]`.
template <int Bit = kLanes / 2, class Vector, class Combine>
ALWAYS_INLINE Vector reduce_each(const Vector* x, Combine combine) {
  if constexpr (Bit == 0) {
    return *x;
  } else {
    const Vector low = reduce_each<Bit / 2>(x, combine);
    const Vector high = reduce_each<Bit / 2>(x + Bit, combine);
    const VecI32 is_high = (lane_indices() & Bit) != 0;
    return combine(is_high ? high : low, shuffle_xor<Bit>(is_high ? low : high));
  }
}

// One round of a transpose: it swaps the off-diagonal blocks of every square of 2 * Bit rows.
template <int Bit, int... Lane>
ALWAYS_INLINE void swap_blocks(Vec* rows, std::integer_sequence<int, Lane...> lanes) {
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) {
    if (row & Bit) continue;
    const Vec upper = rows[row];
    const Vec lower = rows[row + Bit];
    rows[row] = Vec{(Lane & Bit ? lower[Lane ^ Bit] : upper[Lane])...};
    rows[row + Bit] = Vec{(Lane & Bit ? lower[Lane] : upper[Lane ^ Bit])...};
  }
  if constexpr (Bit > 1) swap_blocks<Bit / 2>(rows, lanes);
}

// Transposes the square whose rows are `load_row(i)`, and calls `store_row(i, row)` with the
// result.
template <class LoadRow, class StoreRow>
ALWAYS_INLINE void transpose(LoadRow load_row, StoreRow store_row) {
  Vec rows[kLanes];
#pragma GCC unroll 16
  for (Index i = 0; i < kLanes; ++i) rows[i] = load_row(i);
  swap_blocks<kLanes / 2>(rows, std::make_integer_sequence<int, kLanes>{});
#pragma GCC unroll 16
  for (Index i = 0; i < kLanes; ++i) store_row(i, rows[i]);
}

ALWAYS_INLINE float max_of_lanes(Vec x) { return reduce(x, max); }

template <class Vector>
ALWAYS_INLINE auto sum_of_lanes(Vector x) {
  return reduce(x, [](Vector a, Vector b) { return a + b; });
}

// max(magnitude, |x|). Unlike `max` it propagates NaN, which compares largest as an integer.
ALWAYS_INLINE Vec abs_max(Vec magnitude, Vec x) {
  const VecI32 a = VecI32(magnitude);
  const VecI32 b = VecI32(abs(x));
  return Vec(a > b ? a : b);
}

ALWAYS_INLINE float abs_max_of_row(const float* x, Index count) {
  Vec maxima{};
  for (Index i = 0; i < count; i += kLanes) maxima = abs_max(maxima, load(x + i, count - i));
  return reduce(maxima, abs_max);
}

// The storage types, numbered as in native.py.
enum class DType : Index {
  kFloat32,
  kFloat16,
  kBFloat16,
  kBFloatPairs,
  kFp8,
  kInt8,
  kInt4,
  kInt5,
  kInt6,
  kCodebook,
  kE2M1,
  kE8M0,
  kNone,
  kInt16
};

}  // namespace manyrail
