// Intel AMX: eight tile registers of 16 rows of 64 bytes, and matrix products between them.
//
// A row of a product depends only on that row of A, whatever the tile's height. But bfloat16 sums
// round differently from `dot_bfloats`, so a kernel that uses tiles does so at every row count, and
// in steps at fixed positions along K. Integer sums are exact, and so may use either unit.
//
// The instructions are written as assembly, because GCC 12's intrinsics do not declare the memory
// that they read, which lets it drop the stores before them.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <type_traits>

#include "vec.h"

namespace manyrail::amx {

constexpr Index kTileHeight = 16;
constexpr Index kTileRowBytes = 64;
constexpr Index kTileColumns = 16;           // of sums, or of B
constexpr Index kMaxRows = 2 * kTileHeight;  // of an `Accumulator`

// Asks Linux to let this process use the tiles, or sets errno. Until then, they raise SIGILL.
inline bool request_permission() {
#ifdef SYS_arch_prctl
  constexpr long kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack
  constexpr long kTileData = 18;               // XFEATURE_XTILEDATA
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

// The tiles' roles. Sums are `kSums + 2 * row + column`, A is `kA + row`, and B is `kB + column`.
enum TileNumber { kSums = 0, kA = 4, kB = 6 };

// The shapes of the calling thread's tiles.
//
// Loading them is slow, so it is skipped if they have not changed. That holds only while no other
// library can run on the thread, so every parallel region must end in `release`.
class Configuration {
 public:
  // For products of `rows` rows, each of which takes `depth_bytes` of a row of A.
  static void require(Index rows, Index depth_bytes) {
    Configuration& current = of_thread();
    if (current.rows_ == rows && current.depth_bytes_ == depth_bytes) return;
    current.rows_ = rows;
    current.depth_bytes_ = depth_bytes;
    current.load();
  }

  // Also spares the system from saving 8 KiB of tiles at each context switch.
  static void release() {
    if (std::exchange(of_thread().rows_, 0)) asm volatile("tilerelease");
  }

 private:
  // The operand of LDTILECFG. Reserved bytes, and both sizes of an unused tile, must be 0.
  struct alignas(kCacheLine) Operand {
    std::uint8_t palette = 1;
    std::uint8_t reserved[15] = {};
    std::uint16_t row_bytes[16] = {};
    std::uint8_t rows[16] = {};

    void set(int tile, Index height, Index bytes) {
      rows[tile] = height;
      row_bytes[tile] = height ? bytes : 0;
    }
  };
  static_assert(sizeof(Operand) == 64);

  static Configuration& of_thread() {
    thread_local Configuration configuration;
    return configuration;
  }

  __attribute__((noinline)) void load() const {
    Operand operand;
    for (int i = 0; i < 2; ++i) {
      const Index height = std::clamp<Index>(rows_ - i * kTileHeight, 0, kTileHeight);
      operand.set(kSums + 2 * i, height, kTileRowBytes);
      operand.set(kSums + 2 * i + 1, height, kTileRowBytes);
      operand.set(kA + i, height, depth_bytes_);
      operand.set(kB + i, depth_bytes_ / 4, kTileRowBytes);
    }
    asm volatile("ldtilecfg %0" : : "m"(operand));
  }

  Index rows_ = 0;
  Index depth_bytes_ = 0;
};

// Releases the tiles at the end of a parallel region, however that ends.
struct ReleaseOnExit {
  ~ReleaseOnExit() {
    if constexpr (kHasAmx) Configuration::release();
  }
};

// Sums in tile registers: up to `kMaxRows` rows, of `Width` tiles. A thread has one at a time.
//
// With `BFloatPair` inputs the sums are floats. With `std::int8_t`, B is unsigned, as for
// `dot_int8`, and the sums are int32. All strides are in bytes.
template <class Input, int Width = 2>
class Accumulator {
 public:
  // Each `add` takes `depth_bytes` of each row of A: a multiple of 4, up to 64.
  ALWAYS_INLINE Accumulator(Index rows, Index depth_bytes) : is_tall_(rows > kTileHeight) {
    Configuration::require(rows, depth_bytes);
  }

  ALWAYS_INLINE void clear() const {
    for_each_tile([](auto tile, Index, Index) { zero_tile<tile>(); });
  }

  ALWAYS_INLINE void load(const void* sums, Index stride) const {
    for_each_tile([&](auto tile, Index row, Index column) {
      load_tile<tile>(static_cast<const char*>(sums) + row * stride + column * 4, stride);
    });
  }

  // sums += A * B. A row of B has four bytes for each column, and `b[i]` is its i-th tile.
  // `StreamsA` hints that A is read once, and should not displace B from L1.
  template <bool StreamsA = false>
  ALWAYS_INLINE void add(const void* a, Index a_stride, const void* const (&b)[Width],
                         Index b_stride) const {
    // Tiles are not renamed, so each is loaded just before its first use, to overlap the products.
    load_tile<kA, StreamsA>(a, a_stride);
    load_tile<kB>(b[0], b_stride);
    multiply<0, 0>();
    if constexpr (Width == 2) {
      load_tile<kB + 1>(b[1], b_stride);
      multiply<0, 1>();
    }
    if (!is_tall_) return;
    load_tile<kA + 1, StreamsA>(static_cast<const char*>(a) + kTileHeight * a_stride, a_stride);
    multiply<1, 0>();
    if constexpr (Width == 2) multiply<1, 1>();
  }

  ALWAYS_INLINE void store(void* out, Index stride) const {
    for_each_tile([&](auto tile, Index row, Index column) {
      store_tile<tile>(static_cast<char*>(out) + row * stride + column * 4, stride);
    });
  }

 private:
  // Calls `body(tile, first_row, first_column)` for each tile of sums.
  template <class Body>
  ALWAYS_INLINE void for_each_tile(Body body) const {
    body(std::integral_constant<int, kSums>{}, 0, 0);
    if constexpr (Width == 2) body(std::integral_constant<int, kSums + 1>{}, 0, kTileColumns);
    if (!is_tall_) return;
    body(std::integral_constant<int, kSums + 2>{}, kTileHeight, 0);
    if constexpr (Width == 2)
      body(std::integral_constant<int, kSums + 3>{}, kTileHeight, kTileColumns);
  }

  template <int Tile>
  static ALWAYS_INLINE void zero_tile() {
    asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
  }

  template <int Tile, bool Streams = false>
  static ALWAYS_INLINE void load_tile(const void* at, Index stride) {
    if constexpr (Streams) {
      asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" : : "r"(at), "r"(stride), "i"(Tile) : "memory");
    } else {
      asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(at), "r"(stride), "i"(Tile) : "memory");
    }
  }

  template <int Tile>
  static ALWAYS_INLINE void store_tile(void* target, Index stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(target), "r"(stride), "i"(Tile) : "memory");
  }

  template <int Row, int Column>
  static ALWAYS_INLINE void multiply() {
    if constexpr (std::is_same_v<Input, BFloatPair>) {
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0"
                   :
                   : "i"(kSums + 2 * Row + Column), "i"(kA + Row), "i"(kB + Column));
    } else {
      asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0"
                   :
                   : "i"(kSums + 2 * Row + Column), "i"(kA + Row), "i"(kB + Column));
    }
  }

  bool is_tall_;
};

}  // namespace manyrail::amx
