// Linear layers and embedding lookups, for dense and quantized weights, and the GEMM epilogue.
#include "kernels.h"

namespace manyrail {

__attribute__((flatten)) void PackedLayer::epilogue(const Vec* sums, Index sums_stride, Index rows,
                                                    Index panel, float* out) const {
  const Index start = first_column(panel, 0);
  const Index remaining = columns - start;
  // The panel's part of a vector that has one value for each row of the checkpoint's weight.
  const auto load_panel = [&](const float* values, Vec* halves) {
    halves[0] = load(values + start, remaining);
    halves[1] = gated ? load(values + columns + start, remaining)
                      : load(values + start + kLanes, remaining - kLanes);
  };
  Vec scales[2] = {splat(1), splat(1)};
  Vec biases[2] = {};
  if (row_scales) load_panel(row_scales, scales);
  if (bias) load_panel(bias, biases);
  const auto store_rows = [&, stride = columns](bool is_gated, ActivationFunction function) {
    for (out += start; rows > 0; --rows, sums += sums_stride, out += stride) {
      const Vec low = fma(sums[0], scales[0], biases[0]);
      const Vec high = fma(sums[1], scales[1], biases[1]);
      if (is_gated) {
        store(out, function.apply_gated(low, high), remaining);
      } else {
        store(out, function.apply(low), remaining);
        store(out + kLanes, function.apply(high), remaining - kLanes);
      }
    }
  };
  // The usual cases are compiled without the branches of the others.
  using Function = ActivationFunction;
  if (!gated && activation.kind == Function::kIdentity) return store_rows(false, {});
  if (gated && activation.kind == Function::kSilu)
    return store_rows(true, {Function::kSilu, 0, 0, 0});
  if (!gated && activation.kind == Function::kGelu)
    return store_rows(false, {Function::kGelu, 0, 0, 0});
  store_rows(gated, activation);
}

Index packed_bytes(const PackedLayer* layer) {
  auto panel_bytes = layer->quantized() ? quantized::panel_bytes : dense::panel_bytes;
  if (layer->dtype == DType::kInt16) panel_bytes = int16::panel_bytes;
  return layer->num_panels() * panel_bytes(*layer);
}

void multiply(const ThreadPool& pool, const PackedLayer& layer, Range panels, Rows x, float* out) {
  if (panels.empty() || x.count == 0) return;
  if (layer.dtype == DType::kInt16) return int16::multiply(pool, layer, panels, x, out);
  (layer.quantized() ? quantized::multiply : dense::multiply)(pool, layer, panels, x, out);
}

bool linear(const ThreadPool& pool, const PackedLayer* layer, const float* x, Index rows,
            Index x_stride, float* out) {
  multiply(pool, *layer, {0, layer->num_panels()}, {x, rows, x_stride}, out);
  return true;
}

// One layer for each head. A task is a head, or a share of its panels if there are more threads.
bool batched_linear(const ThreadPool& pool, const PackedLayer* layers, Index heads, const float* x,
                    Index token_stride, Index head_stride, Index rows, float* out) {
  if (rows == 0) return true;
  const Index columns = layers->columns;
  const Index num_parts = ceil_div(pool.num_threads(), heads);
  pool.parallel_for(heads * num_parts, [&](Index task) {
    const Index head = task / num_parts;
    const Range panels = layers[head].share_of_panels(task % num_parts, num_parts);
    if (panels.empty()) return;
    thread_local Scratch memory;
    float* results = memory.reserve<float>(rows * columns);  // a GEMM's output rows are adjacent
    multiply(ThreadPool::single_thread(), layers[head], panels,
             {x + head * head_stride, rows, token_stride}, results);
    const Index first = panels.first * kPanelWidth;
    const Index count = std::min(columns, panels.end * kPanelWidth) - first;
    for (Index row = 0; row < rows; ++row) {
      std::copy_n(results + row * columns + first, count,
                  out + (row * heads + head) * columns + first);
    }
  });
  return true;
}

// An embedding is one column of a packed table, which lets a tied head share that table.
bool embed(const ThreadPool& pool, const PackedLayer* table, const int32_t* ids, Index count,
           float* out) {
  if (!all_in_range(ids, count, 0, table->columns)) return false;
  const auto read_column = table->quantized() ? quantized::read_column : dense::read_column;
  pool.parallel_for(count,
                    [&](Index row) { read_column(*table, ids[row], out + row * table->depth); });
  return true;
}

}  // namespace manyrail
