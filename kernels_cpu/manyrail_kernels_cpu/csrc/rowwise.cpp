// Norms, activations and RoPE. One thread does the whole of a row.
#include "kernels.h"

namespace manyrail {
namespace {

struct Norm {
  const float* weight;
  const float* bias;
  bool centred;
  float eps;

  // `out` may be `x`.
  void apply(const float* x, Index width, float* out) const {
    Vec sum{}, squares{};
    for (Index i = 0; centred && i < width; i += kLanes) sum += load(x + i, width - i);
    const float mean = sum_of_lanes(sum) / width;
    for (Index i = 0; i < width; i += kLanes) {
      const Vec deviation = load(x + i, width - i, mean) - mean;
      squares = fma(deviation, deviation, squares);
    }
    const float scale = 1 / std::sqrt(sum_of_lanes(squares) / width + eps);
    for (Index i = 0; i < width; i += kLanes) {
      const Index left = width - i;
      const Vec y = (load(x + i, left) - mean) * scale * load(weight + i, left);
      store(out + i, bias ? y + load(bias + i, left) : y, left);
    }
  }
};

void rotate(float* head, Index half, const float* cosines) {
  for (Index i = 0; i < half; i += kLanes) {
    const Index left = half - i;
    const Vec low = load(head + i, left), high = load(head + half + i, left);
    const Vec cos = load(cosines + i, left), sin = load(cosines + half + i, left);
    store(head + i, low * cos - high * sin, left);
    store(head + half + i, high * cos + low * sin, left);
  }
}

}  // namespace

// With a residual, first adds `x` to it in place, and normalizes the sum.
bool norm(const Team& team, const float* x, Index rows, Index x_stride, float* residual,
          Index width, const float* weight, const float* bias, bool centred, float eps,
          float* out) {
  team.each(rows, [&](Index row) {
    const float* source = x + row * x_stride;
    if (residual) {
      float* sum = residual + row * width;
      for (Index i = 0; i < width; ++i) sum[i] += source[i];
      source = sum;
    }
    Norm{weight, bias, centred, eps}.apply(source, width, out + row * width);
  });
  return true;
}

bool activation(const Team& team, const float* x, Index rows, Index x_stride, Index width,
                Activation kind, bool gated, float* out) {
  team.each(rows, [&](Index row) {
    const float* source = x + row * x_stride;
    for (Index i = 0; i < width; i += kLanes) {
      const Index left = width - i;
      const Vec y = activate(kind, load(source + i, left));
      store(out + row * width + i, gated ? y * load(source + width + i, left) : y, left);
    }
  });
  return true;
}

// In place. With a norm's weight, normalizes each head before it is rotated.
bool rope(const Team& team, float* x, Index rows, Index x_stride, Index heads, Index head_size,
          const Id* positions, const float* table, Index table_rows, const float* norm_weight,
          const float* norm_bias, bool centred, float eps) {
  if (!all_within(positions, rows, 0, table_rows)) return false;
  team.each(rows, [&](Index row) {
    for (Index h = 0; h < heads; ++h) {
      float* head = x + row * x_stride + h * head_size;
      if (norm_weight) Norm{norm_weight, norm_bias, centred, eps}.apply(head, head_size, head);
      rotate(head, head_size / 2, table + positions[row] * head_size);
    }
  });
  return true;
}

}  // namespace manyrail
