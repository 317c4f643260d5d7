// Packs quantized weights, and decodes them a panel at a time for products in float32.
#include <array>

#include "groups.h"
#include "kernels.h"

namespace manyrail {
namespace {

// The sdk's `QuantizedWeights`.
struct Source {
  const std::uint8_t* codes;
  const char *scales, *offsets;
};

// For each value of a byte of the sdk's int8 or fp8 codes, the bits that are stored.
template <class Codes>
std::array<std::uint8_t, 256> stored_bits(const Layer& layer) {
  std::array<std::uint8_t, 256> bits;
  for (int byte = 0; byte < 256; ++byte) bits[byte] = byte + Codes::kZero;
  for (int level = 0; Codes::kType == DType::kLevels && level < 16; ++level) {
    bits[std::uint8_t(layer.levels[level])] = level;
  }
  return bits;
}

template <class Codes>
void pack_panel(const Layer& layer, Source source, Index panel) {
  constexpr bool kNibbles = Codes::kType == DType::kInt4;  // in the source too
  const Groups groups(layer);
  const auto stored = stored_bits<Codes>(layer);
  const Index size = groups.scale_bytes / kPanel;
  for (Index g = 0; g < groups.count; ++g) {
    char* group = static_cast<char*>(layer.packed) + (panel * groups.count + g) * groups.bytes;
    const Index first = g * layer.group_size;
    const Index count = std::min(layer.group_size, layer.depth - first);
    for (Index lane = 0; lane < kPanel; ++lane) {
      const Index row = layer.source(panel, lane);
      if (row < 0) continue;  // packed memory starts as zeros
      const Index at = (row * groups.count + g) * size;
      std::memcpy(group + lane * size, source.scales + at, size);
      if (source.offsets)
        std::memcpy(group + groups.scale_bytes + lane * size, source.offsets + at, size);
      const std::uint8_t* codes = source.codes + (row * layer.depth + first) / (kNibbles ? 2 : 1);
      char* packed = group + groups.header_bytes;
      for (Index k = 0; k < count; ++k) {
        Codes::write(packed, k, lane, kNibbles ? codes[k / 2] >> k % 2 * 4 & 15 : stored[codes[k]]);
      }
    }
  }
}

// To `[depth][kPanel]`, with the depth padded to whole groups.
template <class Codes>
void decode(const Layer& layer, const Codes& format, const Groups& groups, const char* group,
            float* out) {
  for (Index g = 0; g < groups.count; ++g, group += groups.bytes) {
    for (Index half = 0; half < 2; ++half) {
      const Vec scale = groups.scales(group, half);
      const Vec offset = layer.has_offsets ? groups.offsets(group, half) : Vec{};
      float* target = out + g * layer.group_size * kPanel + half * kLanes;
      for (Index quad = 0; quad < layer.group_size / 4; ++quad) {
        const Words codes = format.read(group + groups.header_bytes, quad, half);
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
  with_codes(layer, [&](auto format) { decode(layer, format, groups, start, floats); });
  return floats;
}

}  // namespace

bool pack_quantized(const Team& team, const Layer* layer, const std::uint8_t* codes,
                    const char* scales, const char* offsets) {
  with_codes(*layer, [&](auto format) {
    team.each(layer->panels(), [&](Index panel) {
      pack_panel<decltype(format)>(*layer, {codes, scales, offsets}, panel);
    });
  });
  return true;
}

Index quantized::panel_bytes(const Layer& layer) { return Groups(layer).panel_bytes(); }

void quantized::multiply(const Team& team, const Layer& layer, Range panels, Rows x, float* out) {
  if (layer.round_inputs && layer.dtype != DType::kFp8)
    return multiply_rounded(team, layer, panels, x, out);
  const auto multiply_block = [&](Index row, Index rows, Index panel) {
    dense::multiply_panel(layer, decoded_panel(layer, panel), panel, {x[row], rows, x.stride},
                          out + row * layer.columns);
  };
  for_each_block<kTileRows>(team, x.count, layer.depth * sizeof(float), panels, multiply_block);
}

void quantized::read_column(const Layer& layer, Index column, float* out) {
  const float* floats = decoded_panel(layer, column / kPanel);
  for (Index k = 0; k < layer.depth; ++k) out[k] = floats[k * kPanel + column % kPanel];
}

}  // namespace manyrail
