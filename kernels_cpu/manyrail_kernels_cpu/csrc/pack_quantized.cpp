// Packs the sdk's `QuantizedWeights` into the panels that quantized.h describes.
#include "kernels.h"
#include "quantized.h"

namespace manyrail {
namespace {

using VecU8 = std::uint8_t __attribute__((vector_size(sizeof(VecU32))));

// One panel's columns of a matrix that has a row for each row of the checkpoint's weight.
class PanelSource {
 public:
  PanelSource(const PackedLayer& layer, Index panel) {
    for (Index lane = 0; lane < kPanelWidth; ++lane) rows_[lane] = layer.source_row(panel, lane);
  }

  // Transposes the `Item`s in `range` of each row to `target`, as [range][kPanelWidth]. What lies
  // past the end of a row, or in a column of padding, is left as it was.
  template <class Item>
  void transpose(const void* matrix, Index row_bytes, Range range, void* target) const {
    constexpr Index kSize = sizeof(Item);
    const Index whole_end = std::min(range.end, row_bytes / kSize);
    for (Index lane = 0; lane < kPanelWidth; ++lane) {
      if (rows_[lane] < 0) continue;
      const char* row = static_cast<const char*>(matrix) + rows_[lane] * row_bytes;
      char* item = static_cast<char*>(target) + lane * kSize;
      for (Index i = range.first; i < whole_end; ++i, item += kPanelWidth * kSize) {
        std::memcpy(item, row + i * kSize, kSize);
      }
      if (whole_end < range.end) std::memcpy(item, row + whole_end * kSize, row_bytes % kSize);
    }
  }

  void transpose_scales(const void* matrix, Index scale_bytes, Index row_size, Range range,
                        void* target) const {
    if (scale_bytes == 1) transpose<std::uint8_t>(matrix, row_size, range, target);
    if (scale_bytes == 2) transpose<Half>(matrix, row_size * 2, range, target);
    if (scale_bytes == 4) transpose<float>(matrix, row_size * 4, range, target);
  }

 private:
  Index rows_[kPanelWidth];
};

// The four nibbles of each lane's low 16 bits, as its four bytes.
ALWAYS_INLINE VecU32 spread_nibbles(VecU32 nibbles) {
  const VecU32 pairs = (nibbles & 0xff) | (nibbles & 0xff00) << 8;
  return (pairs & 0x000f000f) | (pairs & 0x00f000f0) << 4;
}

// What is stored for four int8 or fp8 codes of the sdk.
template <class CodeFormat>
ALWAYS_INLINE VecU32 stored_bits(const PackedLayer& layer, VecU32 codes) {
  if constexpr (CodeFormat::kType != DType::kCodebook) {
    return VecU32(VecU8(codes) + std::uint8_t(CodeFormat::kZeroPoint));
  }
  VecU8 indices{};
  for (std::uint8_t index = 0; index < 16; ++index) {
    indices = VecU8(codes) == std::uint8_t(layer.codebook[index]) ? VecU8{} + index : indices;
  }
  return VecU32(indices);
}

template <class CodeFormat>
void pack_codes(const PackedLayer& layer, const PanelSource& source, const std::uint8_t* codes,
                Index first_input, const SuperBlock& block) {
  // Whether the source has two codes in a byte.
  constexpr bool kNibbles = CodeFormat::kType == DType::kInt4 || CodeFormat::kType == DType::kE2M1;
  constexpr Index kQuadsPerWord = kNibbles ? 2 : 1;
  constexpr Index kCodesPerWord = 4 * kQuadsPerWord;
  VecU32 words[kSuperBlockDepth / kCodesPerWord][2] = {};
  const Range range{first_input / kCodesPerWord, (first_input + block.depth) / kCodesPerWord};
  source.transpose<std::uint32_t>(codes, layer.depth / kQuadsPerWord, range, words);
  for (Index quad = 0; quad < block.depth / 4; ++quad) {
    for (Index half = 0; half < 2; ++half) {
      const VecU32 word = words[quad / kQuadsPerWord][half];
      const VecU32 bits =
          kNibbles ? spread_nibbles(word >> quad % 2 * 16) : stored_bits<CodeFormat>(layer, word);
      CodeFormat::write(block.codes, quad, half, bits);
    }
  }
}

}  // namespace

// With factors, `scales` and `offsets` are the fine ones.
bool pack_quantized(const ThreadPool& pool, const PackedLayer* layer, const std::uint8_t* codes,
                    const char* scales, const char* offsets, const char* coarse_scales,
                    const char* coarse_offsets) {
  const QuantizedPanels panels(*layer);
  const Index num_groups = ceil_div(layer->depth, layer->group_size);
  pool.parallel_for(layer->num_panels(), [&](Index panel) {
    const PanelSource source(*layer, panel);
    for (Index index = 0; index < panels.num_super_blocks(); ++index) {
      const SuperBlock block = panels.at(panel, index);
      const Index first_input = index * kSuperBlockDepth;
      const Index first_group = panels.group_of(first_input);
      const auto pack_header = [&](Index part, const char* fine, const char* coarse) {
        source.transpose_scales(fine, panels.scale_bytes(), num_groups,
                                {first_group, first_group + block.num_groups},
                                panels.group_values(block, part));
        source.transpose_scales(coarse, panels.coarse_bytes(), panels.num_super_blocks(),
                                {index, index + 1}, panels.coarse_values(block, part));
      };
      pack_header(0, scales, coarse_scales);
      if (layer->has_offsets) pack_header(1, offsets, coarse_offsets);
      dispatch_code_format(*layer, [&](auto format) {
        pack_codes<decltype(format)>(*layer, source, codes, first_input, block);
      });
    }
  });
  return true;
}

}  // namespace manyrail
