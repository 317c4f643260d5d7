// The AVX-512 intrinsics that the kernels call, for a processor that has only AVX2.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <immintrin.h>
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/avx512/test.h>

// Debian's SIMDe lacks these three. With a full mask, each is its AVX2 namesake on both halves.
template <class Whole, class Half>
inline Whole joined(Half low, Half high) {
  const Half halves[] = {low, high};
  Whole whole;
  __builtin_memcpy(&whole, halves, sizeof whole);
  return whole;
}

#undef _mm512_maskz_cvtph_ps
#define _mm512_maskz_cvtph_ps(full, x)                       \
  joined<__m512>(_mm256_cvtph_ps(_mm256_castsi256_si128(x)), \
                 _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1)))

#undef _mm512_maskz_cvtepu16_epi32
#define _mm512_maskz_cvtepu16_epi32(full, x)                        \
  joined<__m512i>(_mm256_cvtepu16_epi32(_mm256_castsi256_si128(x)), \
                  _mm256_cvtepu16_epi32(_mm256_extracti128_si256(x, 1)))

#undef _mm512_maskz_cvtepi8_epi32
#define _mm512_maskz_cvtepi8_epi32(full, x) \
  joined<__m512i>(_mm256_cvtepi8_epi32(x), _mm256_cvtepi8_epi32(_mm_srli_si128(x, 8)))

// Nor has it AVX-512 BF16. These follow the pseudocode in Intel's manual, subnormals included.
inline float flushed(float x) { return __builtin_fabsf(x) < 0x1p-126f ? x * 0 : x; }

template <class To, class From>
inline To same_bits(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

inline __m512bh round_to_bfloats(__m512 second, __m512 first) {
  __m512bh rounded;
  for (int i = 0; i < 32; ++i) {
    const float x = flushed(i < 16 ? first[i] : second[i - 16]);
    const auto bits = same_bits<unsigned>(x);
    rounded[i] = x != x ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  return rounded;
}

inline __m512 add_bfloat_products(__m512 sums, __m512bh a, __m512bh b) {
  const auto widened = [](unsigned short bits) { return flushed(same_bits<float>(bits * 65536u)); };
  for (int i = 31; i >= 0; --i) {  // a lane's odd pair comes first
    sums[i / 2] = flushed(__builtin_fmaf(widened(a[i]), widened(b[i]), flushed(sums[i / 2])));
  }
  return sums;
}

#define _mm512_cvtne2ps_pbh round_to_bfloats
#define _mm512_dpbf16_ps add_bfloat_products
