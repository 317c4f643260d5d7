// The machine that runs a lowered kernel, and what its instructions are built from.
// Compiled alone, this gives `launch`. With ROW or DOT defined, it gives one instruction, `run`.

typedef __INT8_TYPE__ i8;
typedef __INT16_TYPE__ i16;
typedef __INT32_TYPE__ i32;
typedef __INT64_TYPE__ i64;
typedef __UINT8_TYPE__ u8;
typedef __UINT16_TYPE__ u16;
typedef __UINT32_TYPE__ u32;
typedef __UINT64_TYPE__ u64;
typedef float f32;
typedef double f64;

#define INLINE static inline __attribute__((always_inline))

typedef struct {
  i64 offset, strides[4];  // in bytes
} Operand;

typedef struct {
  u64 start, end;
} Range;

typedef struct {
  char* registers;     // they begin with the program's ids
  const Range* ranges;  // the arguments' storages, and then an empty range
  const Range* last_range;
  u64 has_faulted, fault_address;
} Machine;

typedef struct Instruction {
  // Without `run`, it jumps to instruction `shape[0]` unless its first operand is true.
  void (*run)(const struct Instruction*, Machine*);
  i64 shape[4];
  Operand operands[4];
} Instruction;

// Number formats

INLINE u32 bits_of(f32 x) { return (union { f32 from; u32 to; }){x}.to; }
INLINE f32 float_of(u32 x) { return (union { u32 from; f32 to; }){x}.to; }
INLINE f32 power_of_2(i32 exponent) { return float_of((u32)(exponent + 127) << 23); }

typedef struct {
  i32 width, mantissa, bias;
  i32 largest;   // the code of the largest finite number
  i32 overflow;  // that of infinity, or `largest` where conversions saturate
  i32 nan;       // the sign bit alone, in a format without negative zero
} Format;

static const Format f16 = {16, 10, 15, 0x7BFF, 0x7C00, 0x7FFF};
static const Format bf16 = {16, 7, 127, 0x7F7F, 0x7F80, 0x7FFF};
static const Format f8E4M3FN = {8, 3, 7, 0x7E, 0x7E, 0x7F};
static const Format f8E4M3FNUZ = {8, 3, 8, 0x7F, 0x7F, 0x80};

INLINE f32 decode(Format format, i32 code) {
  if (format.bias == 127) return float_of((u32)code << 16);
  i32 sign = code & 1 << (format.width - 1), magnitude = code ^ sign;
  u32 normal = (magnitude << (23 - format.mantissa)) + ((127 - format.bias) << 23);
  u32 subnormal = bits_of(magnitude * power_of_2(1 - format.bias - format.mantissa));
  u32 bits = magnitude >> format.mantissa ? normal : subnormal;
  u32 special = magnitude == format.overflow ? 0x7F800000 : 0x7FC00000;
  bits = magnitude > format.largest ? special : bits;
  return float_of((code == format.nan ? 0x7FC00000 : bits) | (u32)sign << (32 - format.width));
}

