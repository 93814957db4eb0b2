/* The vector types and helpers of generated kernels. All that depends on the instruction set is here.
 *
 * It includes nothing, and uses assembly in place of intrinsics: their headers take longer to compile than a kernel.
 */

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__)
#error "fast math is forced on, and would change the results"
#endif
_Static_assert(sizeof(struct { int narrow; long long wide; }) == 16, "structs are packed, and arguments would be misread");

#if defined(__AVX512BW__)
#define LANES 16
#define LANE_NUMBERS ((vi32){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#elif defined(__AVX2__)
#define LANES 8
#define LANE_NUMBERS ((vi32){0, 1, 2, 3, 4, 5, 6, 7})
#else
#define LANES 4
#define LANE_NUMBERS ((vi32){0, 1, 2, 3})
#endif

/* Loops advance by strips. A sum has an accumulator for each lane of one, so its order is the same for any LANES. */
#define STRIP 32
#define FOR_LANES_OF(strip) for (i64 lane = strip, vector = 0; vector < STRIP / LANES; vector++, lane += LANES)

#define INLINE static inline __attribute__((always_inline))
#define ROLLED _Pragma("GCC unroll 1")
#define UNROLLED _Pragma("GCC unroll 16")
#define MARK(text) __asm__ volatile("/* " text " */" ::)
#define CONVERT __builtin_convertvector

typedef signed char i8;
typedef short i16;
typedef int i32, i1;
typedef long long i64;
typedef unsigned ui32;
typedef unsigned long long ui64;
typedef float f32;
typedef short f16, bf16;

#define VECTOR_OF(T) typedef T v##T __attribute__((vector_size(LANES * sizeof(T))))
VECTOR_OF(ui32);
VECTOR_OF(i1); VECTOR_OF(i8); VECTOR_OF(i16); VECTOR_OF(i32); VECTOR_OF(f32); VECTOR_OF(f16); VECTOR_OF(bf16);

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 clamped(i64 count, i64 most) { return count < 0 ? 0 : least(count, most); }
INLINE f32 float_of(unsigned bits) { return (union { unsigned bits; f32 value; }){bits}.value; }
INLINE vi1 first_lanes(i64 count) { return LANE_NUMBERS < (i32)clamped(count, LANES); }

/* How many of 0, 1, 2 and so on are below the limit, up to more than any tile has. */
INLINE i64 count_below(f32 limit) {
  if (!(limit > 0)) return 0;
  if (limit > 1 << 24) return 1 << 24;
  return (i64)limit + ((i64)limit < limit);
}

/* Memory */

#define AHEAD 2048 /* elements: the least by which prefetching leads */

/* An access in a loop, which is expected to move on by as much as it did last time, or at first by `guessed_bytes`. */
typedef struct { i64 address, bytes_ahead; } Stream;

INLINE void follow(Stream *stream, const void *tile, i64 elements, i64 guessed_bytes) {
  i64 turns = (AHEAD + elements - 1) / elements;
  stream->bytes_ahead = turns * (stream->address ? (i64)tile - stream->address : guessed_bytes);
  stream->address = (i64)tile;
}

#define AHEAD_OF(stream, pointer) ((__typeof__(pointer))((i64)(pointer) + stream.bytes_ahead))

/* Whole strips, up to half of the lanes. An odd number of 512, so that two runs do not reach new pages together. */
INLINE i64 staggered_half(i64 lanes) { return lanes / 2048 * 1024 - 512; }

/* Into L2, since L1 is needed for the present tile. */
#ifdef NO_PREFETCH
#define PREFETCH(pointer, lanes)
#else
#define PREFETCH(pointer, lanes) \
  UNROLLED for (unsigned byte = 0; byte < lanes * sizeof *(pointer); byte += 64) \
    __builtin_prefetch((const char *)(pointer) + byte, 0, 2)
#endif

