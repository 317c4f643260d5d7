// Elementwise functions. Each lane's result depends on that lane alone.
#pragma once

#include "vec.h"

namespace manyrail {

constexpr float kLog2E = 1.44269504f;

// exp(r) - 1 for |r| <= ln(2) / 2, by its Taylor series.
ALWAYS_INLINE Vec expm1_near_zero(Vec r) {
  Vec series = splat(1.0f / 5040);
  for (float c : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f}) {
    series = fma(series, r, splat(c));
  }
  return fma(series * r, r, r);
}

// Within 2 ulp. Exactly 0 below -87, and constant above 88; NaN stays NaN.
ALWAYS_INLINE Vec exp(Vec x) {
  const Vec bounded = x > 88.0f ? splat(88.0f) : x;
  const Vec shifted = fma(bounded, splat(kLog2E), splat(kRoundingMagic));
  const Vec n = shifted - kRoundingMagic;
  // ln(2) in two parts, the first short enough for its product with n to be exact.
  const Vec r = fma(n, splat(-0x1.7f7d1cp-20f), fma(n, splat(-0x1.62e4p-1f), bounded));
  const Vec power = Vec((VecU32(shifted) + 127) << 23);
  return x < -87.0f ? Vec{} : (expm1_near_zero(r) + 1.0f) * power;
}

// By Horner's rule, from the highest power down.
template <class... Floats>
ALWAYS_INLINE Vec polynomial(Vec x, float leading, Floats... coefficients) {
  Vec sum = splat(leading);
  ((sum = fma(sum, x, splat(coefficients))), ...);
  return sum;
}

// 2^x for x <= 0, given a polynomial for it on [-1/2, 1/2]. 0 from -127 down; NaN stays NaN.
template <class... Floats>
ALWAYS_INLINE Vec exp2_by_polynomial(Vec x, Floats... coefficients) {
  const Vec exponent = max(x, splat(-127));
  const Vec shifted = exponent + (kRoundingMagic + 127);
  const Vec r = exponent - (shifted - (kRoundingMagic + 127));
  return polynomial(r, coefficients...) * Vec(VecU32(shifted) << 23);
}

// For x <= 0, by the minimax quintic: within 2 ulp.
ALWAYS_INLINE Vec exp2_nonpositive(Vec x) {
  return exp2_by_polynomial(x, 0.00132647499f, 0.00967152062f, 0.0555073376f, 0.24022242f,
                            0.693146978f, 1.0f);
}

// For x <= 0, and exactly 1 at 0. Cheaper than `exp`, but its relative error grows with |x|, where
// a softmax's weights no longer count.
ALWAYS_INLINE Vec softmax_exp(Vec x) { return exp2_nonpositive(x * kLog2E); }

// The same by the minimax cubic, for results that are rounded to bfloat16, which errs 20 times as
// much.
ALWAYS_INLINE Vec coarse_exp(Vec x) {
  return exp2_by_polynomial(x * kLog2E, 0.0550089f, 0.2422110f, 0.6932829f, 1.0f);
}

ALWAYS_INLINE Vec tanh(Vec x) {
  const Vec twice = x + x;
  const Vec grown = twice * twice < 0.12f ? expm1_near_zero(twice) : exp(twice) - 1.0f;
  return grown / (grown + 2.0f);
}

// x * Phi(x) = max(x, 0) - |x| * Phi(-|x|). The polynomial is a minimax fit of log2(Phi(-a)) that
// leaves an error of 2e-8 in the result, and at 12 is low enough for a tail of exactly 0.
ALWAYS_INLINE Vec gelu(Vec x) {
  const Vec a = min(abs(x), splat(12));
  const Vec log_tail =
      polynomial(a, -2.33493782e-06f, 3.37376766e-05f, -0.000161293147f, -0.000191705253f,
                 0.00712686741f, -0.0525336147f, -0.459198281f, -1.15110604f, -1.0f);
  return fma(-a, exp2_nonpositive(log_tail), max(x, Vec{}));
}

ALWAYS_INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp(-x)); }

// max(x, 0) + log(1 + exp(-|x|)), by the series of log(1 + e) = 2 atanh(e / (2 + e)).
ALWAYS_INLINE Vec softplus(Vec x) {
  const Vec e = exp(-abs(x));
  const Vec z = e / (2.0f + e);
  Vec series = splat(1.0f / 15);
  for (float c : {1.0f / 13, 1.0f / 11, 1.0f / 9, 1.0f / 7, 1.0f / 5, 1.0f / 3, 1.0f}) {
    series = fma(series, z * z, splat(c));
  }
  return fma(z + z, series, max(x, Vec{}));
}

// Mirrored by `ActivationFunction` in activation.py, which also numbers the kinds.
struct ActivationFunction {
  enum Kind : Index {
    kIdentity,
    kSilu,
    kGelu,
    kGeluTanh,
    kRelu,
    kSigmoid,
    kClampedSwiglu,
    kSquaredRelu
  } kind;
  // Of kClampedSwiglu only.
  float alpha;
  float limit;
  float up_offset;

  ALWAYS_INLINE Vec apply(Vec x) const {
    switch (kind) {
      case kIdentity:
        return x;
      case kSilu:
        return x / (1.0f + exp(-x));
      case kGeluTanh:  // (1 + tanh(u)) / 2 is the logistic function of 2u
        return x / (1.0f + exp(x * fma(x * x, splat(-0.0713548163f), splat(-1.59576912f))));
      case kGelu:
        return gelu(x);
      case kRelu:
        return x < 0.0f ? Vec{} : x;
      case kSigmoid:
        return sigmoid(x);
      case kClampedSwiglu:
        x = min(x, splat(limit));
        return x * sigmoid(alpha * x);
      case kSquaredRelu:
        return x < 0.0f ? Vec{} : x * x;
    }
    return x;
  }

  ALWAYS_INLINE Vec apply_gated(Vec gate, Vec up) const {
    if (kind == kClampedSwiglu) up = max(min(up, splat(limit)), splat(-limit)) + up_offset;
    return apply(gate) * up;
  }
};

}  // namespace manyrail