// Rounds to nearest even.
INLINE i32 encode(Format format, f32 x) {
  i32 magnitude = bits_of(x) & 0x7FFFFFFF, dropped = 23 - format.mantissa;
  i32 rounded = (magnitude + (1 << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped;
  i32 normal = rounded - ((127 - format.bias) << format.mantissa);
  f32 aligner = power_of_2(24 - format.bias - format.mantissa);  // its last place is one code
  i32 subnormal = bits_of(float_of(magnitude) + aligner) - bits_of(aligner);
  i32 code = magnitude < (128 - format.bias) << 23 ? subnormal : normal;
  code = code > format.overflow ? format.overflow : code;
  i32 sign_bit = 1 << (format.width - 1), sign = (i32)bits_of(x) >> 31 & sign_bit;
  if (format.nan == sign_bit) sign = code ? sign : 0;
  return magnitude > 0x7F800000 ? format.nan : code | sign;
}

// Within a rounding of float32. Unlike libm's it vectorizes, with the same bits in every lane.
INLINE f32 exp2_f32(f64 x) {
  x = x < -200 ? -200 : x;
  x = x > 200 ? 200 : x;
  union { f64 value; u64 bits; } shifted = {x + 0x1.8p52}, scale;  // its low bits are an integer
  f64 rest = (x - (shifted.value - 0x1.8p52)) * 0.6931471805599453, series = 1;
  for (int term = 8; term; term--) series = 1 + rest * (1.0 / term) * series;
  scale.bits = (shifted.bits + 1023) << 52;
  return series * scale.value;
}

// Memory

INLINE int contains(const Range* range, u64 start, u64 size) {
  return start >= range->start && start < range->end && size <= range->end - start;
}

// Whether these bytes are within one argument's storage.
INLINE int is_inside(Machine* machine, u64 start, u64 size) {
  if (contains(machine->last_range, start, size)) return 1;
  const Range* range = machine->ranges;
  while (range->end && !contains(range, start, size)) range++;
  machine->last_range = range;
  return range->end != 0;
}

// The same, but if they are not, the launch ends.
INLINE int may_access(Machine* machine, u64 start, u64 size) {
  if (is_inside(machine, start, size)) return 1;
  if (!machine->has_faulted) machine->fault_address = start;
  machine->has_faulted = 1;
  return 0;
}

#if defined(ROW)

// Runs ROW for each row of the operands, whose types are T0 to T3. The first is the result.
// STEP0 to STEP3 are their strides along a row: constants where possible, so that it vectorizes.
#define AT(n, k) (*(T##n*)(row##n + (k) * STEP##n))
#define EACH(k) _Pragma("GCC ivdep") for (i64 k = 0; k < width; k++)
#define START(n)                                                                    \
  const Operand operand##n = instruction->operands[n];                              \
  char* const start##n = machine->registers + operand##n.offset;
#define ROW_START(n)                                                                \
  char* const row##n = start##n + i0 * operand##n.strides[0] +                      \
                       i1 * operand##n.strides[1] + i2 * operand##n.strides[2];

// Operand 1 is the addresses, 2 the mask, and 3 what is masked off. Most rows are one run.
#define LOAD                                                                        \
  i32 count = 0;                                                                    \
  u64 first = AT(1, 0), gaps = 0;                                                   \
  EACH(k) count += AT(2, k);                                                        \
  for (i64 k = 0; k < count; k++)                                                   \
    gaps |= (AT(1, k) ^ (first + k * sizeof(T0))) | (AT(2, k) ^ 1);                 \
  if (!gaps && (!count || is_inside(machine, first, count * sizeof(T0)))) {         \
    for (i64 k = 0; k < count; k++) AT(0, k) = ((T0*)first)[k];                     \
    for (i64 k = count; k < width; k++) AT(0, k) = AT(3, k);                        \
  } else {                                                                          \
    for (i64 k = 0; k < width; k++)                                                 \
      AT(0, k) = AT(2, k) && may_access(machine, AT(1, k), sizeof(T0))              \
                     ? *(T0*)AT(1, k) : AT(3, k);                                   \
  }

// The same, but operand 3 is the values. `update` is in terms of `a`, in memory, and `b`.
#define UPDATE(update)                                                              \
  for (i64 k = 0; k < width; k++)                                                   \
    if (AT(2, k) && may_access(machine, AT(1, k), sizeof(T3))) {                    \
      T3 *target = (T3*)AT(1, k), a = *target, b = AT(3, k);                        \
      *target = update;                                                             \
      AT(0, k) = a;                                                                 \
    }

void run(const Instruction* instruction, Machine* machine) {
  const i64* shape = instruction->shape;
  const i64 size0 = shape[0], size1 = shape[1], size2 = shape[2], width = shape[3];
  START(0) START(1) START(2) START(3)
  for (i64 i0 = 0; i0 < size0; i0++)
    for (i64 i1 = 0; i1 < size1; i1++)
      for (i64 i2 = 0; i2 < size2; i2++) {
        ROW_START(0) ROW_START(1) ROW_START(2) ROW_START(3)
        ROW
      }
}

#elif defined(DOT)

// result = a @ b + c, over a batch of dense matrices of type DOT, in tiles of ROWS by VECTORS.
// Each sum goes along K in order, wherever it is in the matrix.
typedef DOT Vector __attribute__((vector_size(LANES * sizeof(DOT)), aligned(sizeof(DOT))));
#define EACH_VECTOR                                          \
  _Pragma("GCC unroll 4") for (int i = 0; i < ROWS; i++)     \
  _Pragma("GCC unroll 4") for (int j = 0; j < VECTORS; j++)

void run(const Instruction* instruction, Machine* machine) {
  const i64* shape = instruction->shape;
  const i64 height = shape[1], width = shape[2] / LANES, depth = shape[3];
  Vector* result = (Vector*)(machine->registers + instruction->operands[0].offset);
  const DOT* a = (DOT*)(machine->registers + instruction->operands[1].offset);
  const Vector* b = (Vector*)(machine->registers + instruction->operands[2].offset);
  const Vector* c = (Vector*)(machine->registers + instruction->operands[3].offset);
  for (i64 column = 0; column < width; column += VECTORS)
    for (i64 row = 0; row < shape[0] * height; row += ROWS) {
      const Vector* panel = b + row / height * depth * width + column;
      Vector sums[ROWS][VECTORS];
      EACH_VECTOR sums[i][j] = c[(row + i) * width + column + j];
      for (i64 k = 0; k < depth; k++)
        EACH_VECTOR sums[i][j] += a[(row + i) * depth + k] * panel[k * width + j];
      EACH_VECTOR result[(row + i) * width + column + j] = sums[i][j];
    }
}

#else

// Runs a grid's programs one after another, and stops at a fault.
void launch(const Instruction* code, i64 length, Machine* machine, int in_reverse) {
  i32 *ids = (i32*)machine->registers, *grid = ids + 3;
  const i64 num_programs = (i64)grid[0] * grid[1] * grid[2];
  for (i64 turn = 0; turn < num_programs; turn++) {
    i64 program = in_reverse ? num_programs - 1 - turn : turn;
    for (int axis = 0; axis < 3; program /= grid[axis++]) ids[axis] = program % grid[axis];
    for (i64 next = 0; next < length;) {
      const Instruction* instruction = &code[next++];
      if (instruction->run)
        instruction->run(instruction, machine);
      else if (!machine->registers[instruction->operands[0].offset])
        next = instruction->shape[0];
      if (machine->has_faulted) return;
    }
  }
}

#endif
