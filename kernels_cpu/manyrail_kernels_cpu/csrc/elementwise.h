// Elementwise functions. Each lane's result depends on that lane alone.
#pragma once

#include "vec.h"

namespace manyrail {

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
  const Vec shifted = fma(bounded, splat(1.44269504f), splat(kRoundingMagic));
  const Vec n = shifted - kRoundingMagic;
  // ln(2) in two parts, the first short enough for its product with n to be exact.
  const Vec r = fma(n, splat(-0x1.7f7d1cp-20f), fma(n, splat(-0x1.62e4p-1f), bounded));
  const Vec power = Vec((VecU32(shifted) + 127) << 23);
  return x < -87.0f ? Vec{} : (expm1_near_zero(r) + 1.0f) * power;
}

// For x <= 0 and results that are rounded to bfloat16, which errs 20 times as much. Exactly 1 at 0,
// and 0 below -88; NaN stays NaN.
ALWAYS_INLINE Vec coarse_exp(Vec x) {
  const Vec exponent = max(x * 1.44269504f, splat(-127));
  const Vec shifted = exponent + (kRoundingMagic + 127);
  const Vec r = exponent - (shifted - (kRoundingMagic + 127));
  Vec series = splat(0.0550089f);  // the minimax cubic for 2^r
  for (float c : {0.2422110f, 0.6932829f, 1.0f}) series = fma(series, r, splat(c));
  return series * Vec(VecU32(shifted) << 23);
}

ALWAYS_INLINE Vec tanh(Vec x) {
  const Vec twice = x + x;
  const Vec grown = twice * twice < 0.12f ? expm1_near_zero(twice) : exp(twice) - 1.0f;
  return grown / (grown + 2.0f);
}

__attribute__((noinline)) inline Vec exact_gelu(Vec x) {
  for (int i = 0; i < kLanes; ++i) x[i] *= 0.5f * std::erfc(x[i] * -0.707106781f);
  return x;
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
        return exact_gelu(x);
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