/* These touch only the first `count` lanes, from none to all. */
#if defined(__AVX512BW__)
#define BYTE_MASK(T, count) ((count) >= LANES ? -1ull : (1ull << clamped(count, LANES) * sizeof(T)) - 1)
#define READ_SOME(T, lanes, pointer, count) \
  __asm__("vmovdqu8 %1, %0%{%2%}%{z%}" : "=v"(lanes) : "m"(*(const T(*)[LANES])(pointer)), "Yk"(BYTE_MASK(T, count)))
#define WRITE_SOME(T, lanes, pointer, count) \
  __asm__("vmovdqu8 %1, %0%{%2%}" : "+m"(*(T(*)[LANES])(pointer)) : "v"(lanes), "Yk"(BYTE_MASK(T, count)))
#else
#define READ_SOME(T, lanes, pointer, count) \
  if (count >= LANES) lanes = load_##T(pointer); \
  else if (count > 0) lanes = load_few_##T(pointer, count)
#define WRITE_SOME(T, lanes, pointer, count) \
  if (count >= LANES) store_##T(pointer, lanes); \
  else if (count > 0) store_few_##T(pointer, lanes, count)
#endif

#define RARE static __attribute__((noinline, cold, unused))
#define HELPERS_OF(T, BITS) \
  INLINE v##T repeat_##T(T value) { return value - (v##T){0}; } \
  INLINE v##T load_##T(const T *from) { v##T lanes; __builtin_memcpy(&lanes, from, sizeof lanes); return lanes; } \
  INLINE void store_##T(T *to, v##T lanes) { __builtin_memcpy(to, &lanes, sizeof lanes); } \
  RARE v##T load_few_##T(const T *from, i64 count) { \
    v##T lanes = {0}; \
    __builtin_memcpy(&lanes, from, count * sizeof(T)); \
    return lanes; \
  } \
  RARE void store_few_##T(T *to, v##T lanes, i64 count) { __builtin_memcpy(to, &lanes, count * sizeof(T)); } \
  INLINE v##T load_some_##T(const T *from, i64 count) { v##T lanes = {0}; READ_SOME(T, lanes, from, count); return lanes; } \
  INLINE void store_some_##T(T *to, v##T lanes, i64 count) { WRITE_SOME(T, lanes, to, count); } \
  INLINE v##T where_##T(vi1 mask, v##T a, v##T b) { \
    v##BITS chosen = CONVERT(mask, v##BITS); \
    return (v##T)(((v##BITS)a & chosen) | ((v##BITS)b & ~chosen)); \
  }
HELPERS_OF(i1, i32) HELPERS_OF(i8, i8) HELPERS_OF(i16, i16) HELPERS_OF(i32, i32)
HELPERS_OF(f32, i32) HELPERS_OF(f16, i16) HELPERS_OF(bf16, i16)

/* AVX2 blends in one instruction. Against zero, a mask is cheaper still. */
INLINE vf32 blend(vi1 mask, vf32 a, vf32 b) {
#if LANES == 8
  if (!(__builtin_constant_p(b[0]) && b[0] == 0)) return __builtin_ia32_blendvps256(b, a, (vf32)mask);
#endif
  return where_f32(mask, a, b);
}

/* A kernel's own stores. An ordinary one first reads its cache line from memory, which a streaming one does not. */
#if defined(STREAM_STORES) && defined(__AVX2__)
#define OUTPUT_OF(T) \
  INLINE void output_##T(T *to, v##T lanes) { \
    if ((i64)to & (sizeof lanes - 1)) store_##T(to, lanes); \
    else __asm__("vmovntps %1, %0" : "=m"(*(T(*)[LANES])to) : "v"(lanes)); \
  }
#define PREFETCH_OUTPUT(pointer, lanes)
#else
#define OUTPUT_OF(T) INLINE void output_##T(T *to, v##T lanes) { store_##T(to, lanes); }
#define PREFETCH_OUTPUT PREFETCH
#endif
OUTPUT_OF(i16) OUTPUT_OF(i32) OUTPUT_OF(f32) OUTPUT_OF(f16) OUTPUT_OF(bf16)
#define output_i8 store_i8 /* too narrow to stream */

