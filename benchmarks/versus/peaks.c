// Prints this machine's peaks: bytes read, and float32, int8 and bfloat16 operations per
// second. A multiply-add counts as two operations. It measures once for each line of its input.
//
// usage: peaks THREADS BUFFER_BYTES
#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

// OPAQUE keeps a value in a register, and hides from the compiler what it holds.
#if defined(__x86_64__)
#include <immintrin.h>
#define OPAQUE(x) __asm__ volatile("" : "+v"(x))
#elif defined(__aarch64__)
#include <arm_neon.h>
#define OPAQUE(x) __asm__ volatile("" : "+w"(x))
#else
#error "the peaks can be measured only on x86-64 and AArch64"
#endif

#if defined(__AVX512BW__)
enum { WIDTH = 64, CHAINS = 16 };
#elif defined(__AVX2__)
enum { WIDTH = 32, CHAINS = 12 };
#elif defined(__aarch64__)
enum { WIDTH = 16, CHAINS = 24 };
#else
#error "the peaks need AVX2"
#endif

enum { LINE = 64, HUGE_PAGE = 2 << 20, TRIES = 5, ROUNDS = 1 << 23 };

typedef float Floats __attribute__((vector_size(WIDTH)));
typedef int32_t Ints __attribute__((vector_size(WIDTH)));

// Adds products of bytes to 32-bit sums, in as few instructions as the processor allows.
static inline Ints dot(Ints sums, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#elif defined(__AVX512BW__)
  const __m512i pairs = _mm512_maddubs_epi16((__m512i)a, (__m512i)b);
  return sums + (Ints)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
#elif defined(__AVXVNNI__)
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
#elif defined(__AVX2__)
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)a, (__m256i)b);
  return sums + (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#elif defined(__ARM_FEATURE_DOTPROD)
  return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)a, (int8x16_t)b);
#else
  const int8x16_t x = (int8x16_t)a, y = (int8x16_t)b;
  const int16x8_t pairs = vmlal_high_s8(vmull_s8(vget_low_s8(x), vget_low_s8(y)), x, y);
  return (Ints)vpadalq_s16((int32x4_t)sums, pairs);
#endif
}

// One thread's part of a measurement. Returns the operations done or the bytes read.
typedef double Job(void);

#define EACH_CHAIN _Pragma("GCC unroll 24") for (int chain = 0; chain < CHAINS; ++chain)

static double multiply_floats(void) {
  Floats sums[CHAINS] = {0}, a = {1}, b = {1};
  OPAQUE(b);
  for (int round = 0; round < ROUNDS; ++round) {
    EACH_CHAIN {
      OPAQUE(a);
      sums[chain] += a * b;
      OPAQUE(sums[chain]);
    }
  }
  return 2.0 * ROUNDS * CHAINS * WIDTH / sizeof(float);
}

static double multiply_bytes(void) {
  Ints sums[CHAINS] = {0}, a = {1}, b = {1};
  OPAQUE(b);
  for (int round = 0; round < ROUNDS / 2; ++round) {
    EACH_CHAIN {
      OPAQUE(a);
      sums[chain] = dot(sums[chain], a, b);
      OPAQUE(sums[chain]);
    }
  }
  return 2.0 * (ROUNDS / 2) * CHAINS * WIDTH;
}

// Without a unit of its own, bfloat16 is widened and multiplied as float32.
static double multiply_bfloats(void) {
#if defined(__AVX512BF16__)
  Floats sums[CHAINS] = {0}, a = {1}, b = {1};
  OPAQUE(b);
  for (int round = 0; round < ROUNDS; ++round) {
    EACH_CHAIN {
      OPAQUE(a);
      sums[chain] = _mm512_dpbf16_ps(sums[chain], (__m512bh)a, (__m512bh)b);
      OPAQUE(sums[chain]);
    }
  }
  return 2.0 * ROUNDS * CHAINS * WIDTH / sizeof(uint16_t);
#else
  return multiply_floats();
#endif
}

#if defined(__AMX_BF16__) && defined(__AMX_INT8__)

enum { TILES = 8, TILE_ROWS = 16, TILE_ROW_BYTES = 64, TILE_SUMS = 256, TILE_ROUNDS = 1 << 20 };

// arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)
static int may_use_tiles(void) { return syscall(SYS_arch_prctl, 0x1023L, 18L) == 0; }

