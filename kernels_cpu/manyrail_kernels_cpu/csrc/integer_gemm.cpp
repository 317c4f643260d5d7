// Integer GEMM: int8 or narrower weights, and inputs that are quantized to int8 on the fly.
//
// For a few rows, codes are unpacked in registers as they stream past. For more, each slab is
// unpacked once, to a byte for each code. The integers are the same, and so are the results.
#include "amx_gemm.h"
#include "integer_tile.h"

namespace manyrail {
namespace {

constexpr Index kSuperBlocksPerSlab = kIntegerSlabDepth / kSuperBlockDepth;

// Reads codes that have been unpacked to bytes.
template <bool IsSmall>
struct UnpackedCodes {
  static constexpr bool kIsSmall = IsSmall;

  static ALWAYS_INLINE VecU32 read(const char* codes, Index quad, Index half) {
    return read_as<VecU32>(codes + (quad * 2 + half) * sizeof(VecU32));
  }
};

struct UnpackedSlab {
  const char* codes;
  const GroupScales* groups;
};

template <Index BlockSize>
IntegerInputs<BlockSize> quantize_inputs(const ThreadPool& pool, const PackedLayer& layer, Rows x) {
  const int zero_point = zero_point_of(layer.dtype);
  const auto quantize = [=](const float* floats, Index count, InputBlock<BlockSize>* blocks) {
    for (Index k = 0; k < round_up(count, kCodeBlockDepth); k += BlockSize) {
      blocks[k / BlockSize].quantize(floats + k, count - k, zero_point);
    }
  };
  return {pool, x, layer.depth, quantize};
}

// Unpacks a panel's slab, into memory that lasts until the next call.
UnpackedSlab unpack_slab(const PackedLayer& layer, const QuantizedPanels& panels, Index panel,
                         Index slab) {
  const Index first = slab * kSuperBlocksPerSlab;
  const Index end = std::min(first + kSuperBlocksPerSlab, panels.num_super_blocks());
  struct Buffer {
    VecU32 codes[kIntegerSlabDepth / 4][2];
    GroupScales groups[kIntegerSlabDepth / kMinGroupSize];
  };
  thread_local Scratch memory;
  Buffer* buffer = memory.reserve<Buffer>(1);
  if (layer.dtype == DType::kInt8 && layer.scale_dtype == DType::kNone) {
    return {panels.address(panel, first), buffer->groups};  // bytes, with no header between them
  }
  auto* quads = buffer->codes;
  GroupScales* groups = buffer->groups;
  for (Index index = first; index < end; ++index) {
    const SuperBlock block = panels.at(panel, index);
    panels.read_scales(block, groups);
    groups += block.num_groups;
    dispatch_code_format(layer, [&](const auto format) {
      const char* codes = block.codes;
      for (Index k = 0; k < block.depth; k += kCodeBlockDepth) {
#pragma GCC unroll 8
        for (Index quad = 0; quad < kCodeBlockDepth / 4; ++quad) {
          const VecU32 low = format.read(codes, quad, 0);
          const VecU32 high = format.read(codes, quad, 1);
          quads[quad][0] = low;
          quads[quad][1] = high;
        }
        codes += format.bytes_for(kCodeBlockDepth);
        quads += kCodeBlockDepth / 4;
      }
    });
  }
  return {reinterpret_cast<const char*>(buffer->codes), buffer->groups};
}

// What both ways of multiplying share.
template <Index BlockSize>
struct IntegerOperands {
  const PackedLayer& layer;
  QuantizedPanels panels;
  IntegerInputs<BlockSize> inputs;

  const char* slab_address(Index panel, Index slab) const {
    return panels.address(panel, slab * kSuperBlocksPerSlab);
  }
};

// For `BlockedGemm`.
template <Index BlockSize, Scaling Mode, bool IsSmall>
struct UnpackingGemm : IntegerOperands<BlockSize> {
  static constexpr int kRows = kRegisters == 16 ? 4 : 6;

  Index steps(Index slab) const {
    return round_up(this->inputs.slab_depth(slab), kCodeBlockDepth) / BlockSize;
  }

  Index slab_bytes(Index slab) const {
    return this->slab_address(0, slab + 1) - this->slab_address(0, slab);
  }

  UnpackedSlab load_slab(Index panel, Index slab) const {
    return unpack_slab(this->layer, this->panels, panel, slab);
  }

  template <int Height>
  __attribute__((noinline, flatten)) void accumulate(UnpackedSlab weights, Index row, Index slab,
                                                     PanelSums* sums, Prefetch prefetch) const {
    const InputBlock<BlockSize>* blocks = this->inputs.at(row, slab);
    Prefetcher next_weights(prefetch.address);
    Prefetcher next_inputs(this->inputs.at(row + Height, slab));
    IntegerTile<Height, BlockSize, Mode> tile;
    tile.for_each([&](int r, int half) { tile.sums[r][half] = sums[r][half]; });
    for (Index k = 0, depth = steps(slab) * BlockSize; k < depth; k += BlockSize, ++blocks) {
      next_weights.advance(prefetch.step);
      next_inputs.advance(Height * sizeof(*blocks));
      tile.add_block(blocks, UnpackedCodes<IsSmall>{}, weights.codes + k * kPanelWidth,
                     weights.groups[this->panels.group_of(k)]);
    }
    tile.for_each([&](int r, int half) { sums[r][half] = tile.sums[r][half]; });
  }
};

// For `StreamedGemm`.
template <Index BlockSize, Scaling Mode, class CodeFormat>
struct StreamingGemm : IntegerOperands<BlockSize> {
  static constexpr int kStreamedRows = 4;