#define splat_i1(truth) repeat_i1(-(truth))
#define splat_i8 repeat_i8
#define splat_i16 repeat_i16
#define splat_i32 repeat_i32
#define splat_f32 repeat_f32
#define splat_f16 repeat_f16
#define splat_bf16 repeat_bf16

/* INDICES is a vector type of integers, of the same shape as a and b. */
#ifdef __clang__
#define SHUFFLE(INDICES, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(INDICES, a, b, ...) __builtin_shuffle(a, b, (INDICES){__VA_ARGS__})
#endif

/* Pairs of neighbouring lanes */

#if LANES == 16
#define FOR_EACH_PAIR(F) F(0), F(1), F(2), F(3), F(4), F(5), F(6), F(7)
#elif LANES == 8
#define FOR_EACH_PAIR(F) F(0), F(1), F(2), F(3)
#else
#define FOR_EACH_PAIR(F) F(0), F(1)
#endif
#define SWAPPED(pair) 2 * pair + 1, 2 * pair
#define ZIPPED(pair) pair, LANES + pair
#define EVENS(pair) 4 * pair, 4 * pair + 2
#define ODDS(pair) 4 * pair + 1, 4 * pair + 3

INLINE vf32 swap_pairs(vf32 lanes) { return SHUFFLE(vi32, lanes, lanes, FOR_EACH_PAIR(SWAPPED)); }

INLINE vf32 interleaved(const f32 *first, const f32 *second) {
  return SHUFFLE(vi32, load_f32(first), load_f32(second), FOR_EACH_PAIR(ZIPPED));
}

INLINE vf32 every_second(const f32 *from, int is_odd) {
  vf32 low = load_f32(from), high = load_f32(from + LANES);
  return is_odd ? SHUFFLE(vi32, low, high, FOR_EACH_PAIR(ODDS)) : SHUFFLE(vi32, low, high, FOR_EACH_PAIR(EVENS));
}

/* x86 interleaves within each 16 bytes of a register, and so can transpose several squares at once. */
#define SQUARES (LANES / 4)
#if defined(__AVX2__)
#define ZIP(NAME, a, b, ORDER) ({ Row both; __asm__("vpunpck" NAME " %2, %1, %0" : "=v"(both) : "v"(a), "v"(b)); both; })
#else
#define ZIP(NAME, a, b, ORDER) SHUFFLE(Row, a, b, LISTED ORDER)
#endif

/* Transposes the squares that lie side by side in `rows`. Each round interleaves the upper rows with the lower. */
#define TRANSPOSE_ROWS(rows, SIDE, SUFFIX, LOW, HIGH) \
  UNROLLED for (int round = 1; round < SIDE; round *= 2) { \
    Row zipped[SIDE]; \
    UNROLLED for (int row = 0; row < SIDE / 2; row++) { \
      zipped[2 * row] = ZIP("l" SUFFIX, rows[row], rows[row + SIDE / 2], LOW); \
      zipped[2 * row + 1] = ZIP("h" SUFFIX, rows[row], rows[row + SIDE / 2], HIGH); \
    } \
    UNROLLED for (int row = 0; row < SIDE; row++) rows[row] = zipped[row]; \
  }

typedef i64 Bytes16 __attribute__((vector_size(16)));
typedef i32 Words4 __attribute__((vector_size(16)));

/* These move 4, 8 or 16 bytes. With a plain memcpy of a part of a vector, compilers go through the stack. */
INLINE Words4 load_bytes(const void *from, int bytes) {
  if (bytes == 4) return (Words4){*(const i32 *)__builtin_memcpy(&(i32){0}, from, 4)};
  if (bytes == 8) return (Words4)(Bytes16){*(const i64 *)__builtin_memcpy(&(i64){0}, from, 8)};
  return *(const Words4 *)__builtin_memcpy(&(Words4){0}, from, 16);
}

INLINE void store_bytes(void *to, Words4 words, int bytes) {
  if (bytes == 4) __builtin_memcpy(to, &(i32){words[0]}, 4);
  else if (bytes == 8) __builtin_memcpy(to, &(i64){((Bytes16)words)[0]}, 8);
  else __builtin_memcpy(to, &words, 16);
}

