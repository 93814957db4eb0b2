/* The vector types and helpers of generated kernels. All that depends on the instruction set is here.
 *
 * It includes nothing, and uses assembly in place of intrinsics: their headers take longer to compile than a kernel.
 */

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
typedef float f32;
typedef short f16, bf16;

#define VECTOR_OF(T) typedef T v##T __attribute__((vector_size(LANES * sizeof(T))))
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

#ifndef AHEAD
#define AHEAD 2048
#endif
#ifndef LOC
#define LOC 3
#endif
#define PREFETCH(pointer) \
  UNROLLED for (unsigned byte = 0; byte < STRIP * sizeof *(pointer); byte += 64) \
    __builtin_prefetch((const char *)(pointer) + AHEAD + byte, 0, LOC)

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
  } \
  INLINE void gather_##T(T *tile, const T *from, i64 rows, i64 pitch, i64 row_stride, i64 lane_stride, \
                         i64 live_rows, i64 live_lanes) { \
    if (live_rows < rows || live_lanes < pitch) __builtin_memset(tile, 0, rows * pitch * sizeof(T)); \
    for (i64 lane = 0; lane < live_lanes; lane++) \
      for (i64 row = 0; row < live_rows; row++) tile[row * pitch + lane] = from[row * row_stride + lane * lane_stride]; \
  }
HELPERS_OF(i1, i32) HELPERS_OF(i8, i8) HELPERS_OF(i16, i16) HELPERS_OF(i32, i32)
HELPERS_OF(f32, i32) HELPERS_OF(f16, i16) HELPERS_OF(bf16, i16)

#define splat_i1(truth) repeat_i1(-(truth))
#define splat_i8 repeat_i8
#define splat_i16 repeat_i16
#define splat_i32 repeat_i32
#define splat_f32 repeat_f32
#define splat_f16 repeat_f16
#define splat_bf16 repeat_bf16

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
  UNROLLED for (int part = 1; part < STRIP / LANES; part++) sums->parts[part - 1] = sums->parts[part];
  sums->parts[STRIP / LANES - 1] = sum;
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

/* 16-bit floats. Every conversion rounds to nearest even, and keeps subnormals, infinities and NaN. */

/* The upper 16 bits of the result may be anything. */
INLINE vi32 spread(vi16 halves) {
#if defined(__AVX2__)
  vi32 words;
  __asm__("vpmovzxwd %1, %0" : "=v"(words) : "v"(halves));
  return words;
#else
  return CONVERT(halves, vi32);
#endif
}

INLINE vi16 low_halves(vi32 words) { return CONVERT(words, vi16); }

INLINE vf32 widen_bf16(vbf16 stored) { return (vf32)(spread(stored) << 16); }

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
  return low_halves(where_i32(value == value, bits + 0x7FFF + (bits >> 16 & 1), bits | 0x400000) >> 16);
}

INLINE vf32 widen_f16(vf16 stored) {
  vf32 value;
#if defined(__F16C__)
  __asm__("vcvtph2ps %1, %0" : "=v"(value) : "v"(stored));
#elif defined(__aarch64__)
  __asm__("fcvtl %0.4s, %1.4h" : "=w"(value) : "w"(stored));
#else
  vi32 bits = spread(stored), size = bits & 0x7FFF;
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
  stored = low_halves(bits | ((vi32)value >> 16 & 0x8000));
#endif
  return stored;
}
