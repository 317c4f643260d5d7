// The ops that read a packed layer, whatever its kind.
#include "kernels.h"

namespace manyrail {

void Layer::finish(const Vec* sums, Index sums_stride, Index rows, Index panel, float* out) const {
  const Layer layer = *this;  // a copy, which no store can change
  const Index start = first(panel, 0), left = columns - start;
  Vec low_bias{}, high_bias{};
  if (bias) {
    low_bias = load(bias + start, left);
    high_bias =
        gated ? load(bias + columns + start, left) : load(bias + start + kLanes, left - kLanes);
  }
  for (out += start; rows > 0; --rows, sums += sums_stride, out += layer.columns) {
    const Vec low = sums[0] + low_bias, high = sums[1] + high_bias;
    if (layer.gated) {
      store(out, activate(layer.activation, low) * high, left);
    } else {
      store(out, low, left);
      store(out + kLanes, high, left - kLanes);
    }
  }
}

Index packed_bytes(const Layer* layer) {
  const auto panel_bytes = layer->quantized() ? quantized::panel_bytes : dense::panel_bytes;
  return layer->panels() * panel_bytes(*layer);
}

void multiply(const Team& team, const Layer& layer, Range panels, Rows x, float* out) {
  (layer.quantized() ? quantized::multiply : dense::multiply)(team, layer, panels, x, out);
}

bool linear(const Team& team, const Layer* layer, const float* x, Index rows, Index x_stride,
            float* out) {
  if (rows > 0) multiply(team, *layer, {0, layer->panels()}, {x, rows, x_stride}, out);
  return true;
}

// An embedding is one column of a packed table, which lets a tied head share that table.
bool embed(const Team& team, const Layer* table, const Id* ids, Index count, float* out) {
  if (!all_within(ids, count, 0, table->columns)) return false;
  const auto read_column = table->quantized() ? quantized::read_column : dense::read_column;
  team.each(count, [&](Index row) { read_column(*table, ids[row], out + row * table->depth); });
  return true;
}

}  // namespace manyrail