/* `transpose` takes SQUARES squares whose side is 16 bytes. `transpose_part` takes a part of one, and touches no more. */
#define TRANSPOSES_OF(T, SIDE, SUFFIX, LOW, HIGH) \
  INLINE void transpose_##T(T *to, i64 pitch, const T *from, i64 stride) { \
    typedef T Row __attribute__((vector_size(16 * SQUARES))); \
    typedef T Part __attribute__((vector_size(16))); \
    Row rows[SIDE]; \
    UNROLLED for (int row = 0; row < SIDE; row++) __builtin_memcpy(&rows[row], from + row * stride, sizeof(Row)); \
    TRANSPOSE_ROWS(rows, SIDE, SUFFIX, LOW, HIGH) \
    UNROLLED for (int row = 0; row < SIDE; row++) { \
      union { Row whole; Part parts[SQUARES]; } done = {rows[row]}; \
      UNROLLED for (int square = 0; square < SQUARES; square++) \
        __builtin_memcpy(to + (square * SIDE + row) * pitch, &done.parts[square], 16); \
    } \
  } \
  INLINE void transpose_part_##T(T *to, i64 pitch, const T *from, i64 stride, int height, int width) { \
    typedef T Row __attribute__((vector_size(16))); \
    Row rows[SIDE]; \
    UNROLLED for (int row = 0; row < SIDE; row++) \
      rows[row] = row < height ? (Row)load_bytes(from + row * stride, width * sizeof(T)) : (Row){0}; \
    TRANSPOSE_ROWS(rows, SIDE, SUFFIX, LOW, HIGH) \
    UNROLLED for (int row = 0; row < SIDE; row++) \
      if (row < width) store_bytes(to + row * pitch, (Words4)rows[row], height * sizeof(T)); \
  }
#define LISTED(...) __VA_ARGS__
TRANSPOSES_OF(i16, 8, "wd", (0, 8, 1, 9, 2, 10, 3, 11), (4, 12, 5, 13, 6, 14, 7, 15))
TRANSPOSES_OF(i32, 4, "dq", (0, 4, 1, 5), (2, 6, 3, 7))

/* Tiles whose lanes are strided in memory */

/* A tile's array and its place in memory. `size` counts bytes and all else elements, of which only live ones are copied. */
typedef struct { char *array, *memory; i64 size, pitch, row_stride, lane_stride, rows, lanes; } Strided;

typedef enum { TO_ARRAY, TO_MEMORY } Direction;

INLINE void *in_array(Strided tile, i64 row, i64 lane) { return tile.array + (row * tile.pitch + lane) * tile.size; }
INLINE void *in_memory(Strided tile, i64 row, i64 lane) {
  return tile.memory + (row * tile.row_stride + lane * tile.lane_stride) * tile.size;
}
INLINE int is_transposed(Strided tile) { return tile.row_stride == 1 && (tile.size == 2 || tile.size == 4); }

/* Copies `count` elements that are neighbours on both sides. */
INLINE void copy_run(Strided tile, Direction direction, i64 row, i64 lane, i64 count) {
  if (direction == TO_ARRAY) __builtin_memcpy(in_array(tile, row, lane), in_memory(tile, row, lane), count * tile.size);
  else __builtin_memcpy(in_memory(tile, row, lane), in_array(tile, row, lane), count * tile.size);
}

/* Copies a row from `lane` to its end. */
INLINE void copy_row(Strided tile, Direction direction, i64 row, i64 lane) {
  if (tile.lane_stride == 1) {
    copy_run(tile, direction, row, lane, tile.lanes - lane);
    return;
  }
  ROLLED for (; lane + 4 <= tile.lanes; lane += 4)
    UNROLLED for (int next = 0; next < 4; next++) copy_run(tile, direction, row, lane + next, 1);
  ROLLED for (; lane < tile.lanes; lane++) copy_run(tile, direction, row, lane, 1);
}

