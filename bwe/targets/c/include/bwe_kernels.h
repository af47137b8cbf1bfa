/* What generated kernels are made of: GCC and Clang vector types, with an instruction named only where the
 * compiler would not find it. A function's suffix is its width in floats, or i for int64_t and d for double. */
#ifndef BWE_KERNELS_H
#define BWE_KERNELS_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__wasm_simd128__)
#include <wasm_simd128.h>
#endif

#ifdef __FAST_MATH__
#error "the kernels rely on IEEE rounding and infinities: compile them without -ffast-math"
#endif

/* Vectors wider than the processor's are passed only between inlined functions. */
#if defined(__clang__)
#pragma clang diagnostic ignored "-Wunknown-warning-option"
#endif
#pragma GCC diagnostic ignored "-Wpsabi"

#define INLINE static inline __attribute__((always_inline, unused))
#define KERNEL static __attribute__((noinline)) void
#define LOOP(index, count) _Pragma("GCC unroll 1") for (ptrdiff_t index = 0; index < count; index++)
#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)

/* By integer arithmetic, since the address may lie past the end of the weights. */
INLINE void prefetch(const void *p, uintptr_t ahead) { __builtin_prefetch((const void *)((uintptr_t)p + ahead)); }

/* Subnormal numbers take many cycles, and a fading signal is full of them, so a hop treats them as zero.
 * WebAssembly has no such flag: its target zeroes faded state in the graph instead. */
#if defined(__SSE2__)
typedef unsigned float_flags;
#define FLUSH_SUBNORMALS 0x8040u
INLINE float_flags get_float_flags(void) { return _mm_getcsr(); }
INLINE void set_float_flags(float_flags flags) { _mm_setcsr(flags); }
#elif defined(__aarch64__)
typedef uint64_t float_flags;
#define FLUSH_SUBNORMALS (UINT64_C(1) << 24)
INLINE float_flags get_float_flags(void) {
  float_flags flags;
  __asm__ volatile("mrs %0, fpcr" : "=r"(flags));
  return flags;
}
INLINE void set_float_flags(float_flags flags) { __asm__ volatile("msr fpcr, %0" : : "r"(flags) : "memory"); }
#else
typedef unsigned float_flags;
#define FLUSH_SUBNORMALS 0u
INLINE float_flags get_float_flags(void) { return 0; }
INLINE void set_float_flags(float_flags flags) { (void)flags; }
#endif

typedef union {
  float real;
  uint32_t bits;
  int8_t bytes[4];
  uint8_t unsigned_bytes[4];
  int16_t shorts[2];
} word;

INLINE float widen(uint16_t half) {
  uint32_t magnitude = half & 0x7fffu;
  word w = {.bits = (magnitude << 13) + (magnitude >= 0x7c00u ? 0x70000000u : 0x38000000u)};
  if (magnitude < 0x400u) w.real = (float)magnitude * 0x1p-24f;
  w.bits |= (uint32_t)(half & 0x8000u) << 16;
  return w.real;
}

INLINE uint16_t narrow(float x) {
  word w = {.real = x};
  uint32_t sign = w.bits >> 16 & 0x8000u, magnitude = w.bits & 0x7fffffffu;
  if (magnitude >= 0x477ff000u) return (uint16_t)(sign | (magnitude > 0x7f800000u ? 0x7e00u : 0x7c00u));
  if (magnitude < 0x38800000u) return (uint16_t)(sign | (uint32_t)rintf(fabsf(x) * 0x1p24f));
  return (uint16_t)(sign | (magnitude - 0x38000000u + 0xfffu + (magnitude >> 13 & 1)) >> 13);
}

/* Integer arithmetic is defined for every input: it wraps, and a division by zero gives zero. */
INLINE int64_t integer(double x) { return fabs(x) < 0x1p63 ? (int64_t)x : x > 0 ? INT64_MAX : INT64_MIN; }
INLINE int64_t add_i(int64_t a, int64_t b) { return (int64_t)((uint64_t)a + (uint64_t)b); }
INLINE int64_t sub_i(int64_t a, int64_t b) { return (int64_t)((uint64_t)a - (uint64_t)b); }
INLINE int64_t mul_i(int64_t a, int64_t b) { return (int64_t)((uint64_t)a * (uint64_t)b); }
INLINE int64_t neg_i(int64_t a) { return sub_i(0, a); }
INLINE int64_t abs_i(int64_t a) { return a < 0 ? neg_i(a) : a; }
INLINE int64_t div_i(int64_t a, int64_t b) { return b == 0 ? 0 : b == -1 ? neg_i(a) : a / b; }
INLINE int64_t fmod_i(int64_t a, int64_t b) { return b == 0 || b == -1 ? 0 : a % b; }