// Tiles 0 to 3 are sums, and the others operands. Those are not zero, which draws less power and
// so could raise the clock.
static void load_tiles(void) {
  struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } config = {.palette = 1};
  for (int tile = 0; tile < TILES; ++tile) {
    config.row_bytes[tile] = TILE_ROW_BYTES;
    config.rows[tile] = TILE_ROWS;
  }
  uint16_t operand[TILE_ROWS * TILE_ROW_BYTES / 2];  // as bfloat16, from 1 to 2 and of either sign
  for (size_t i = 0; i < sizeof operand / 2; ++i) operand[i] = 0x3f80 | (i * 40503 & 0x807f);
  // GCC 12's intrinsics do not declare the memory that they read.
  __asm__ volatile("" : : "r"(&config), "r"(operand) : "memory");
  _tile_loadconfig(&config);
  _tile_loadd(4, operand, TILE_ROW_BYTES);
  _tile_loadd(5, operand, TILE_ROW_BYTES);
  _tile_loadd(6, operand, TILE_ROW_BYTES);
  _tile_loadd(7, operand, TILE_ROW_BYTES);
}

// A tile's number must be a literal, so this cannot be a function.
#define TILE_JOB(name, product, Element)                                                 \
  static double name(void) {                                                             \
    load_tiles();                                                                        \
    for (int round = 0; round < TILE_ROUNDS; ++round) {                                  \
      product(0, 4, 6);                                                                  \
      product(1, 4, 7);                                                                  \
      product(2, 5, 6);                                                                  \
      product(3, 5, 7);                                                                  \
    }                                                                                    \
    _tile_release();                                                                     \
    return 2.0 * TILE_ROUNDS * 4 * TILE_SUMS * TILE_ROW_BYTES / sizeof(Element);         \
  }

TILE_JOB(multiply_byte_tiles, _tile_dpbssd, int8_t)
TILE_JOB(multiply_bfloat_tiles, _tile_dpbf16ps, uint16_t)

#endif

static char* buffer;
static size_t thread_bytes, streams, prefetch_distance;

// Several streams keep more of the hardware's prefetchers busy. Their length is an odd number of
// lines, or they would all fall on the same cache sets.
static double read_once(void) {
  const char* start = buffer + omp_get_thread_num() * thread_bytes;
  const size_t length = ((thread_bytes / streams / LINE - 1) | 1) * LINE;
  for (size_t offset = 0; offset < length; offset += LINE) {
    for (size_t stream = 0; stream < streams; ++stream) {
      const char* line = start + stream * length + offset;
      if (prefetch_distance) __builtin_prefetch(line + prefetch_distance);
      _Pragma("GCC unroll 4") for (int part = 0; part < LINE / WIDTH; ++part) {
        (void)((const volatile Ints*)line)[part];
      }
    }
  }
  return (double)length * streams;
}

// One pass would be over in milliseconds, and show a burst rather than a rate.
static double read_buffer(void) {
  double bytes = 0;
  while (bytes < 5e8) bytes += read_once();
  return bytes;
}

static double rate_of(Job* job) {
  double done = 0;
  const double start = omp_get_wtime();
#pragma omp parallel reduction(+ : done)
  done += job();
  return done / (omp_get_wtime() - start);
}

static double best_rate(Job* job) {
  double best = 0;
  for (int try = 0; try < TRIES; ++try) {
    const double rate = rate_of(job);
    if (rate > best) best = rate;
  }
  return best;
}

static double best_read_rate(void) {
  const size_t distances[] = {0, 1024, 4096};
  double best = 0;
  for (streams = 1; streams <= 16; streams *= 2) {
    for (size_t i = 0; i < sizeof distances / sizeof *distances; ++i) {
      prefetch_distance = distances[i];
      const double rate = rate_of(read_buffer);
      if (rate > best) best = rate;
    }
  }
  return best;
}

int main(int argc, char** argv) {
  const int threads = argc == 3 ? atoi(argv[1]) : 0;
  if (threads < 1) return fprintf(stderr, "usage: peaks THREADS BUFFER_BYTES\n"), 2;
  omp_set_num_threads(threads);

  thread_bytes = (strtoull(argv[2], NULL, 10) / threads / HUGE_PAGE + 1) * HUGE_PAGE;
  buffer = aligned_alloc(HUGE_PAGE, threads * thread_bytes);
  if (!buffer) return perror("the buffer"), 1;
  madvise(buffer, threads * thread_bytes, MADV_HUGEPAGE);  // only a hint
#pragma omp parallel  // each thread's part then lies on its own memory node
  memset(buffer + omp_get_thread_num() * thread_bytes, 1, thread_bytes);

  Job* int8_job = multiply_bytes;
  Job* bfloat_job = multiply_bfloats;
#if defined(__AMX_BF16__) && defined(__AMX_INT8__)
  if (may_use_tiles()) {
    int8_job = multiply_byte_tiles;
    bfloat_job = multiply_bfloat_tiles;
  }
#endif
  while (getchar() == '\n') {
    const double floats = best_rate(multiply_floats), int8s = best_rate(int8_job);
    const double bfloats = best_rate(bfloat_job);
    printf("%g %g %g %g\n", best_read_rate(), floats, int8s, bfloats);
    fflush(stdout);
  }
}