/* Copies a transposed tile's whole runs of 16 bytes, `height` rows at a time from `row`. Returns the first row left. */
INLINE i64 copy_bands(Strided tile, Direction direction, i64 row, int height) {
  int side = 16 / tile.size;
  ROLLED for (; row + height <= tile.rows; row += height)
    ROLLED for (i64 lane = 0; lane + side <= tile.lanes; lane += side) {
      void *array = in_array(tile, row, lane), *memory = in_memory(tile, row, lane);
      if (direction == TO_ARRAY && tile.size == 2) transpose_part_i16(array, tile.pitch, memory, tile.lane_stride, side, height);
      else if (direction == TO_ARRAY) transpose_part_i32(array, tile.pitch, memory, tile.lane_stride, side, height);
      else if (tile.size == 2) transpose_part_i16(memory, tile.lane_stride, array, tile.pitch, height, side);
      else transpose_part_i32(memory, tile.lane_stride, array, tile.pitch, height, side);
    }
  return row;
}

/* Copies all but the whole runs of 16 bytes in the first `banded` rows, which the caller has done. */
INLINE void copy_rest(Strided tile, Direction direction, i64 banded) {
  i64 side = 16 / tile.size, banded_lanes = tile.lanes / side * side;
  if (is_transposed(tile)) {
    if (tile.size == 2) banded = copy_bands(tile, direction, banded, 8);
    banded = copy_bands(tile, direction, banded, 4);
    banded = copy_bands(tile, direction, banded, 2);
  }
  ROLLED for (i64 row = banded_lanes == tile.lanes ? banded : 0; row < tile.rows; row++)
    copy_row(tile, direction, row, row < banded ? banded_lanes : 0);
}

/* Fills all of an array's rows, and puts zeros in the padding. */
INLINE void gather(Strided tile, i64 array_rows) {
  if (tile.rows < array_rows || tile.lanes < tile.pitch) __builtin_memset(tile.array, 0, array_rows * tile.pitch * tile.size);
  if (tile.rows <= 0 || tile.lanes <= 0) return;
  i64 side = 16 / tile.size, height = side * SQUARES;
  i64 banded = is_transposed(tile) ? tile.rows / height * height : 0;
  for (i64 lane = 0; banded && lane + side <= tile.lanes; lane += side)
    for (i64 row = 0; row < banded; row += height) {
      if (tile.size == 2) transpose_i16(in_array(tile, row, lane), tile.pitch, in_memory(tile, row, lane), tile.lane_stride);
      else transpose_i32(in_array(tile, row, lane), tile.pitch, in_memory(tile, row, lane), tile.lane_stride);
    }
  copy_rest(tile, TO_ARRAY, banded);
}

INLINE void scatter(Strided tile) {
  if (tile.rows > 0 && tile.lanes > 0) copy_rest(tile, TO_MEMORY, 0);
}

/* Arithmetic */

#define EACH_LANE(function, lanes) \
  ({ vf32 each = lanes; for (int index = 0; index < LANES; index++) each[index] = function(each[index]); each; })

INLINE vf32 square_root(vf32 value) {
  vf32 root;
#if defined(__AVX2__)
  __asm__("vsqrtps %1, %0" : "=v"(root) : "v"(value));
#elif defined(__x86_64__)
  __asm__("sqrtps %1, %0" : "=x"(root) : "x"(value));
#elif defined(__aarch64__)
  __asm__("fsqrt %0.4s, %1.4s" : "=w"(root) : "w"(value));
#else
  root = EACH_LANE(__builtin_sqrtf, value);
#endif
  return root;
}

typedef struct { vf32 parts[STRIP / LANES]; } Sums;

/* The parts take turns, so that after each strip they are back in place, and all stay in registers. */
INLINE void add_to(Sums *sums, vf32 lanes) {
  vf32 sum = sums->parts[0] + lanes;
  /* Through `sum`, because clang would turn a plain shift of the array into a call of memmove. */
  UNROLLED for (int part = STRIP / LANES - 1; part >= 0; part--) {
    vf32 displaced = sums->parts[part];
    sums->parts[part] = sum;
    sum = displaced;
  }
}

