// The SIMD vector types, and the operations on them that need intrinsics.
//
// This is the only file that knows which instruction set it is built for. Each set provides:
//
//   fma                    a * b + c, rounded once if kHasFma
//   any                    whether any lane of a mask is set
//   load_first, store_first   the first lanes of a vector, from none to all; memory past them is
//                          not touched
//   from_halves, to_half   float16 conversions; to_half takes only NaN and values in range
//   from_shorts            zero-extends 16 bits to 32, which GCC would do half a vector at a time
//   from_bytes, to_bytes   convert between int8 and int32, for values that fit in int8
//   dot_int8               adds to each lane the dot product of its four weights and four inputs.
//                          Weights are stored plus kInt8ZeroPoint, and inputs are above -128
//   shuffle_bytes          replaces each byte, from 0 to 15, with that entry of a 16-byte table
//   keep_in_register       an optimization barrier: the compiler may reorder integer sums, and
//                          runs out of registers if it does
//
// A set with kInt16Sums also provides:
//
//   dot_narrow             a faster dot_int8 into pairs of int16, which must start at 0. They hold
//                          eight calls for weights from 0 to 15, four to 31, or two to 63
//   widen_int16_sums       adds up each of those pairs
//
// A set with kHasInt16Dot also provides:
//
//   dot_int16              the dot product of each lane's two pairs of int16, plus any sums
//
// A set with kHasBFloatDot also provides:
//
//   to_bfloats             rounds two vectors to bfloat16, and concatenates them
//   dot_bfloats            adds to each lane the dot product of its two bfloat16 pairs
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(ISA_amx)
#define ISA_avx512_bf16
#endif
#if defined(ISA_avx512_bf16)
#define ISA_avx512
#endif

#if defined(ISA_avx2) || defined(ISA_avx512)
#include <immintrin.h>
#elif defined(ISA_neon)
#include <arm_neon.h>
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))

namespace manyrail {

using Index = std::int64_t;

#if defined(ISA_avx512)
constexpr Index kLanes = 16;
constexpr Index kRegisters = 32;
#elif defined(ISA_avx2)
constexpr Index kLanes = 8;
constexpr Index kRegisters = 16;
#elif defined(ISA_neon)
constexpr Index kLanes = 4;
constexpr Index kRegisters = 32;
#else
constexpr Index kLanes = 4;
constexpr Index kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using VecI32 = std::int32_t __attribute__((vector_size(4 * kLanes)));
using VecU32 = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = std::int8_t __attribute__((vector_size(kLanes)));
using ByteTable = std::uint8_t __attribute__((vector_size(16)));

template <class To>
ALWAYS_INLINE To read_as(const void* source) {
  To value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

#if defined(ISA_avx512)

constexpr bool kHasFma = true;
constexpr bool kInt16Sums = false;
constexpr int kInt8ZeroPoint = 128;  // VNNI's weights are unsigned

// The masks are full, and compile to nothing. Without them, GCC 12 warns about its own header.
ALWAYS_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
ALWAYS_INLINE bool any(VecI32 mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)); }
ALWAYS_INLINE Vec from_halves(Shorts x) { return _mm512_maskz_cvtph_ps(-1, __m256i(x)); }
ALWAYS_INLINE std::uint16_t to_half(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
ALWAYS_INLINE VecU32 from_shorts(Shorts x) {
  return VecU32(_mm512_maskz_cvtepu16_epi32(-1, __m256i(x)));
}
ALWAYS_INLINE VecI32 from_bytes(Bytes x) {
  return VecI32(_mm512_maskz_cvtepi8_epi32(-1, __m128i(x)));
}
ALWAYS_INLINE Bytes to_bytes(VecI32 x) { return __builtin_convertvector(x, Bytes); }

ALWAYS_INLINE VecI32 dot_int8(VecI32 sums, VecU32 weights, VecU32 inputs) {
  return VecI32(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(inputs)));
}

