// Low-rank adapters: y += x * a' * b', with the matrices of each row's slot.
#include "kernels.h"

namespace manyrail {
namespace {

constexpr Index kStretch = 1024;  // as in dense layers
constexpr Index kPair = 2;        // rows of `a` that share one reading of `x`

// Neighbouring rows with one slot, few enough for a tile.
struct Run {
  Index row, height, slot;
};

// Of the rows that have an update. Every thread works out the same list.
const std::vector<Run>& find_runs(const Id* slots, Index rows, const Id* ranks) {
  thread_local std::vector<Run> runs;
  runs.clear();
  for (Index row = 0, height; row < rows; row += height) {
    const Index slot = slots[row], most = std::min<Index>(kTileRows, rows - row);
    for (height = 1; height < most && slots[row + height] == slot;) ++height;
    if (slot >= 0 && ranks[slot] > 0) runs.push_back({row, height, slot});
  }
  return runs;
}

// out[Height][kPair] = x[Height][depth] * a[kPair][depth]'. A rank is too few columns to fill a
// panel, so here the vectors lie along the depth.
template <int Height>
void shrink(const float* x, Index x_stride, const float* a, Index depth, float* out,
            Index out_stride) {
  using Sums = Tile<Height, kPair, kLanes>;
  Sums total;
  for (Index start = 0; start < depth; start += kStretch) {
    Sums part;
    const auto step = [&](Index k, Index count) __attribute__((always_inline)) {
      Sums::each([&](int r, int v) __attribute__((always_inline)) {
        const Vec values = load(x + r * x_stride + k, count);
        part.sums[r][v] = fma(values, load(a + v * depth + k, count), part.sums[r][v]);
      });
    };
    const Index end = std::min(start + kStretch, depth), whole = end - end % kLanes;
    for (Index k = start; k < whole; k += kLanes) step(k, kLanes);
    if (whole < end) step(whole, end - whole);
    total.add(part);
  }
  Sums::each([&](int r, int v) { out[r * out_stride + v] = sum_of_lanes(total.sums[r][v]); });
}

// y[Height][columns] += low[Height][rank] * panel[rank][kPanel]
template <int Height>
void expand(const float* low, Index low_stride, const float* panel, Index rank, float* y,
            Index y_stride, Index columns) {
  Tile<Height> tile;
  tile.accumulate(low, low_stride, panel, 0, rank);
  tile.each([&](int r, int v) {
    const Index left = columns - v * kLanes;
    if (left <= 0) return;
    float* target = y + r * y_stride + v * kLanes;
    store(target, load(target, left) + tile.sums[r][v], left);
  });
}

}  // namespace

Index adapter_panel_width() { return kPanel; }

// For each slot, `a` has [max_rank][inputs] and `b` has [panels][max_rank][kPanel], of which the
// first `ranks[slot]` count. `max_rank` is even.
bool adapt(const Team& team, const float* a, const float* b, const Id* ranks, Index num_slots,
           Index max_rank, Index inputs, Index outputs, const float* x, Index rows, Index x_stride,
           const Id* slots, float* y, Index y_stride) {
  if (!all_within(slots, rows, -1, num_slots)) return false;
  const std::vector<Run>& runs = find_runs(slots, rows, ranks);
  if (runs.empty()) return true;
  float* low = team.shared<float>(Team::kForKernel, rows * max_rank);

  const Index pairs = max_rank / kPair, panels = ceil_div(outputs, kPanel);
  team.deal(runs.size() * pairs, pairs, [&](Index task) {
    const Run& run = runs[task / pairs];
    const Index first = task % pairs * kPair;
    if (first >= ranks[run.slot]) return;
    with_constant<kTileRows>(run.height, [&](auto height) {
      shrink<height>(x + run.row * x_stride, x_stride, a + (run.slot * max_rank + first) * inputs,
                     inputs, low + run.row * max_rank + first, max_rank);
    });
  });
  team.wait();
  team.deal(runs.size() * panels, panels, [&](Index task) {
    const Run& run = runs[task / panels];
    const Index panel = task % panels, column = panel * kPanel;
    with_constant<kTileRows>(run.height, [&](auto height) {
      expand<height>(low + run.row * max_rank, max_rank,
                     b + (run.slot * panels + panel) * max_rank * kPanel, ranks[run.slot],
                     y + run.row * y_stride + column, y_stride, outputs - column);
    });
  });
  return true;
}

}  // namespace manyrail
