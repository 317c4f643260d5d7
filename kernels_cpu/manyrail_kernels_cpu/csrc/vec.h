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
constexpr Index kCacheLine = 64;

struct Half {
  std::uint16_t bits;
};
struct BFloat {
  std::uint16_t bits;
};
// Neighbours in depth, which one lane multiplies and adds together.
struct BFloatPair {
  BFloat even, odd;
};
struct Fp8 {
  std::uint8_t bits;
};  // float8_e4m3fn

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

struct Range {
  Index first, end;

  Index size() const { return end - first; }
  bool empty() const { return first >= end; }
  Range within(Range other) const {
    return {std::max(first, other.first), std::min(end, other.end)};
  }
  Range minus(Index start) const { return {first - start, end - start}; }
};

ALWAYS_INLINE Vec splat(float x) { return x - Vec{}; }  // unlike adding, this keeps -0
ALWAYS_INLINE Vec to_floats(Ints x) { return __builtin_convertvector(x, Vec); }

// Ignores a NaN in `b`.
ALWAYS_INLINE Vec max(Vec a, Vec b) { return b > a ? b : a; }
ALWAYS_INLINE Vec abs(Vec x) { return Vec(Words(x) & 0x7fffffff); }

// Adding this to a float below 2^22 leaves the nearest integer, ties to even, in its low bits.
constexpr float kRounder = 0x1.8p23f;

// From each lane's top byte; NaN becomes 480. Read as a normal number, a subnormal one is too
// large, and the only kind for which 2x - 2^-6 is smaller.
ALWAYS_INLINE Vec from_fp8(Words top) {
  const Vec normal = Vec((top >> 4 & 0x07f00000) + (120u << 23));
  const Vec subnormal = fma(normal, splat(2), splat(-0x1p-6f));
  return Vec(Words(subnormal < normal ? subnormal : normal) | (top & 0x80000000));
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
  const Ints bytes = from_bytes(read_as<Bytes>(source));
  return Vec(Ints(from_fp8(Words(bytes) << 24)) | ((bytes & 0x7f) == 0x7f));
}

ALWAYS_INLINE float widen(float x) { return x; }
ALWAYS_INLINE float widen(Half x) { return from_halves(Shorts{x.bits})[0]; }
ALWAYS_INLINE float widen(BFloat x) { return Vec(Words{x.bits} << 16)[0]; }

ALWAYS_INLINE void store(float* target, Vec x) { std::memcpy(target, &x, sizeof x); }

// The first `count` lanes only, where a row ends; a larger count means all of them.
ALWAYS_INLINE Vec load(const float* source, Index count, float padding = 0) {
  if (count >= kLanes) return load(source);
  Vec x = splat(padding);
  for (Index lane = 0; lane < count; ++lane) x[lane] = source[lane];
  return x;
}

ALWAYS_INLINE void store(float* target, Vec x, Index count) {
  if (count >= kLanes) return store(target, x);
  for (Index lane = 0; lane < count; ++lane) target[lane] = x[lane];
}

// Rounds `count` floats to pairs, and fills their last vector with zeros. `pairs` may be `x`.
ALWAYS_INLINE void round_to_pairs(const float* x, Index count, BFloatPair* pairs) {
  for (Index i = 0; i < count; i += 2 * kLanes) {
    const Index left = count - i;
    const Words rounded = to_bfloats(load(x + i, left), load(x + i + kLanes, left - kLanes));
    std::memcpy(pairs + i / 2, &rounded, sizeof rounded);
  }
}

// Rounds to nearest even. The short ranges saturate: one infinite key would spoil a whole sequence.
ALWAYS_INLINE void narrow(float x, float* target) { *target = x; }

ALWAYS_INLINE void narrow(float x, Half* target) {
  target->bits = to_half(std::clamp(x, -65504.0f, 65504.0f));
}

ALWAYS_INLINE void narrow(float x, BFloat* target) {
  const std::uint32_t bits = read_as<std::uint32_t>(&x);
  target->bits = std::isnan(x) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

ALWAYS_INLINE void narrow(float x, Fp8* target) {
  const float size = std::min(std::fabs(x), 448.0f), steps = size * 0x1p9f + kRounder;
  const std::uint32_t bits = read_as<std::uint32_t>(&size);
  const std::uint32_t normal = (bits - (120u << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
  const std::uint32_t code = size < 0x1p-6f ? read_as<std::uint32_t>(&steps) & 15 : normal;
  target->bits = std::isnan(x) ? 0x7f : code | std::signbit(x) << 7;
}

ALWAYS_INLINE void narrow(float x, std::int8_t* target) {
  *target = std::isnan(x) ? 0 : std::int8_t(std::clamp(x, -127.0f, 127.0f) + kRounder - kRounder);
}

// Each lane takes the value of the lane whose number differs in this bit.
template <int Bit, class Vector, int... Lane>
ALWAYS_INLINE Vector exchange(Vector x, std::integer_sequence<int, Lane...>) {
  return Vector{x[Lane ^ Bit]...};
}

template <int Bit, class Vector>
ALWAYS_INLINE Vector exchange(Vector x) {
  return exchange<Bit>(x, std::make_integer_sequence<int, kLanes>{});
}

// Combines the lanes as a tree, of one shape for each width.
template <Index Distance = kLanes / 2, class Vector, class Combine>
ALWAYS_INLINE auto reduce(Vector x, Combine combine) {
  if constexpr (Distance == 0) {
    return +x[0];
  } else {
    return reduce<Distance / 2>(combine(x, exchange<Distance>(x)), combine);
  }
}

ALWAYS_INLINE float max_of_lanes(Vec x) { return reduce(x, max); }

template <class Vector>
ALWAYS_INLINE auto sum_of_lanes(Vector x) {
  return reduce(x, [](Vector a, Vector b) { return a + b; });
}

// Unlike `max`, this keeps a NaN: compared as an integer, its magnitude is the largest.
ALWAYS_INLINE Vec widest(Vec magnitude, Vec x) {
  return Vec(Ints(abs(x)) > Ints(magnitude) ? Ints(abs(x)) : Ints(magnitude));
}

ALWAYS_INLINE float largest_magnitude(const float* x, Index count) {
  Vec peaks{};
  for (Index i = 0; i < count; i += kLanes) peaks = widest(peaks, load(x + i, count - i));
  return reduce(peaks, widest);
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
  kLevels
};

}  // namespace manyrail