ALWAYS_INLINE VecI32 dot_int16(VecU32 a, VecU32 b) {
  return VecI32(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}

ALWAYS_INLINE VecI32 dot_int16(VecI32 sums, VecU32 a, VecU32 b) {
  return VecI32(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}

ALWAYS_INLINE void keep_in_register([[maybe_unused]] VecI32& sums) {
#ifdef __AVX512F__  // emulated, no register is this wide
  asm volatile("" : "+v"(sums));
#endif
}

ALWAYS_INLINE VecU32 shuffle_bytes(ByteTable table, VecU32 nibbles) {
  const __m512i tables = _mm512_maskz_broadcast_i32x4(-1, __m128i(table));
  return VecU32(_mm512_shuffle_epi8(tables, __m512i(nibbles)));
}

#elif defined(ISA_avx2)

constexpr bool kHasFma = true;
constexpr bool kInt16Sums = true;
constexpr int kInt8ZeroPoint = 0;

ALWAYS_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
ALWAYS_INLINE bool any(VecI32 mask) { return _mm256_movemask_ps(Vec(mask)) != 0; }
ALWAYS_INLINE Vec from_halves(Shorts x) { return _mm256_cvtph_ps(__m128i(x)); }
ALWAYS_INLINE std::uint16_t to_half(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }

ALWAYS_INLINE VecU32 from_shorts(Shorts x) { return VecU32(_mm256_cvtepu16_epi32(__m128i(x))); }
ALWAYS_INLINE VecI32 from_bytes(Bytes x) {
  return VecI32(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read_as<std::int64_t>(&x))));
}

ALWAYS_INLINE Bytes to_bytes(VecI32 x) {
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
  const __m128i bytes = _mm_packs_epi16(shorts, shorts);
  return read_as<Bytes>(&bytes);
}

// The sums cannot overflow: 8 * 2 * 15 * 127 fits, as do 4 * 2 * 31 * 127 and 2 * 2 * 63 * 127.
ALWAYS_INLINE VecI32 dot_narrow(VecI32 sums, VecU32 weights, VecU32 inputs) {
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(weights), __m256i(inputs));
  return VecI32(_mm256_add_epi16(__m256i(sums), pairs));
}

ALWAYS_INLINE VecI32 widen_int16_sums(VecI32 sums) {
  return VecI32(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
}

// The weights' signs move to the inputs. That keeps a pair of products from saturating.
ALWAYS_INLINE VecI32 dot_int8(VecI32 sums, VecU32 weights, VecU32 inputs) {
  const __m256i signed_inputs = _mm256_sign_epi8(__m256i(inputs), __m256i(weights));
  return sums + widen_int16_sums(
                    VecI32(_mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(weights)), signed_inputs)));
}

ALWAYS_INLINE VecI32 dot_int16(VecU32 a, VecU32 b) {
  return VecI32(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

ALWAYS_INLINE VecI32 dot_int16(VecI32 sums, VecU32 a, VecU32 b) {
  return VecI32(VecU32(sums) + VecU32(dot_int16(a, b)));
}

ALWAYS_INLINE void keep_in_register(VecI32& sums) { asm volatile("" : "+x"(sums)); }

ALWAYS_INLINE VecU32 shuffle_bytes(ByteTable table, VecU32 nibbles) {
  return VecU32(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(table)), __m256i(nibbles)));
}

#elif defined(ISA_neon)

constexpr bool kHasFma = true;
constexpr bool kInt16Sums = false;
constexpr int kInt8ZeroPoint = 0;

