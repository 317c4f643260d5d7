// Products of int8 and int4 weights with inputs rounded to bytes.
//
// A token's inputs are rounded in runs, each with a scale of its own. The sum over a run is exact,
// and each output adds its runs in order of depth, so neither tiles nor batches can change a bit.
#include "groups.h"

namespace manyrail {
namespace {

// A run's sum starts from the bits of kRounder, and so is also the float kRounder + sum.
template <Index Length>
struct Run {
  std::int8_t codes[Length];
  float scale;
  float scaled_rounder;  // exact, since the scale's last two bits are 0
  float total;           // of the rounded inputs: what a weight's offset multiplies
  std::int32_t start;    // of a sum: it also cancels the zero that weights are stored with

  template <class Codes>
  ALWAYS_INLINE void round(const float* x, Index count) {
    Vec values[Length / kLanes], peaks{};
    for (Index v = 0; v < Length / kLanes; ++v) {
      values[v] = load(x + v * kLanes, count - v * kLanes);
      peaks = widest(peaks, values[v]);
    }
    scale = Vec(Words(Vec{reduce(peaks, widest) * (1.0f / 127)}) & ~3u)[0];
    scaled_rounder = scale * kRounder;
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
    start = read_as<std::int32_t>(&kRounder) - Codes::kZero * sum_of_lanes(sums);
  }

  // One instruction, in place of a conversion and a product.
  ALWAYS_INLINE Vec scaled(Ints sums) const {
    if constexpr (kFused) return fma(Vec(sums), splat(scale), -splat(scaled_rounder));
    return (Vec(sums) - kRounder) * scale;
  }

  ALWAYS_INLINE Words quad(Index index) const {
    return Words{} + read_as<std::uint32_t>(codes + 4 * index);
  }
};

template <class Codes, Index Length>
struct Product {
  static constexpr int kRows = kRegisters == 16 ? 4 : 6;
  static constexpr bool kNibbles = Codes::kType == DType::kInt4;
  static constexpr bool kStartsLate = kNibbles && kShortSums;

  const Layer& layer;
  Codes format;
  Groups groups;
  RowsOf<Run<Length>> runs;
  float* out;

  Index steps() const { return runs.stride; }
  Index row_bytes() const { return steps() * sizeof(Run<Length>); }
  Index panel_bytes() const { return groups.panel_bytes(); }

  template <int Height>
  ALWAYS_INLINE void add_run(const Run<Length>* run, const char* group, const char* codes,
                             Tile<Height>& totals) const {
    const auto of_row = [&](int r) -> const Run<Length>& { return run[r * runs.stride]; };
    Ints sums[Height][2];
    totals.each(
        [&](int r, int half) { sums[r][half] = Ints{} + (kStartsLate ? 0 : of_row(r).start); });
#pragma GCC unroll 8
    for (Index quad = 0; quad < Length / 4; ++quad) {
      const Words weights[2] = {format.read(codes, quad, 0), format.read(codes, quad, 1)};
      totals.each([&](int r, int half) {
        const auto add = kNibbles ? dot_nibbles : dot_bytes;
        sums[r][half] = add(sums[r][half], weights[half], of_row(r).quad(quad));
        pin(sums[r][half]);
      });
    }
    const Vec scales[2] = {groups.scales(group, 0), groups.scales(group, 1)};
    totals.each([&](int r, int half) {
      const Ints sum = kStartsLate ? nibble_sums(sums[r][half]) + of_row(r).start : sums[r][half];
      totals.sums[r][half] = fma(of_row(r).scaled(sum), scales[half], totals.sums[r][half]);
    });
    if (!layer.has_offsets) return;
    const Vec offsets[2] = {groups.offsets(group, 0), groups.offsets(group, 1)};
    totals.each([&](int r, int half) {
      totals.sums[r][half] = fma(offsets[half], splat(of_row(r).total), totals.sums[r][half]);
    });
  }

  template <int Height, int Panels>
  __attribute__((noinline, flatten)) void tile(Index row, Index panel, Index apart,
                                               Lookahead ahead) const {
    const Index distance = apart * panel_bytes();
    const char* group = static_cast<const char*>(layer.packed) + panel * panel_bytes();
    const char* codes = group + groups.header_bytes;
    auto fetched = reinterpret_cast<std::uintptr_t>(ahead.address), due = fetched;
    Tile<Height> totals[Panels];
    for (const Run<Length>* run = runs[row]; run < runs[row + 1]; ++run) {
      for (due += ahead.step; fetched < due; fetched += kCacheLine) {
        for (int p = 0; p < Panels; ++p)
          __builtin_prefetch(reinterpret_cast<void*>(fetched + p * distance));
      }
#pragma GCC unroll 1
      for (int p = 0; p < Panels; ++p) {
        add_run(run, group + p * distance, codes + p * distance, totals[p]);
      }
      codes += Codes::bytes_for(Length);
      if (codes == group + groups.bytes) group = codes, codes += groups.header_bytes;
    }
    for (int p = 0; p < Panels; ++p) {
      Vec finished[Height][2];  // a copy, so that the totals can stay in registers
      totals[p].each([&](int r, int half) { finished[r][half] = totals[p].sums[r][half]; });
      layer.finish(finished[0], 2, Height, panel + p * apart, out + row * layer.columns);
    }
  }
};

template <Index Length, class Codes>
void multiply_in_runs(const Team& team, const Layer& layer, Range panels, const Codes& format,
                      Rows x, float* out) {
  const Groups groups(layer);
  const Index per_row = groups.count * layer.group_size / Length;
  const auto round = [&](Index row, Run<Length>* runs) {
    for (Index i = 0; i < per_row; ++i) {
      runs[i].template round<Codes>(x[row] + i * Length, layer.depth - i * Length);
    }
  };
  const auto runs = round_rows<Run<Length>>(team, x.count, per_row, round);
  const Product<Codes, Length> product{layer, format, groups, runs, out};
  Tiling(product).run(team, x.count, panels);
}

}  // namespace

void multiply_rounded(const Team& team, const Layer& layer, Range panels, Rows x, float* out) {
  with_codes(layer, [&](auto format) {
    // matrix.py narrows codes only in groups that suit these runs, which spares the compiler.
    constexpr DType kType = decltype(format)::kType;
    constexpr bool kUsual = kType == DType::kInt4 || kType == DType::kInt8;
    if constexpr (kUsual || kType == DType::kInt6) {
      if (layer.group_size % 32) return multiply_in_runs<16>(team, layer, panels, format, x, out);
    }
    if constexpr (kUsual || kType == DType::kInt5 || kType == DType::kLevels) {
      multiply_in_runs<32>(team, layer, panels, format, x, out);
    }
  });
}

}  // namespace manyrail