/* Adds the upper half to the lower until one lane is left. */
INLINE f32 total_of(Sums sums) {
  UNROLLED for (int half = STRIP / LANES / 2; half > 0; half /= 2)
    UNROLLED for (int part = 0; part < half; part++) sums.parts[part] += sums.parts[part + half];
  typedef f32 Quad __attribute__((vector_size(16)));
  union { vf32 whole; Quad quads[LANES / 4]; } rest = {sums.parts[0]};
  UNROLLED for (int half = LANES / 8; half > 0; half /= 2)
    UNROLLED for (int quad = 0; quad < half; quad++) rest.quads[quad] += rest.quads[quad + half];
  Quad last = rest.quads[0];
  return (last[0] + last[2]) + (last[1] + last[3]);
}

#define LOWEST (-__builtin_inff())

/* A maximum passes over NaN, so that of nothing but NaN is LOWEST. */
INLINE vf32 larger(vf32 so_far, vf32 lanes) {
#if defined(__AVX2__)
  __asm__("vmaxps %0, %1, %0" : "+v"(so_far) : "v"(lanes));
  return so_far;
#else
  return where_f32(lanes > so_far, lanes, so_far);
#endif
}

INLINE vf32 smaller(vf32 so_far, vf32 lanes) {
#if defined(__AVX2__)
  __asm__("vminps %0, %1, %0" : "+v"(so_far) : "v"(lanes));
  return so_far;
#else
  return where_f32(lanes < so_far, lanes, so_far);
#endif
}

#define IS_A_KNOWN_NUMBER(lanes) (__builtin_constant_p(lanes[0]) && lanes[0] == lanes[0])

/* These give a where b is NaN. That test folds away for a constant, and leaves the loop for a scalar. */
INLINE vf32 maximum(vf32 a, vf32 b) { return IS_A_KNOWN_NUMBER(b) ? larger(b, a) : blend(b != b, a, larger(b, a)); }
INLINE vf32 minimum(vf32 a, vf32 b) { return IS_A_KNOWN_NUMBER(b) ? smaller(b, a) : blend(b != b, a, smaller(b, a)); }

/* These give NaN where either is. */
INLINE vf32 maximum_or_nan(vf32 a, vf32 b) { return IS_A_KNOWN_NUMBER(b) ? larger(a, b) : blend(b != b, b, larger(a, b)); }
INLINE vf32 minimum_or_nan(vf32 a, vf32 b) { return IS_A_KNOWN_NUMBER(b) ? smaller(a, b) : blend(b != b, b, smaller(a, b)); }

INLINE void raise_to(vf32 *so_far, vf32 lanes) { *so_far = larger(*so_far, lanes); }

/* 2^n * e^r, where n is a whole number and |r| <= ln(2) / 2. The polynomial is a least-squares fit, good to 7e-9. */
INLINE vf32 exponential(vf32 x) {
  /* Beyond these limits, the result is zero or infinite. A NaN in the first place is kept. */
  x = smaller(larger(x, splat_f32(-104.0f)), splat_f32(89.0f));
  vf32 shifted = x * 1.44269502f + 0x1.8p23f; /* whose last bits are n */
  vf32 n = shifted - 0x1.8p23f;
  vf32 r = x - n * 0.693359375f + n * 2.12194440e-4f; /* the first product is exact */
  vf32 tail = 0.49999991f + r * (0.166665423f + r * (0.0416692136f + r * (0.00836617381f + r * 0.00137528322f)));
  vf32 power = 1.0f + (r + r * r * tail);
#if defined(__AVX512BW__)
  __asm__("vscalefps %1, %0, %0" : "+v"(power) : "v"(n));
  return power;
#else
  /* In two factors, since 2^n alone may be out of range. */
  vi32 whole = (vi32)shifted - 0x4B400000, half = whole >> 1;
  return power * (vf32)((half + 127) << 23) * (vf32)((whole - half + 127) << 23);
#endif
}

