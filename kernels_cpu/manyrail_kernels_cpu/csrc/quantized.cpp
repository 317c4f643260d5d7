// Decodes quantized weights: their scales, and a super-block at a time for a float32 GEMM.
#include "quantized.h"

#include "float_gemm.h"

namespace manyrail {
namespace {

// Calls `body(group, half, values)` for each vector of one part of a header.
template <class Stored, class Body>
ALWAYS_INLINE void for_each_vector(const char* part, Index num_groups, Body body) {
  const auto* values = reinterpret_cast<const Stored*>(part);
  for (Index group = 0; group < num_groups; ++group, values += kPanelWidth) {
    body(group, 0, values);
    body(group, 1, values + kLanes);
  }
}

template <class Stored>
void read_floats(const QuantizedPanels& panels, const SuperBlock& block, bool has_offsets,
                 GroupScales* groups) {
  for_each_vector<Stored>(
      panels.group_values(block, 0), block.num_groups,
      [&](Index g, Index half, const Stored* values) { groups[g].scales[half] = load(values); });
  if (!has_offsets) return;
  for_each_vector<Stored>(
      panels.group_values(block, 1), block.num_groups,
      [&](Index g, Index half, const Stored* values) { groups[g].offsets[half] = load(values); });
}

void read_factors(const PackedLayer& layer, const QuantizedPanels& panels, const SuperBlock& block,
                  GroupScales* groups) {
  const auto for_each_product = [&](Index part, auto body) {
    const auto* halves = reinterpret_cast<const Half*>(panels.coarse_values(block, part));
    const Vec coarse[2] = {load(halves), load(halves + kLanes)};
    for_each_vector<std::int8_t>(panels.group_values(block, part), block.num_groups,
                                 [&](Index g, Index half, const std::int8_t* fine) {
                                   body(groups[g], half, coarse[half] * load(fine));
                                 });
  };
  for_each_product(0,
                   [](GroupScales& group, Index half, Vec scale) { group.scales[half] = scale; });
  if (!layer.has_offsets) return;
  const Vec shift = splat(layer.code_shift);
  for_each_product(1, [&](GroupScales& group, Index half, Vec offset) {
    group.offsets[half] = fma(shift, group.scales[half], offset);
  });
}

// The scales of E2M1 numbers, halved since the codes are doubled.
void read_microscales(const PackedLayer& layer, const SuperBlock& block, GroupScales* groups) {
  const bool is_e8m0 = layer.scale_dtype == DType::kE8M0;
  for_each_vector<char>(block.header, block.num_groups, [&](Index g, Index half, const char* bits) {
    const VecU32 bytes = VecU32(from_bytes(read_as<Bytes>(bits)));
    groups[g].scales[half] = 0.5f * (is_e8m0 ? from_e8m0(bytes & 0xff) : from_fp8(bytes << 24));
  });
}

// Dequantizes a super-block to `[depth][kPanelWidth]` floats, which last until the next call.
const float* dequantize(const PackedLayer& layer, const QuantizedPanels& panels,
                        const SuperBlock& block) {
  thread_local Scratch memory;
  float* floats = memory.reserve<float>(kSuperBlockDepth * kPanelWidth);
  SuperBlockScales groups;
  panels.read_scales(block, groups);
  dispatch_code_format(layer, [&](auto format) {
    for (Index quad = 0; quad < block.depth / 4; ++quad) {
      const GroupScales& group = groups[panels.group_of(4 * quad)];
      for (Index half = 0; half < 2; ++half) {
        const Vec scale = group.scales[half];
        const Vec offset = layer.has_offsets ? group.offsets[half] : Vec{};
        const VecU32 codes = format.read(block.codes, quad, half);
        float* target = floats + 4 * quad * kPanelWidth + half * kLanes;
#pragma GCC unroll 4
        for (int byte = 0; byte < 4; ++byte, target += kPanelWidth) {
          store(target, fma(format.value(codes, byte), scale, offset));
        }
      }
    }
  });
  return floats;
}

// A slab is a super-block.
class DequantizingGemm : public FloatGemm<float, kSuperBlockDepth> {
 public:
  DequantizingGemm(const ThreadPool& pool, const PackedLayer& layer, Rows x)
      : FloatGemm(pool, x, layer.depth), layer_(layer), panels_(layer) {}

  Index slab_bytes(Index slab) const {
    return panels_.offset_of(slab + 1) - panels_.offset_of(slab);
  }

  const char* slab_address(Index panel, Index slab) const { return panels_.address(panel, slab); }

  const float* load_slab(Index panel, Index slab) const {
    return dequantize(layer_, panels_, panels_.at(panel, slab));
  }

 private:
  const PackedLayer& layer_;
  QuantizedPanels panels_;
};

}  // namespace

void QuantizedPanels::read_scales(const SuperBlock& block, GroupScales* groups) const {
  switch (layer_.scale_dtype) {
    case DType::kInt8:
      return read_factors(layer_, *this, block, groups);
    case DType::kFloat16:
      return read_floats<Half>(*this, block, layer_.has_offsets, groups);
    case DType::kFloat32:
      return read_floats<float>(*this, block, layer_.has_offsets, groups);
    case DType::kNone:
      return void(groups->scales[0] = groups->scales[1] = splat(1));
    default:
      return read_microscales(layer_, block, groups);
  }
}

Index quantized::panel_bytes(const PackedLayer& layer) {
  return QuantizedPanels(layer).panel_bytes();
}

void quantized::multiply(const ThreadPool& pool, const PackedLayer& layer, Range panels, Rows x,
                         float* out) {
  if (layer.quantize_inputs && layer.dtype != DType::kFp8)
    return multiply_int8(pool, layer, panels, x, out);
  const DequantizingGemm gemm(pool, layer, x);
  BlockedGemm(layer, gemm, out).run(pool, panels);
}

void quantized::read_column(const PackedLayer& layer, Index column, float* out) {
  const QuantizedPanels panels(layer);
  const float row_scale = layer.row_scales ? layer.row_scales[column] : 1;
  for (Index first = 0; first < layer.depth; first += kSuperBlockDepth) {
    const SuperBlock block = panels.at(column / kPanelWidth, first / kSuperBlockDepth);
    const float* floats = dequantize(layer, panels, block) + column % kPanelWidth;
    const Index count = std::min(kSuperBlockDepth, layer.depth - first);
    for (Index k = 0; k < count; ++k) out[first + k] = floats[k * kPanelWidth] * row_scale;
  }
}

}  // namespace manyrail