  template <int Height, int Panels>
  __attribute__((noinline, flatten)) void stream(Index panel, Index panel_stride,
                                                 Index prefetch_distance, float* out) const {
    constexpr Index kBlockBytes = CodeFormat::bytes_for(BlockSize);
    const QuantizedPanels& panels = this->panels;
    const CodeFormat format(this->layer);
    const Index stride = panel_stride * panels.panel_bytes();
    Prefetcher<Panels> prefetcher(panels.address(panel, 0) + prefetch_distance, stride);
    IntegerTile<Height, BlockSize, Mode> tiles[Panels];
    GroupScales groups[Panels][kSuperBlockDepth / kMinGroupSize];
    for (Index index = 0; index < panels.num_super_blocks(); ++index) {
      const SuperBlock block = panels.at(panel, index);
      prefetcher.advance(block.codes - block.header);
      for (int p = 0; Mode != Scaling::kPerChannel && p < Panels; ++p) {
        panels.read_scales(panels.at(panel + p * panel_stride, index), groups[p]);
      }
      const InputBlock<BlockSize>* blocks =
          this->inputs.at(0, index / kSuperBlocksPerSlab) +
          index % kSuperBlocksPerSlab * kSuperBlockDepth / BlockSize;
      const char* codes = block.codes;
      for (Index k = 0; k < block.depth; k += BlockSize, codes += kBlockBytes, ++blocks) {
        prefetcher.advance(kBlockBytes);
#pragma GCC unroll 1
        for (int p = 0; p < Panels; ++p) {
          tiles[p].add_block(blocks, format, codes + p * stride, groups[p][panels.group_of(k)]);
        }
      }
    }
    for (int p = 0; p < Panels; ++p) {
      PanelSums finished[Height];  // a copy, so that the totals can stay in registers
      tiles[p].for_each([&](int r, int half) { finished[r][half] = tiles[p].sums[r][half]; });
      this->layer.epilogue(finished[0], 2, Height, panel + p * panel_stride, out);
    }
  }
};

template <Index BlockSize, Scaling Mode, class CodeFormat>
void multiply_as(const ThreadPool& pool, const IntegerOperands<BlockSize>& operands, Range panels,
                 float* out) {
  using Streaming = StreamingGemm<BlockSize, Mode, CodeFormat>;
  if (operands.inputs.num_rows() <= Streaming::kStreamedRows) {
    const Streaming gemm{operands};
    return StreamedGemm(gemm, out).run(pool, panels);
  }
  using Unpacking = UnpackingGemm<BlockSize, Mode, CodeFormat::kIsSmall && kInt16Sums>;
  const Unpacking gemm{operands};
  if constexpr (kHasAmx && BlockSize == amx::kIntegerBlockSize) {
    if (operands.inputs.num_rows() >= amx::kMinIntegerRows) {
      const amx::IntegerGemm<Unpacking, Mode> on_tiles{gemm};
      return BlockedGemm(operands.layer, on_tiles, out).run(pool, panels);
    }
  }
  BlockedGemm(operands.layer, gemm, out).run(pool, panels);
}

// Only the combinations that code_storage.py can choose are compiled.
template <Index BlockSize, class CodeFormat>
void multiply_in_blocks(const ThreadPool& pool, const PackedLayer& layer, Range panels, Rows x,
                        float* out) {
  const IntegerOperands<BlockSize> operands{layer, QuantizedPanels(layer),
                                            quantize_inputs<BlockSize>(pool, layer, x)};
  constexpr DType kType = CodeFormat::kType;
  if constexpr (kType == DType::kInt8 && BlockSize == 32) {
    if (layer.scale_dtype == DType::kNone)
      return multiply_as<BlockSize, Scaling::kPerChannel, CodeFormat>(pool, operands, panels, out);
  }
  if constexpr (kType != DType::kE2M1) {
    if (layer.has_offsets)
      return multiply_as<BlockSize, Scaling::kAffine, CodeFormat>(pool, operands, panels, out);
  }
  multiply_as<BlockSize, Scaling::kGrouped, CodeFormat>(pool, operands, panels, out);
}

}  // namespace

void multiply_int8(const ThreadPool& pool, const PackedLayer& layer, Range panels, Rows x,
                   float* out) {
  dispatch_code_format(layer, [&](auto format) {
    using Format = decltype(format);
    constexpr DType kType = Format::kType;
    constexpr bool kBothBlockSizes = kType == DType::kInt4 || kType == DType::kInt8;
    // E2M1's codes reach 24: too large for 16-bit sums over a block of 32.
    if constexpr (kBothBlockSizes || kType == DType::kInt6 || kType == DType::kE2M1) {
      if (layer.group_size == 16 || (kType == DType::kE2M1 && kInt16Sums))
        return multiply_in_blocks<16, Format>(pool, layer, panels, x, out);
    }
    if constexpr (kType != DType::kInt6 && kType != DType::kFp8) {
      multiply_in_blocks<32, Format>(pool, layer, panels, x, out);
    }
  });
}

}  // namespace manyrail