/* Each round compares every lane with another, twice as near as the last. */
INLINE f32 largest_of(vf32 lanes) {
#if LANES == 16
  raise_to(&lanes, SHUFFLE(vi32, lanes, lanes, 8, 9, 10, 11, 12, 13, 14, 15, 0, 1, 2, 3, 4, 5, 6, 7));
  raise_to(&lanes, SHUFFLE(vi32, lanes, lanes, 4, 5, 6, 7, 0, 1, 2, 3, 12, 13, 14, 15, 8, 9, 10, 11));
  raise_to(&lanes, SHUFFLE(vi32, lanes, lanes, 2, 3, 0, 1, 6, 7, 4, 5, 10, 11, 8, 9, 14, 15, 12, 13));
  raise_to(&lanes, SHUFFLE(vi32, lanes, lanes, 1, 0, 3, 2, 5, 4, 7, 6, 9, 8, 11, 10, 13, 12, 15, 14));
#elif LANES == 8
  raise_to(&lanes, SHUFFLE(vi32, lanes, lanes, 4, 5, 6, 7, 0, 1, 2, 3));
  raise_to(&lanes, SHUFFLE(vi32, lanes, lanes, 2, 3, 0, 1, 6, 7, 4, 5));
  raise_to(&lanes, SHUFFLE(vi32, lanes, lanes, 1, 0, 3, 2, 5, 4, 7, 6));
#else
  raise_to(&lanes, SHUFFLE(vi32, lanes, lanes, 2, 3, 0, 1));
  raise_to(&lanes, SHUFFLE(vi32, lanes, lanes, 1, 0, 3, 2));
#endif
  return lanes[0];
}

/* 8-bit integers, which gcc would convert a lane at a time. */

/* To go in a vector register, fewer than 16 bytes must pass as a float. */
#if LANES == 16
typedef union { vi8 lanes; vi8 held; } Bytes;
#elif LANES == 8
typedef union { vi8 lanes; double held; } Bytes;
#else
typedef union { vi8 lanes; float held; } Bytes;
#endif

INLINE vi32 widen_i8(vi8 bytes) {
  vi32 words;
#if defined(__AVX2__)
  __asm__("vpmovsxbd %1, %0" : "=v"(words) : "v"((Bytes){bytes}.held));
#elif defined(__aarch64__)
  __asm__("sxtl %0.8h, %1.8b\n\tsxtl %0.4s, %0.4h" : "=w"(words) : "w"((Bytes){bytes}.held));
#else
  words = CONVERT(CONVERT(bytes, vi16), vi32);
#endif
  return words;
}

INLINE vi8 narrow_i8(vi32 words) {
  Bytes bytes;
#if defined(__AVX2__) && LANES == 8
  __asm__("vpackuswb %1, %1, %0" : "=v"(bytes.held) : "v"(CONVERT(words & 0xFF, vi16)));
#elif defined(__aarch64__)
  __asm__("xtn %0.4h, %1.4s\n\txtn %0.8b, %0.8h" : "=w"(bytes.held) : "w"(words));
#else
  bytes.lanes = CONVERT(words, vi8);
#endif
  return bytes.lanes;
}

/* 16-bit floats. Every conversion rounds to nearest even, and keeps subnormals, infinities and NaN. */

/* Widening straight from memory saves a shuffle. But given the choice, clang would go through the stack. */
#ifdef __clang__
#define REGISTER_OR_MEMORY "v"
#else
#define REGISTER_OR_MEMORY "vm"
#endif

#ifdef __clang__
#define TWICE(bytes) __builtin_shufflevector(bytes, bytes, 0, 1, 0, 1)
#else
#define TWICE(bytes) __builtin_ia32_vbroadcastsi256(bytes)
#endif

