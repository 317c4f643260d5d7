// A software model of Intel AMX, for processors with AVX-512 that lack it. Load it with LD_PRELOAD.
//
// There, a tile instruction raises SIGILL. The handler decodes it and executes it as the pseudocode
// in Intel's manual does, so the binary under test is the one that ships. Where hardware would
// fault, the model names the rule that was broken and aborts. It knows nothing of timing.
#include <dlfcn.h>
#include <immintrin.h>
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "amx_decoder.h"

namespace {

using amx_model::Instruction;

constexpr int kNumTiles = 8;
constexpr int kMaxRows = 16;
constexpr int kMaxRowBytes = 64;

// Seeded faults, to test the kernels' self-check. Numbered as in tests/amx/lane_kernels.py.
enum class Fault {
  kNone,
  kPermission,  // Linux refuses the tile registers
  kBFloat,      // a bfloat16 product leaves out its last pair
  kInt8,        // an int8 product leaves out its last four
  kHeight,      // a full tile rounds differently from a shorter one
};

Fault fault = Fault::kNone;
std::atomic<bool> has_permission{false};

// The operand of LDTILECFG.
struct Config {
  std::uint8_t palette;
  std::uint8_t start_row;
  std::uint8_t reserved[14];
  std::uint16_t row_bytes[16];
  std::uint8_t rows[16];
};

// Beyond its configured rows and bytes, a tile holds zeros.
struct State {
  Config config;
  __m512i tiles[kNumTiles][kMaxRows];
};

thread_local State state;

void require(bool condition, const char* violation) {
  if (condition) return;
  std::fprintf(stderr, "AMX model: %s\n", violation);
  std::abort();
}

void load_config(const void* source) {
  Config config;
  std::memcpy(&config, source, sizeof config);
  require(config.palette <= 1, "#GP: no such palette");
  state = {};
  if (config.palette == 0) return;
  for (std::uint8_t byte : config.reserved) require(byte == 0, "#GP: a reserved byte is set");
  for (int tile = 0; tile < 16; ++tile) {
    const int rows = config.rows[tile];
    const int row_bytes = config.row_bytes[tile];
    require(tile < kNumTiles || (rows == 0 && row_bytes == 0), "#GP: a reserved byte is set");
    require(rows <= kMaxRows && row_bytes <= kMaxRowBytes, "#GP: a tile is too large");
    require((rows == 0) == (row_bytes == 0), "#GP: a tile has only one of its two sizes");
  }
  state.config = config;
}

// One tile register, as the operand of an instruction.
struct Tile {
  __m512i* data;
  int rows;
  int row_bytes;

  explicit Tile(int index) {
    require(state.config.palette != 0, "#UD: the tiles are not configured");
    require(index < kNumTiles, "#UD: no such tile");
    data = state.tiles[index];
    rows = state.config.rows[index];
    row_bytes = state.config.row_bytes[index];
    require(rows > 0, "#UD: the configuration leaves this tile out");
    require(has_permission, "#NM: the process has not asked Linux for the tile registers");
  }

  // The 32-bit elements in a row.
  int columns() const {
    require(row_bytes % 4 == 0, "#UD: a row is not a multiple of 4 bytes");
    return row_bytes / 4;
  }

  __mmask16 column_mask() const { return (1 << columns()) - 1; }

  // The first row to load or store. It is not 0 only when an interrupted instruction resumes.
  int start_row() const {
    require(state.config.start_row < rows, "#UD: start_row lies outside the tile");
    return state.config.start_row;
  }

