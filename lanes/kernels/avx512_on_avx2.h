// The AVX-512 intrinsics that the kernels call, for a processor that has only AVX2.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <immintrin.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/test.h>

// Debian's SIMDe lacks these two. With a full mask, each is its AVX2 namesake on both halves.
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

#undef _mm512_maskz_cvtepi8_epi32
#define _mm512_maskz_cvtepi8_epi32(full, x) \
  joined<__m512i>(_mm256_cvtepi8_epi32(x), _mm256_cvtepi8_epi32(_mm_srli_si128(x, 8)))