#define CHOICES(T, S)                                           \
  INLINE T max_##S(T a, T b) { return b > a ? b : a; }          \
  INLINE T min_##S(T a, T b) { return b < a ? b : a; }          \
  INLINE float less_##S(T a, T b) { return a < b; }             \
  INLINE float less_equal_##S(T a, T b) { return a <= b; }      \
  INLINE float equal_##S(T a, T b) { return a == b; }           \
  INLINE T where_##S(float c, T a, T b) { return c != 0 ? a : b; }
CHOICES(float, 1)
CHOICES(double, d)
CHOICES(int64_t, i)

#define LIBM(name, function)                              \
  INLINE float name##_1(float x) { return function##f(x); } \
  INLINE double name##_d(double x) { return function(x); }
LIBM(abs, fabs) LIBM(sqrt, sqrt) LIBM(round, rint) LIBM(floor, floor) LIBM(exp, exp) LIBM(log, log) LIBM(erf, erf)
LIBM(sin, sin) LIBM(cos, cos) LIBM(tan, tan) LIBM(asin, asin) LIBM(acos, acos) LIBM(atan, atan)
LIBM(sinh, sinh) LIBM(cosh, cosh) LIBM(tanh, tanh) LIBM(asinh, asinh) LIBM(acosh, acosh) LIBM(atanh, atanh)

#define REALS(T, S, f)                                  \
  INLINE T neg_##S(T a) { return -a; }                  \
  INLINE T fma_##S(T s, T a, T b) { return s + a * b; } \
  INLINE T pow_##S(T a, T b) { return pow##f(a, b); }   \
  INLINE T fmod_##S(T a, T b) { return fmod##f(a, b); }
REALS(float, 1, f)
REALS(double, d, )

/* 8-bit dot products: each float holds the bits of four bytes. */
typedef int32_t int32x1;
#define DOT(name, first)                                        \
  INLINE int32_t name(int32_t sum, float a, float b) {          \
    word x = {.real = a}, y = {.real = b};                      \
    for (int i = 0; i < 4; i++) sum += x.first[i] * y.bytes[i]; \
    return sum;                                                 \
  }
DOT(dots_1, bytes)
DOT(dotu_1, unsigned_bytes)

/* Where those take several instructions, two 16-bit products are quicker. The weights are still stored as bytes. */
typedef struct {
  int8_t first, second;
} byte_pair;
INLINE float widen_pair(byte_pair pair) { return (word){.shorts = {pair.first, pair.second}}.real; }
INLINE int32_t dotw_1(int32_t sum, float a, float b) {
  word x = {.real = a}, y = {.real = b};
  return sum + x.shorts[0] * y.shorts[0] + x.shorts[1] * y.shorts[1];
}

/* A run of products whose weights are so small that 16 bits hold its sum. Only x86 vectors make use of that. */
INLINE int32_t start_run_1(float a, float b) { return dotu_1(0, a, b); }
INLINE int32_t dotr_1(int32_t run, float a, float b) { return dotu_1(run, a, b); }
INLINE int32_t end_run_1(int32_t sum, int32_t run) { return sum + run; }
#define KEEP_IN_MEMORY(value) __asm__ volatile("" : "+m"(value))
INLINE float dot_sum_1(int32_t sum) { return (float)sum; }

#define W 4
#define EVERY(f, x) f(x, 0), f(x, 1), f(x, 2), f(x, 3)
#include "bwe_vector.h"

#if BWE_LANES >= 8
#define W 8
#define EVERY(f, x) f(x, 0), f(x, 1), f(x, 2), f(x, 3), f(x, 4), f(x, 5), f(x, 6), f(x, 7)
#include "bwe_vector.h"
#endif

#if BWE_LANES >= 16
#define W 16
#define EVERY(f, x)                                                                                            \
  f(x, 0), f(x, 1), f(x, 2), f(x, 3), f(x, 4), f(x, 5), f(x, 6), f(x, 7), f(x, 8), f(x, 9), f(x, 10), f(x, 11), \
      f(x, 12), f(x, 13), f(x, 14), f(x, 15)
#include "bwe_vector.h"
#endif

#endif
