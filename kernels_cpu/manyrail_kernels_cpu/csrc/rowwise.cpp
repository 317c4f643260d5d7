// Norms, activations and RoPE. One thread does the whole of a norm's row or group, or of a head.
#include "kernels.h"

namespace manyrail {
namespace {

// One running total would lose the last digits of a wide row whose mean is far from zero.
float blocked_sum(const float* x, Index width) {
  constexpr Index kBlockSize = 64 * kLanes;
  Vec total{};
  for (Index start = 0; start < width; start += kBlockSize) {
    const Index end = std::min(width, start + kBlockSize);
    Vec sum{};
    for (Index i = start; i < end; i += kLanes) sum += load(x + i, end - i);
    total += sum;
  }
  return sum_of_lanes(total);
}

}  // namespace

// Mirrored by `_NormLayer` in rowwise.py.
struct NormLayer {
  const float* weight;
  const float* bias;
  bool subtract_mean;  // LayerNorm, not RMSNorm
  float eps;

  // `out` may be `x`.
  void apply(const float* x, Index width, float* out) const {
    const float mean = subtract_mean ? blocked_sum(x, width) / width : 0;
    Vec squares{};
    for (Index i = 0; i < width; i += kLanes) {
      const Vec deviation = load(x + i, width - i, mean) - mean;
      squares = fma(deviation, deviation, squares);
    }
    const float scale = 1 / std::sqrt(sum_of_lanes(squares) / width + eps);
    for (Index i = 0; i < width; i += kLanes) {
      const Index remaining = width - i;
      const Vec y = (load(x + i, remaining) - mean) * scale * load(weight + i, remaining);
      store(out + i, bias ? y + load(bias + i, remaining) : y, remaining);
    }
  }
};

namespace {

void rotate(float* head, Index half, const float* cosines) {
  for (Index i = 0; i < half; i += kLanes) {
    const Index remaining = half - i;
    const Vec low = load(head + i, remaining);
    const Vec high = load(head + half + i, remaining);
    const Vec cos = load(cosines + i, remaining);
    const Vec sin = load(cosines + half + i, remaining);
    store(head + i, low * cos - high * sin, remaining);
    store(head + half + i, high * cos + low * sin, remaining);
  }
}

}  // namespace

// With a residual, first adds `x` to it in place, and normalizes the sum.
bool norm(const ThreadPool& pool, const NormLayer* layer, const float* x, Index rows,
          Index x_stride, float* residual, Index width, float* out) {
  const NormLayer local = *layer;  // a copy, which the stores below cannot alias
  pool.parallel_for(rows, [&](Index row) {
    const float* source = x + row * x_stride;
    if (residual) {
      float* sum = residual + row * width;
      for (Index i = 0; i < width; ++i) sum[i] += source[i];
      source = sum;
    }
    local.apply(source, width, out + row * width);
  });
  return true;
}

bool gated_norm(const ThreadPool& pool, const float* x, Index rows, Index x_stride,
                const float* gates, Index gate_stride, Index width, Index group_size,
                const float* weight, float eps, const ActivationFunction* function,
                bool norm_before_gate, float* out) {
  const ActivationFunction local = *function;  // a copy, which the stores below cannot alias
  const Index groups = width / group_size;
  pool.parallel_for(rows * groups, [&](Index task) {
    const Index row = task / groups;
    const Index first = task % groups * group_size;
    const float* source = x + row * x_stride + first;
    const float* gate = gates + row * gate_stride + first;
    float* result = out + row * width + first;
    const NormLayer norm{weight + first, nullptr, false, eps};
    if (norm_before_gate) {
      norm.apply(source, group_size, result);
      source = result;
    }
    for (Index i = 0; i < group_size; i += kLanes) {
      const Index remaining = group_size - i;
      const Vec y = local.apply(load(gate + i, remaining)) * load(source + i, remaining);
      store(result + i, y, remaining);
    }
    if (!norm_before_gate) norm.apply(result, group_size, result);
  });
  return true;
}

bool activation(const ThreadPool& pool, const float* x, Index rows, Index x_stride, Index width,
                const ActivationFunction* function, bool gated, float* out) {
  const ActivationFunction local = *function;  // a copy, which the stores below cannot alias
  pool.parallel_for_columns(rows, width, [&](Index row, Range columns) {
    const float* source = x + row * x_stride;
    for (Index i = columns.first; i < columns.end; i += kLanes) {
      const Index remaining = width - i;
      const Vec gate = load(source + i, remaining);
      const Vec y =
          gated ? local.apply_gated(gate, load(source + width + i, remaining)) : local.apply(gate);
      store(out + row * width + i, y, remaining);
    }
  });
  return true;
}

// In place. Each head is normalized before it is rotated, unless its norm is null.
bool rope(const ThreadPool& pool, const int32_t* positions, Index rows, const float* table,
          Index table_rows, Index head_size, float* queries, Index query_stride, Index query_heads,
          const NormLayer* query_norm, float* keys, Index key_stride, Index key_heads,
          const NormLayer* key_norm) {
  if (!all_in_range(positions, rows, 0, table_rows)) return false;
  const Index heads = query_heads + key_heads;
  pool.parallel_for(rows * heads, [&](Index task) {
    const Index row = task / heads;
    const Index h = task % heads;
    const bool is_query = h < query_heads;
    float* head = is_query ? queries + row * query_stride + h * head_size
                           : keys + row * key_stride + (h - query_heads) * head_size;
    const NormLayer* norm = is_query ? query_norm : key_norm;
    if (norm) NormLayer(*norm).apply(head, head_size, head);
    rotate(head, head_size / 2, table + positions[row] * head_size);
  });
  return true;
}

}  // namespace manyrail
