// Products of int8 and int4 weights with inputs rounded to bytes.
//
// A token's inputs are rounded in runs, each with a scale of its own. The sum over a run is exact,
// and each output adds its runs in order of depth, so neither tiles nor batches can change a bit.
#include "groups.h"

namespace manyrail {
namespace {

template <Index Length>
struct Run {
  std::int8_t codes[Length];
  float scale;
  float total;         // of the rounded inputs: what a weight's offset multiplies
  std::int32_t start;  // of a sum, to cancel the zero that weights are stored with

  template <class Codes>
  ALWAYS_INLINE void round(const float* x, Index count) {
    Vec values[Length / kLanes], peaks{};
    for (Index v = 0; v < Length / kLanes; ++v) {
      values[v] = load(x + v * kLanes, count - v * kLanes);
      peaks = widest(peaks, values[v]);
    }
    scale = reduce(peaks, widest) * (1.0f / 127);
    // Zeros and subnormals round to 0. A NaN is passed on by the scale.
    const float inverse = scale >= std::numeric_limits<float>::min() ? 1 / scale : 0;
    Ints sums{};
    for (Index v = 0; v < Length / kLanes; ++v) {
      const Ints whole = Ints(Words(fma(values[v], splat(inverse), splat(kRounder))) << 24) >> 24;
      const Bytes bytes = to_bytes(whole);
      std::memcpy(codes + v * kLanes, &bytes, sizeof bytes);
      sums += whole;
    }
    total = scale * sum_of_lanes(sums);
    start = -Codes::kZero * sum_of_lanes(sums);
  }

  ALWAYS_INLINE Words quad(Index index) const {
    return Words{} + read_as<std::uint32_t>(codes + 4 * index);
  }
};

template <class Codes, Index Length>
struct Product {
  static constexpr int kRows = kRegisters == 16 ? 4 : 6;

  const Layer& layer;
  Groups groups;
  Index runs_per_group;
  Run<Length>* runs;  // [rows][steps()]
  float* out;

  Index steps() const { return groups.count * runs_per_group; }
  Index row_bytes() const { return steps() * sizeof(Run<Length>); }
  Index panel_bytes() const { return groups.panel_bytes(); }

  void round(Rows x, Index first, Index end) const {
    for (Index row = first / steps(), step = first % steps(); first < end; ++first) {
      runs[first].template round<Codes>(x[row] + step * Length, layer.depth - step * Length);
      if (++step == steps()) step = 0, ++row;
    }
  }

  template <int Height>
  ALWAYS_INLINE void add_run(const Run<Length>* run, Index stride, const char* group,
                             const char* codes, Tile<Height>& totals) const {
    const Vec scales[2] = {groups.scales(group, 0), groups.scales(group, 1)};
    Ints sums[Height][2] = {};
#pragma GCC unroll 8
    for (Index quad = 0; quad < Length / 4; ++quad) {
      const Words weights[2] = {Codes::read(codes, quad, 0), Codes::read(codes, quad, 1)};
      totals.each([&](int r, int half) {
        const auto add = Codes::kNibbles ? dot_nibbles : dot_bytes;
        sums[r][half] = add(sums[r][half], weights[half], run[r * stride].quad(quad));
        pin(sums[r][half]);
      });
    }
    totals.each([&](int r, int half) {
      const Run<Length>& own = run[r * stride];
      Ints sum = Codes::kNibbles ? nibble_sums(sums[r][half]) : sums[r][half];
      if constexpr (Codes::kZero != 0) sum += own.start;
      totals.sums[r][half] = fma(to_floats(sum), scales[half] * own.scale, totals.sums[r][half]);
    });
  }

  template <int Height>
  ALWAYS_INLINE void add_offsets(const Run<Length>* run, const char* group,
                                 Tile<Height>& totals) const {
    for (Index g = 0; g < groups.count; ++g, group += groups.bytes) {
      const Vec offsets[2] = {groups.offsets(group, 0), groups.offsets(group, 1)};
      for (Index i = 0; i < runs_per_group; ++i, ++run) {
        totals.each([&](int r, int half) {
          totals.sums[r][half] =
              fma(offsets[half], splat(run[r * steps()].total), totals.sums[r][half]);
        });
      }
    }
  }

  template <int Height, int Panels>
  __attribute__((noinline, flatten)) void tile(Index row, Index panel, Index apart,
                                               Lookahead ahead) const {
    const Index stride = steps(), distance = apart * panel_bytes();
    const Run<Length>* first = runs + row * stride;
    const char* start = static_cast<const char*>(layer.packed) + panel * panel_bytes();
    const char *group = start, *codes = start + groups.header_bytes;
    auto fetched = reinterpret_cast<std::uintptr_t>(ahead.address), due = fetched;
    Tile<Height> totals[Panels];
    for (const Run<Length>* run = first; run < first + stride; ++run) {
      for (due += ahead.step; fetched < due; fetched += kCacheLine) {
        for (int p = 0; p < Panels; ++p)
          __builtin_prefetch(reinterpret_cast<void*>(fetched + p * distance));
      }
#pragma GCC unroll 1
      for (int p = 0; p < Panels; ++p) {
        add_run(run, stride, group + p * distance, codes + p * distance, totals[p]);
      }
      codes += Codes::bytes_for(Length);
      if (codes == group + groups.bytes) group = codes, codes += groups.header_bytes;
    }
    for (int p = 0; p < Panels; ++p) {
      if (layer.has_offsets) add_offsets(first, start + p * distance, totals[p]);
      layer.finish(totals[p].sums[0], 2, Height, panel + p * apart, out + row * layer.columns);
    }
  }
};

template <class Codes, Index Length>
void multiply(const Team& team, const Layer& layer, Rows x, float* out) {
  Product<Codes, Length> product{layer, Groups(layer), layer.group_size / Length, nullptr, out};
  const Index count = x.count * product.steps();
  if (x.count <= 2) {  // each thread rounds for itself sooner than it could wait for the others
    thread_local Scratch memory;
    product.runs = memory.take<Run<Length>>(count);
    product.round(x, 0, count);
  } else {
    product.runs = team.shared<Run<Length>>(Team::kForLayer, count);
    team.split(count, [&](Index first, Index end) { product.round(x, first, end); });
    team.wait();
  }
  Tiling(product).run(team, x.count);
}

template <class Codes>
void multiply(const Team& team, const Layer& layer, Rows x, float* out) {
  (layer.group_size % 32 ? multiply<Codes, 16> : multiply<Codes, 32>)(team, layer, x, out);
}

}  // namespace

void multiply_rounded(const Team& team, const Layer& layer, Rows x, float* out) {
  if (layer.dtype == DType::kInt4) return multiply<Codes<DType::kInt4>>(team, layer, x, out);
  multiply<Codes<DType::kInt8>>(team, layer, x, out);
}

}  // namespace manyrail
