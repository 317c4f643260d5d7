// Integer GEMM: int8 or narrower weights, and inputs that are quantized to int8 on the fly.
//
// For a few tiles of rows, codes are unpacked in registers as they stream past. For more, each slab
// is unpacked once, to a byte for each code. The integers are the same, and so are the results.
#include "amx_gemm.h"
#include "integer_tile.h"

namespace manyrail {
namespace {

constexpr Index kSuperBlocksPerSlab = kIntegerSlabDepth / kSuperBlockDepth;
constexpr int kIntegerTileRows = kRegisters == 16 ? 4 : 6;  // each takes four accumulators

// Reads codes that have been unpacked to bytes.
template <Index NarrowQuads>
struct UnpackedCodes {
  static constexpr Index kNarrowQuads = NarrowQuads;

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
    constexpr Index kBatchDepth = kLanes * BlockSize;
    float padded[kBatchDepth];
    for (Index k = 0; k < count; k += kBatchDepth) {
      const bool is_short = k + kBatchDepth > count;
      if (is_short)
        std::fill(std::copy(floats + k, floats + count, padded), std::end(padded), 0.0f);
      quantize_blocks(is_short ? padded : floats + k, zero_point, blocks + k / BlockSize);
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
template <Index BlockSize, Scaling Mode, Index NarrowQuads>
struct UnpackingGemm : IntegerOperands<BlockSize> {
  static constexpr int kRows = kIntegerTileRows;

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
    tile.load(sums);
    for (Index k = 0, depth = steps(slab) * BlockSize; k < depth; k += BlockSize, ++blocks) {
      next_weights.advance(prefetch.step);
      next_inputs.advance(Height * sizeof(*blocks));
      tile.add_block(blocks, UnpackedCodes<NarrowQuads>{}, weights.codes + k * kPanelWidth,
                     weights.groups[this->panels.group_of(k)]);
    }
    tile.store(sums);
  }
};

// For `StreamedGemm`. Every tile of rows meets a super-block while that is in L1.
template <Index BlockSize, Scaling Mode, class CodeFormat>
class StreamingGemm : public IntegerOperands<BlockSize> {
 public:
  // Unpacking a slab takes as long as this many tiles lose by not having it unpacked.
  static constexpr int kStreamedTiles = Mode == Scaling::kPerChannel ? 1 : kHasAmx ? 2 : 4;
  static constexpr int kStreamedRows = kStreamedTiles * kIntegerTileRows;

  template <int MaxRows, int Panels>
  void stream(Index panel, Index panel_stride, Index prefetch_distance, float* out) const {
    const QuantizedPanels& panels = this->panels;
    const Index rows = this->inputs.num_rows();
    const Index stride = panel_stride * panels.panel_bytes();
    const Index step = ceil_div(kBlockBytes, ceil_div(rows, kIntegerTileRows));
    PanelSums sums[MaxRows * Panels];
    for (Index i = 0; i < rows * Panels; ++i) sums[i][0] = sums[i][1] = Vec{};
    SuperBlockScales groups[Panels];
    for (Index index = 0; index < panels.num_super_blocks(); ++index) {
      const SuperBlock block = panels.at(panel, index);
      Prefetcher<Panels> prefetcher(block.header + prefetch_distance, stride);
      prefetcher.advance(block.codes - block.header);
      for (int p = 0; Mode != Scaling::kPerChannel && p < Panels; ++p) {
        panels.read_scales(panels.at(panel + p * panel_stride, index), groups[p]);
      }
      for_each_tile<std::min(MaxRows, kIntegerTileRows)>(rows, [&](auto height, Index row) {
        accumulate<height, Panels>(block, stride, groups, inputs_at(row, index),
                                   sums + row * Panels, prefetcher, step);
      });
    }
    for (int p = 0; p < Panels; ++p)
      this->layer.epilogue(sums[p], 2 * Panels, rows, panel + p * panel_stride, out);
  }

 private:
  static constexpr Index kBlockBytes = CodeFormat::bytes_for(BlockSize);

  const InputBlock<BlockSize>* inputs_at(Index row, Index super_block) const {
    return this->inputs.at(row, super_block / kSuperBlocksPerSlab) +
           super_block % kSuperBlocksPerSlab * kSuperBlockDepth / BlockSize;
  }

  // Adds one super-block of panels that lie `stride` bytes apart to `sums`: [Height][Panels].
  template <int Height, int Panels>
  __attribute__((noinline, flatten)) void accumulate(SuperBlock block, Index stride,
                                                     const SuperBlockScales* groups,
                                                     const InputBlock<BlockSize>* inputs,
                                                     PanelSums* sums,
                                                     Prefetcher<Panels>& prefetcher,
                                                     Index prefetch_step) const {
    const CodeFormat format(this->layer);
    IntegerTile<Height, BlockSize, Mode> tiles[Panels];
    for (int p = 0; p < Panels; ++p) tiles[p].load(sums + p, Panels);
    for (Index k = 0; k < block.depth; k += BlockSize, block.codes += kBlockBytes, ++inputs) {
      prefetcher.advance(prefetch_step);
#pragma GCC unroll 1
      for (int p = 0; p < Panels; ++p) {
        tiles[p].add_block(inputs, format, block.codes + p * stride,
                           groups[p][this->panels.group_of(k)]);
      }
    }
    for (int p = 0; p < Panels; ++p) tiles[p].store(sums + p, Panels);
  }
};

template <Index BlockSize, Scaling Mode, class CodeFormat>
void multiply_as(const ThreadPool& pool, const IntegerOperands<BlockSize>& operands, Range panels,
                 float* out) {
  using Streaming = StreamingGemm<BlockSize, Mode, CodeFormat>;
  if (operands.inputs.num_rows() <= Streaming::kStreamedRows) {
    const Streaming gemm{operands};
    return StreamedGemm(operands.layer, gemm, out).run(pool, panels);
  }
  using Unpacking =
      UnpackingGemm<BlockSize, Mode, std::min(CodeFormat::kNarrowQuads, BlockSize / 4)>;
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
    if constexpr (kType != DType::kInt5 && kType != DType::kCodebook && kType != DType::kFp8) {
      if (layer.group_size == 16)
        return multiply_in_blocks<16, Format>(pool, layer, panels, x, out);
    }
    if constexpr (kType != DType::kInt6 && kType != DType::kFp8) {
      multiply_in_blocks<32, Format>(pool, layer, panels, x, out);
    }
  });
}

}  // namespace manyrail
