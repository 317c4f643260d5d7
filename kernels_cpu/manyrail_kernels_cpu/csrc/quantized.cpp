// Packs quantized weights, and decodes them a panel at a time for products in float32.
#include "groups.h"
#include "kernels.h"

namespace manyrail {
namespace {

// The sdk's `QuantizedWeights`.
struct Source {
  const std::uint8_t* codes;
  const char *scales, *offsets;
};

template <class Codes>
void pack_column(const Layer& layer, const Groups& groups, Source source, Index row, char* panel,
                 Index lane) {
  constexpr Index kPerByte = Codes::kPerWord / 4;
  const Index size = groups.scale_bytes / kPanel;
  const std::uint8_t* codes = source.codes + row * layer.depth / kPerByte;
  for (Index g = 0; g < groups.count; ++g) {
    char* group = panel + g * groups.bytes;
    const Index at = (row * groups.count + g) * size, first = g * layer.group_size;
    std::memcpy(group + lane * size, source.scales + at, size);
    if (source.offsets)
      std::memcpy(group + groups.scale_bytes + lane * size, source.offsets + at, size);
    char* words = group + groups.header_bytes + lane * 4;
    for (Index k = 0; k < std::min(layer.group_size, layer.depth - first); ++k) {
      char& target = words[k / Codes::kPerWord * kPanel * 4 + k % 4];
      if constexpr (kPerByte == 2) {
        target |= (codes[(first + k) / 2] >> k % 2 * 4 & 15) << (k & 4);
      } else {
        target = codes[first + k] ^ Codes::kZero;
      }
    }
  }
}

// To `[depth][kPanel]`, with the depth padded to whole groups.
template <class Codes>
void decode(const Layer& layer, const Groups& groups, const char* group, float* out) {
  for (Index g = 0; g < groups.count; ++g, group += groups.bytes) {
    for (Index half = 0; half < 2; ++half) {
      const Vec scale = groups.scales(group, half);
      const Vec offset = layer.has_offsets ? groups.offsets(group, half) : Vec{};
      float* target = out + g * layer.group_size * kPanel + half * kLanes;
      for (Index quad = 0; quad < layer.group_size / 4; ++quad) {
        const Words codes = Codes::read(group + groups.header_bytes, quad, half);
#pragma GCC unroll 4
        for (int byte = 0; byte < 4; ++byte, target += kPanel) {
          store(target, fma(Codes::value(codes, byte), scale, offset));
        }
      }
    }
  }
}

const float* decoded_panel(const Layer& layer, Index panel) {
  thread_local Scratch memory;
  const Groups groups(layer);
  float* floats = memory.take<float>(groups.count * layer.group_size * kPanel);
  const char* start = static_cast<const char*>(layer.packed) + panel * groups.panel_bytes();
  with_codes(layer.dtype,
             [&](auto codes) { decode<decltype(codes)>(layer, groups, start, floats); });
  return floats;
}

}  // namespace

bool pack_quantized(const Team& team, const Layer* layer, const std::uint8_t* codes,
                    const char* scales, const char* offsets) {
  const Groups groups(*layer);
  team.each(layer->panels(), [&](Index panel) {
    char* start = static_cast<char*>(layer->packed) + panel * groups.panel_bytes();
    for (Index lane = 0; lane < kPanel; ++lane) {
      const Index row = layer->source(panel, lane);
      if (row < 0) continue;  // packed memory starts as zeros
      with_codes(layer->dtype, [&](auto type) {
        pack_column<decltype(type)>(*layer, groups, {codes, scales, offsets}, row, start, lane);
      });
    }
  });
  return true;
}

Index quantized::panel_bytes(const Layer& layer) { return Groups(layer).panel_bytes(); }

void quantized::multiply(const Team& team, const Layer& layer, Rows x, float* out) {
  if (layer.round_inputs && layer.dtype != DType::kFp8)
    return multiply_rounded(team, layer, x, out);
  const auto multiply_block = [&](Index row, Index rows, Index panel) {
    dense::multiply_panel(layer, decoded_panel(layer, panel), panel, {x[row], rows, x.stride},
                          out + row * layer.columns);
  };
  for_each_block<kTileRows>(team, x.count, layer.depth * sizeof(float), layer.panels(),
                            multiply_block);
}

void quantized::read_column(const Layer& layer, Index column, float* out) {
  const float* floats = decoded_panel(layer, column / kPanel);
  for (Index k = 0; k < layer.depth; ++k) out[k] = floats[k * kPanel + column % kPanel];
}

}  // namespace manyrail