/* Each as the upper half of a 32-bit lane, whose lower half is zero. */
INLINE vi32 as_upper_halves(vi16 halves) {
  vi32 words;
#if defined(__AVX512BW__)
  __asm__("vpermw %g1, %2, %0%{%3%}%{z%}" : "=v"(words) : "v"(halves), "v"(LANE_NUMBERS << 16), "Yk"(0xAAAAAAAAu));
#elif defined(__AVX2__)
  /* A load fills both halves of a register for nothing, and then one shuffle does it all. 0x80 gives a zero. */
  const vi32 places = {0x01008080, 0x03028080, 0x05048080, 0x07068080, 0x09088080, 0x0B0A8080, 0x0D0C8080, 0x0F0E8080};
  __asm__("vpshufb %2, %1, %0" : "=x"(words) : "x"(TWICE((Bytes16)halves)), REGISTER_OR_MEMORY(places));
#elif defined(__aarch64__)
  __asm__("shll %0.4s, %1.4h, #16" : "=w"(words) : "w"(halves));
#else
  words = CONVERT(halves, vi32) << 16;
#endif
  return words;
}

INLINE vi16 upper_halves(vi32 words) {
#if defined(__AVX512BW__)
  vi16 halves;
  __asm__("vpermw %1, %2, %g0" : "=v"(halves) : "v"(words), "v"(LANE_NUMBERS * 0x40004 + 0x30001));
  return halves;
#elif defined(__AVX2__)
  const vi32 places = {0x07060302, 0x0F0E0B0A, 0, 0, 0x07060302, 0x0F0E0B0A, 0, 0};
  vi16 halves;
  __asm__("vpshufb %2, %1, %t0\n\tvpermq $8, %t0, %t0" : "=x"(halves) : "x"(words), REGISTER_OR_MEMORY(places));
  return halves;
#else
  return CONVERT(words >> 16, vi16);
#endif
}

INLINE vf32 widen_bf16(vbf16 stored) { return (vf32)as_upper_halves(stored); }

INLINE vbf16 narrow_bf16(vf32 value) {
#if defined(__AVX512BF16__)
  /* The instruction flushes subnormals, so it serves only vectors that have none. */
  unsigned short subnormal;
  __asm__("vfpclassps $0x20, %1, %0" : "=k"(subnormal) : "v"(value));
  if (__builtin_expect(!subnormal, 1)) {
    vbf16 stored;
    __asm__("vcvtneps2bf16 %1, %0" : "=v"(stored) : "v"(value));
    return stored;
  }
#endif
  vi32 bits = (vi32)value;
  return upper_halves(where_i32(value == value, bits + 0x7FFF + (bits >> 16 & 1), bits | 0x400000));
}

INLINE vf32 widen_f16(vf16 stored) {
  vf32 value;
#if defined(__F16C__)
  __asm__("vcvtph2ps %1, %0" : "=v"(value) : REGISTER_OR_MEMORY(stored));
#elif defined(__aarch64__)
  __asm__("fcvtl %0.4s, %1.4h" : "=w"(value) : "w"(stored));
#else
  vi32 bits = CONVERT(stored, vi32), size = bits & 0x7FFF;
  vi32 normal = (size << 13) + where_i32(size >= 0x7C00, splat_i32(224 << 23), splat_i32(112 << 23));
  vf32 subnormal = CONVERT(size, vf32) * 0x1p-24f;
  value = (vf32)(where_i32(size < 0x400, (vi32)subnormal, normal) | (bits & 0x8000) << 16);
#endif
  return value;
}

INLINE vf16 narrow_f16(vf32 value) {
  vf16 stored;
#if defined(__F16C__)
  __asm__("vcvtps2ph $0, %1, %0" : "=v"(stored) : "v"(value));
#elif defined(__aarch64__)
  __asm__("fcvtn %0.4h, %1.4s" : "=w"(stored) : "w"(value));
#else
  vi32 size = (vi32)value & 0x7FFFFFFF;
  vi32 normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  /* Beside 0.5, float32 has the spacing of float16's subnormals. */
  vi32 subnormal = (vi32)((vf32)size + 0.5f) - (126 << 23);
  vi32 too_large = where_i32(value == value, splat_i32(0x7C00), splat_i32(0x7E00));
  vi32 bits = where_i32(size < 113 << 23, subnormal, where_i32(size < 143 << 23, normal, too_large));
  stored = upper_halves(bits << 16 | ((vi32)value & 1 << 31));
#endif
  return stored;
}