  __m512i broadcast(int row, int column) const {
    return _mm512_set1_epi32(__v16si(data[row])[column]);
  }
};

// One row of TDPBF16PS. The even and the odd products are summed apart, each from zero.
__m512i dot_bfloats(__m512i sums, const Tile& a, int row, const Tile& b) {
  const auto low = [](__m512i pairs) { return __m512(__v16su(pairs) << 16); };
  const auto high = [](__m512i pairs) { return __m512(__v16su(pairs) & 0xffff0000); };
  __m512 even{};
  __m512 odd{};
  for (int k = 0; k < b.rows - (fault == Fault::kBFloat); ++k) {
    even = _mm512_fmadd_ps(low(a.broadcast(row, k)), low(b.data[k]), even);
    odd = _mm512_fmadd_ps(high(a.broadcast(row, k)), high(b.data[k]), odd);
  }
  if (fault == Fault::kHeight && a.rows == kMaxRows) return __m512i(__m512(sums) + even + odd);
  return __m512i(__m512(sums) + (even + odd));
}

// One row of TDPBSSD and its three siblings. The sums wrap around.
__m512i dot_bytes(__m512i sums, const Tile& a, bool a_is_signed, int row, const Tile& b,
                  bool b_is_signed) {
  // Widens the even (0) or the odd (1) bytes to 16 bits.
  const auto widen = [](__m512i bytes, int parity, bool is_signed) {
    const __v32hu top = __v32hu(bytes) << (8 - 8 * parity);
    return is_signed ? __m512i(__v32hi(top) >> 8) : __m512i(top >> 8);
  };
  for (int k = 0; k < b.rows - (fault == Fault::kInt8); ++k) {
    for (int parity = 0; parity < 2; ++parity) {
      const __m512i products = _mm512_madd_epi16(widen(a.broadcast(row, k), parity, a_is_signed),
                                                 widen(b.data[k], parity, b_is_signed));
      sums = _mm512_add_epi32(sums, products);
    }
  }
  return sums;
}

// C += A * B.
void multiply(const Instruction& instruction) {
  const int ic = instruction.tile;
  const int ia = instruction.a_tile;
  const int ib = instruction.b_tile;
  require(ic != ia && ic != ib && ia != ib, "#UD: a product names one tile twice");
  const Tile c(ic);
  const Tile a(ia);
  const Tile b(ib);
  require(c.rows == a.rows, "#UD: C and A differ in height");
  require(c.columns() == b.columns(), "#UD: C and B differ in width");
  require(a.columns() == b.rows, "#UD: A and B differ in depth");
  const auto kind = instruction.kind;
  const bool a_is_signed = kind == Instruction::kTdpbssd || kind == Instruction::kTdpbsud;
  const bool b_is_signed = kind == Instruction::kTdpbssd || kind == Instruction::kTdpbusd;
  for (int row = 0; row < c.rows; ++row) {
    const __m512i sums = kind == Instruction::kTdpbf16ps
                             ? dot_bfloats(c.data[row], a, row, b)
                             : dot_bytes(c.data[row], a, a_is_signed, row, b, b_is_signed);
    c.data[row] = _mm512_maskz_mov_epi32(c.column_mask(), sums);
  }
}

// `next` is the address of the instruction that follows.
void execute(const Instruction& instruction, const greg_t* registers, greg_t next) {
  const auto value_of = [&](int number) -> greg_t {
    constexpr int kPlaces[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                               REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                               REG_R12, REG_R13, REG_R14, REG_R15};
    if (number == Instruction::kNoRegister) return 0;
    return number == Instruction::kRip ? next : registers[kPlaces[number]];
  };
  char* base = reinterpret_cast<char*>(value_of(instruction.base) + instruction.displacement);
  // For a tile, the scaled index is the stride between rows.
  const greg_t stride = value_of(instruction.index) * instruction.scale;

  switch (instruction.kind) {
    case Instruction::kLdtilecfg:
      return load_config(base + stride);
    case Instruction::kTilerelease:
      state = {};
      break;
    case Instruction::kTilezero:
      std::fill_n(Tile(instruction.tile).data, kMaxRows, __m512i{});
      break;
    case Instruction::kTileloadd:
    case Instruction::kTileloaddt1: {
      const Tile tile(instruction.tile);
      for (int row = tile.start_row(); row < tile.rows; ++row)
        tile.data[row] = _mm512_maskz_loadu_epi32(tile.column_mask(), base + row * stride);
      break;
    }
    case Instruction::kTilestored: {
      const Tile tile(instruction.tile);
      for (int row = tile.start_row(); row < tile.rows; ++row)
        _mm512_mask_storeu_epi32(base + row * stride, tile.column_mask(), tile.data[row]);
      break;
    }
    default:
      multiply(instruction);
  }
  state.config.start_row = 0;
}

// Executes the whole run of tile instructions, since a trap costs more than any of them.
void on_illegal_instruction(int, siginfo_t*, void* context) {
  // Round to nearest even, with subnormal inputs and results as zero. Returning restores MXCSR.
  _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  greg_t& rip = registers[REG_RIP];
  const greg_t start = rip;
  while (const auto instruction = amx_model::decode(reinterpret_cast<std::uint8_t*>(rip))) {
    rip += instruction->length;
    execute(*instruction, registers, rip);
  }
  require(rip != start, "#UD: not an instruction that the model knows");
}

template <class Function>
Function* from_libc(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

using Sigaction = int(int, const struct sigaction*, struct sigaction*);

__attribute__((constructor)) void install() {
  struct sigaction action = {};
  action.sa_sigaction = on_illegal_instruction;
  action.sa_flags = SA_SIGINFO;
  from_libc<Sigaction>("sigaction")(SIGILL, &action, nullptr);
}

}  // namespace

// Keeps the handler in place: Python's faulthandler would replace it.
extern "C" int sigaction(int number, const struct sigaction* action,
                         struct sigaction* previous) noexcept {
  static const auto real = from_libc<Sigaction>("sigaction");
  return real(number, number == SIGILL ? nullptr : action, previous);
}

// Answers arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) in Linux's place.
extern "C" long syscall(long number, ...) noexcept {
  long args[6];
  va_list list;
  va_start(list, number);
  for (long& arg : args) arg = va_arg(list, long);
  va_end(list);
  if (number != SYS_arch_prctl || args[0] != 0x1023 || args[1] != 18) {
    static const auto real = from_libc<long(long, ...)>("syscall");
    return real(number, args[0], args[1], args[2], args[3], args[4], args[5]);
  }
  if (fault == Fault::kPermission) {
    errno = ENOSPC;  // as when a signal stack is too small for the tiles
    return -1;
  }
  has_permission = true;
  return 0;
}

extern "C" void amx_model_seed(Fault seeded) { fault = seeded; }

extern "C" int amx_model_is_configured() { return state.config.palette != 0; }

// For the decoder's test. Returns whether `code` starts with a tile instruction.
extern "C" bool amx_model_decode(const std::uint8_t* code, Instruction* result) {
  const auto instruction = amx_model::decode(code);
  if (instruction) *result = *instruction;
  return instruction.has_value();
}