ALWAYS_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
ALWAYS_INLINE bool any(VecI32 mask) { return vmaxvq_u32(VecU32(mask)) != 0; }
ALWAYS_INLINE Vec from_halves(Shorts x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
ALWAYS_INLINE VecU32 from_shorts(Shorts x) { return __builtin_convertvector(x, VecU32); }
ALWAYS_INLINE VecI32 from_bytes(Bytes x) { return __builtin_convertvector(x, VecI32); }
ALWAYS_INLINE Bytes to_bytes(VecI32 x) { return __builtin_convertvector(x, Bytes); }

ALWAYS_INLINE std::uint16_t to_half(float x) {
  return vget_lane_u16(vreinterpret_u16_f16(vcvt_f16_f32(vdupq_n_f32(x))), 0);
}

ALWAYS_INLINE VecI32 dot_int8(VecI32 sums, VecU32 weights, VecU32 inputs) {
  return vdotq_s32(sums, vreinterpretq_s8_u32(weights), vreinterpretq_s8_u32(inputs));
}

ALWAYS_INLINE void keep_in_register(VecI32&) {}
ALWAYS_INLINE VecU32 shuffle_bytes(ByteTable table, VecU32 nibbles) {
  return VecU32(vqtbl1q_u8(table, ByteTable(nibbles)));
}

#else

constexpr bool kHasFma = false;
constexpr bool kInt16Sums = false;
constexpr int kInt8ZeroPoint = 0;

ALWAYS_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
ALWAYS_INLINE bool any(VecI32 mask) { return (mask[0] | mask[1] | mask[2] | mask[3]) != 0; }
ALWAYS_INLINE VecU32 from_shorts(Shorts x) { return __builtin_convertvector(x, VecU32); }
ALWAYS_INLINE VecI32 from_bytes(Bytes x) { return __builtin_convertvector(x, VecI32); }
ALWAYS_INLINE Bytes to_bytes(VecI32 x) { return __builtin_convertvector(x, Bytes); }

ALWAYS_INLINE Vec from_halves(Shorts x) {
  const VecU32 bits = __builtin_convertvector(x, VecU32);
  const VecU32 magnitude = bits & 0x7fff;
  const VecU32 normal = (magnitude << 13) + (112u << 23);
  const VecU32 tiny = VecU32(__builtin_convertvector(VecI32(magnitude), Vec) * 0x1p-24f);
  const VecU32 value = magnitude < 0x400 ? tiny : magnitude < 0x7c00 ? normal : normal | 0x7f800000;
  return Vec(value | (bits & 0x8000) << 16);
}

inline std::uint16_t to_half(float x) {
  const std::uint32_t bits = read_as<std::uint32_t>(&x);
  const std::uint32_t magnitude = bits & 0x7fffffff;
  const std::uint32_t sign = bits >> 16 & 0x8000;
  if (std::isnan(x)) return 0x7e00;
  if (std::fabs(x) < 0x1p-14f) return sign | std::uint32_t(std::nearbyint(std::fabs(x) * 0x1p24f));
  return sign | (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

// In 16 bits, which every vector unit can multiply: 2 * 128 * 127 fits.
ALWAYS_INLINE VecI32 dot_int8(VecI32 sums, VecU32 weights, VecU32 inputs) {
  using Pairs = std::int16_t __attribute__((vector_size(4 * kLanes)));
  const Pairs even = (Pairs(weights << 8) >> 8) * (Pairs(inputs << 8) >> 8);
  const VecU32 pairs = VecU32(even + (Pairs(weights) >> 8) * (Pairs(inputs) >> 8));
  return sums + (VecI32(pairs << 16) >> 16) + (VecI32(pairs) >> 16);
}

ALWAYS_INLINE void keep_in_register(VecI32&) {}

ALWAYS_INLINE VecU32 shuffle_bytes(ByteTable table, VecU32 nibbles) {
  ByteTable bytes = ByteTable(nibbles);
  for (int i = 0; i < 16; ++i) bytes[i] = table[bytes[i]];
  return VecU32(bytes);
}

#endif

#if defined(ISA_avx512) && defined(__AVX512F__)

ALWAYS_INLINE Vec load_first(const float* source, Index count, Vec others) {
  return _mm512_mask_loadu_ps(others, (1u << count) - 1, source);
}

ALWAYS_INLINE void store_first(float* target, Vec x, Index count) {
  _mm512_mask_storeu_ps(target, (1u << count) - 1, x);
}

#else

ALWAYS_INLINE Vec load_first(const float* source, Index count, Vec others) {
  for (Index lane = 0; lane < count; ++lane) others[lane] = source[lane];
  return others;
}

ALWAYS_INLINE void store_first(float* target, Vec x, Index count) {
  for (Index lane = 0; lane < count; ++lane) target[lane] = x[lane];
}

#endif

#if !defined(ISA_avx2)

// Not defined: only discarded `if constexpr` branches name them.
VecI32 dot_narrow(VecI32 sums, VecU32 weights, VecU32 inputs);
VecI32 widen_int16_sums(VecI32 sums);

#endif

#if defined(ISA_avx2) || defined(ISA_avx512)
constexpr bool kHasInt16Dot = true;
#else
constexpr bool kHasInt16Dot = false;
// Not defined: only discarded `if constexpr` branches lead to them.
VecI32 dot_int16(VecU32 a, VecU32 b);
VecI32 dot_int16(VecI32 sums, VecU32 a, VecU32 b);
#endif

#if defined(ISA_amx)
constexpr bool kHasAmx = true;  // see amx.h
#else
constexpr bool kHasAmx = false;
#endif

#if defined(ISA_avx512_bf16)

constexpr bool kHasBFloatDot = true;

// Both flush subnormals to zero.
ALWAYS_INLINE VecU32 to_bfloats(Vec first, Vec second) {
  return VecU32(_mm512_cvtne2ps_pbh(second, first));
}

ALWAYS_INLINE Vec dot_bfloats(Vec sums, VecU32 a, VecU32 b) {
  return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
}

#else

constexpr bool kHasBFloatDot = false;

// Not defined: only discarded `if constexpr` branches name them.
VecU32 to_bfloats(Vec first, Vec second);
Vec dot_bfloats(Vec sums, VecU32 a, VecU32 b);

#endif

}  // namespace manyrail
