/* Vectors of W floats. bwe_kernels.h includes this once for each width; EVERY(f, x) lists f(x, lane). */

#define F JOIN(f, W)
#define I JOIN(int32x, W)
#define U JOIN(uint32x, W)
#define N(name) JOIN(name##_, W)

#if W == 16 && defined(__AVX512F__)
#define X86(name) _mm512_##name
#define XI __m512i
#elif W == 8 && defined(__AVX2__)
#define X86(name) _mm256_##name
#define XI __m256i
#elif W == 4 && defined(__SSE2__)
#define X86(name) _mm_##name
#define XI __m128i
#elif W == 4 && defined(__aarch64__)
#define NEON
#elif W == 4 && defined(__wasm_simd128__)
#define WASM
#endif

#define SAME(x, lane) x
#define PLUS(x, lane) x + lane
#define MINUS(x, lane) x - lane
#define ALTERNATE(x, lane) x + lane % 2 * 2 + lane / 2 % 2 * W + lane / 4 * 4
#define ALTERNATE_BLOCKS(x, lane) x + lane % 4 + lane / 4 * 8
#define ELEMENT(x, lane) x[lane]
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (I){__VA_ARGS__})
#endif

typedef float F __attribute__((vector_size(4 * W)));
typedef int32_t I __attribute__((vector_size(4 * W)));
typedef uint32_t U __attribute__((vector_size(4 * W)));
typedef float N(floats) __attribute__((vector_size(4 * W), aligned(4), may_alias));
typedef uint16_t N(halves) __attribute__((vector_size(2 * W), aligned(2), may_alias));
typedef int8_t N(bytes) __attribute__((vector_size(W), aligned(1), may_alias));
typedef int8_t N(byte_pairs) __attribute__((vector_size(2 * W), aligned(1), may_alias));
typedef int16_t N(shorts) __attribute__((vector_size(2 * W), aligned(2), may_alias));
typedef int16_t N(short_pairs) __attribute__((vector_size(4 * W)));

INLINE F N(splat)(float x) { return (F){EVERY(SAME, x)}; }
INLINE F N(load_float)(const float *p) { return *(const N(floats) *)p; }
INLINE void N(store_float)(float *p, F x) { *(N(floats) *)p = x; }

/* Keeps a value in a register, where GCC would load it again as an operand of every instruction. */
INLINE F N(held)(F x) {
#if defined(X86) && !defined(__clang__)
  __asm__("" : "+v"(x));
#endif
  return x;
}

INLINE F N(load_uint16_t)(const uint16_t *p) {
#if defined(X86) && W == 16
  return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)p));
#elif defined(X86) && W == 8 && defined(__F16C__)
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)p));
#elif defined(X86) && defined(__F16C__)
  return _mm_cvtph_ps(_mm_loadl_epi64((const __m128i *)p));
#elif defined(NEON)
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p)));
#else
  /* Rebias the exponent. A subnormal is read as if it had a leading one, which is then subtracted. */
  U half = __builtin_convertvector(*(const N(halves) *)p, U);
  I magnitude = (I)(half & 0x7fff), small = magnitude < 0x400;
  I bits = (magnitude << 13) + 0x38000000 + (small & 0x800000) + ((magnitude >= 0x7c00) & 0x38000000);
  return (F)((U)((F)bits - (F)(small & 0x38800000)) | (half & 0x8000) << 16);
#endif
}

INLINE void N(store_uint16_t)(uint16_t *p, F x) {
#if defined(X86) && W == 16
  _mm256_storeu_si256((__m256i *)p, _mm512_cvtps_ph(x, 0));
#elif defined(X86) && W == 8 && defined(__F16C__)
  _mm_storeu_si128((__m128i *)p, _mm256_cvtps_ph(x, 0));
#elif defined(NEON)
  vst1_u16(p, vreinterpret_u16_f16(vcvt_f16_f32(x)));
#else
  for (int lane = 0; lane < W; lane++) p[lane] = narrow(x[lane]);
#endif
}

#if defined(X86) && defined(__SSE4_1__)
INLINE __m128i N(low_bytes)(const void *p) {
  __m128i bytes = {0};
  __builtin_memcpy(&bytes, p, W);
  return bytes;
}
INLINE F N(load_int8_t)(const int8_t *p) { return X86(cvtepi32_ps)(X86(cvtepi8_epi32)(N(low_bytes)(p))); }
INLINE F N(load_uint8_t)(const uint8_t *p) { return X86(cvtepi32_ps)(X86(cvtepu8_epi32)(N(low_bytes)(p))); }
#elif defined(WASM)
INLINE F N(load_int8_t)(const int8_t *p) {
  return __builtin_convertvector(wasm_i32x4_extend_low_i16x8(wasm_i16x8_extend_low_i8x16(wasm_v128_load32_zero(p))), F);
}
INLINE F N(load_uint8_t)(const uint8_t *p) {
  return __builtin_convertvector(wasm_u32x4_extend_low_u16x8(wasm_u16x8_extend_low_u8x16(wasm_v128_load32_zero(p))), F);
}
#else
INLINE F N(load_int8_t)(const int8_t *p) { return __builtin_convertvector(((I){EVERY(ELEMENT, p)}), F); }
INLINE F N(load_uint8_t)(const uint8_t *p) { return __builtin_convertvector(((I){EVERY(ELEMENT, p)}), F); }
#endif

INLINE F N(load_byte_pair)(const byte_pair *p) {
#if defined(X86) && W == 16 && defined(__AVX512BW__)
  return (F)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)p));
#elif defined(X86) && W == 8
  return (F)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)p));
#elif defined(X86) && W == 4
  __m128i bytes = _mm_loadl_epi64((const __m128i *)p);
  return (F)_mm_srai_epi16(_mm_unpacklo_epi8(bytes, bytes), 8);
#else
  return (F)__builtin_convertvector(*(const N(byte_pairs) *)p, N(short_pairs));
#endif
}

INLINE F N(select)(I mask, F a, F b) { return (F)((mask & (I)a) | (~mask & (I)b)); }
INLINE F N(where)(F condition, F a, F b) { return N(select)(condition != 0, a, b); }
INLINE F N(less)(F a, F b) { return (F)((a < b) & (I)N(splat)(1)); }
INLINE F N(less_equal)(F a, F b) { return (F)((a <= b) & (I)N(splat)(1)); }
INLINE F N(equal)(F a, F b) { return (F)((a == b) & (I)N(splat)(1)); }
INLINE F N(skip)(F x, int lanes, float fill) { return N(select)((I){EVERY(PLUS, 0)} < lanes, N(splat)(fill), x); }
INLINE F N(even)(F a, F b) { return SHUFFLE(a, b, EVERY(ALTERNATE, 0)); }
INLINE F N(odd)(F a, F b) { return SHUFFLE(a, b, EVERY(ALTERNATE, 1)); }
#if W > 4
INLINE F N(even_blocks)(F a, F b) { return SHUFFLE(a, b, EVERY(ALTERNATE_BLOCKS, 0)); }
INLINE F N(odd_blocks)(F a, F b) { return SHUFFLE(a, b, EVERY(ALTERNATE_BLOCKS, 4)); }
#endif
INLINE F N(reversed)(F x) { return SHUFFLE(x, x, EVERY(MINUS, W - 1)); }
INLINE F N(neg)(F x) { return -x; }
INLINE F N(abs)(F x) { return (F)((I)x & INT32_MAX); }
INLINE F N(fma)(F sum, F a, F b) { return sum + a * b; }

/* A NaN in the first operand stays a NaN. */
#if defined(X86)
INLINE F N(max)(F a, F b) { return X86(max_ps)(b, a); }
INLINE F N(min)(F a, F b) { return X86(min_ps)(b, a); }
INLINE F N(sqrt)(F x) { return X86(sqrt_ps)(x); }
#elif defined(NEON)
INLINE F N(max)(F a, F b) { return vmaxq_f32(a, b); }
INLINE F N(min)(F a, F b) { return vminq_f32(a, b); }
INLINE F N(sqrt)(F x) { return vsqrtq_f32(x); }
#elif defined(WASM)
INLINE F N(max)(F a, F b) { return (F)wasm_f32x4_pmax((v128_t)a, (v128_t)b); }
INLINE F N(min)(F a, F b) { return (F)wasm_f32x4_pmin((v128_t)a, (v128_t)b); }
INLINE F N(sqrt)(F x) { return (F)wasm_f32x4_sqrt((v128_t)x); }
#else
INLINE F N(max)(F a, F b) { return N(select)(b > a, b, a); }
INLINE F N(min)(F a, F b) { return N(select)(b < a, b, a); }
INLINE F N(sqrt)(F x) {
  for (int lane = 0; lane < W; lane++) x[lane] = sqrtf(x[lane]);
  return x;
}
#endif
INLINE F N(clamp)(F x, float low, float high) { return N(min)(N(max)(x, N(splat)(low)), N(splat)(high)); }

/* To the nearest whole number, ties to even. */
INLINE F N(round)(F x) {
#if defined(X86) && W == 16
  return _mm512_roundscale_ps(x, 8);
#elif defined(X86) && defined(__SSE4_1__)
  return X86(round_ps)(x, 8);
#elif defined(NEON)
  return vrndnq_f32(x);
#elif defined(WASM)
  return (F)wasm_f32x4_nearest((v128_t)x);
#else
  F big = (F)(((I)x & INT32_MIN) | (I)N(splat)(0x1p23f));
  return N(select)(N(abs)(x) < 0x1p23f, x + big - big, x);
#endif
}

/* A store of integers rounds like that. Its values are within the type's range. */
#if defined(X86) && W < 16
INLINE __m128i N(packed)(F x) {
  XI whole = X86(cvtps_epi32)(x);
#if W == 8
  return _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
#else
  return _mm_packs_epi32(whole, whole);
#endif
}
INLINE void N(store_low)(void *p, __m128i x, size_t bytes) { __builtin_memcpy(p, &x, bytes); }
INLINE void N(store_int16_t)(int16_t *p, F x) { N(store_low)(p, N(packed)(x), 2 * W); }
INLINE void N(store_int8_t)(int8_t *p, F x) { N(store_low)(p, _mm_packs_epi16(N(packed)(x), N(packed)(x)), W); }
INLINE void N(store_uint8_t)(uint8_t *p, F x) { N(store_low)(p, _mm_packus_epi16(N(packed)(x), N(packed)(x)), W); }
#else
INLINE I N(whole)(F x) {
#if defined(X86)
  return (I)X86(cvtps_epi32)(x);
#elif defined(NEON)
  return vcvtnq_s32_f32(x);
#else
  return (I)(x + 0x1.8p23f) - (I)N(splat)(0x1.8p23f);
#endif
}
INLINE void N(store_int16_t)(int16_t *p, F x) { *(N(shorts) *)p = __builtin_convertvector(N(whole)(x), N(shorts)); }
INLINE void N(store_int8_t)(int8_t *p, F x) { *(N(bytes) *)p = __builtin_convertvector(N(whole)(x), N(bytes)); }
INLINE void N(store_uint8_t)(uint8_t *p, F x) { N(store_int8_t)((int8_t *)p, x); }
#endif

INLINE F N(floor)(F x) {
  F nearest = N(round)(x);
  return nearest - N(less)(x, nearest);
}

/* Splits e^x into scale * (1 + result), with scale a power of two. Adding 1.5 * 2^23 rounds to a whole number
 * and leaves it in the low bits, here with the exponent's bias. */
INLINE F N(exp_parts)(F x, F *scale) {
  F shifted = x * 1.44269504f + (0x1.8p23f + 127);
  F r = x - (shifted - (0x1.8p23f + 127)) * 0.693147181f;
  *scale = (F)((U)shifted << 23);
  F s = r * r;
  return r + s * ((0.499993774f + r * 0.166667943f) + s * (0.0418751248f + r * 0.0083414682f));
}

/* The lower limit makes the scale exactly zero, which masked attention needs. */
INLINE F N(exp)(F x) {
  F scale, rest = N(exp_parts)(N(clamp)(x, -88, 88.37f), &scale);
  return scale + scale * rest;
}

/* A ratio of polynomials, fitted to a relative error of 2e-7. The last step makes the far ends exactly 1. */
INLINE F N(tanh)(F x) {
  x = N(clamp)(x, -8, 8);
  F s = x * x;
  F above = 1 + s * (0.129303575f + s * (0.00295581065f + s * 1.14751451e-5f));
  F below = 1 + s * (0.462636117f + s * (0.0238357975f + s * (2.3931534e-4f + s * 2.47324261e-7f)));
  return x * above / below;
}

INLINE F N(erf)(F x) {
  x = N(clamp)(x, -4.5f, 4.5f);
  F s = x * x, high = -6.21983836e-4f + s * (8.86045215e-5f + s * (-5.84510584e-6f + s * 1.52854504e-7f));
  return N(tanh)(x * (1.1283793f + s * (0.102768465f + s * (-1.89818423e-4f + s * high))));
}

INLINE F N(log)(F x) {
  U bits = (U)x - 0x3f3504f3; /* the mantissa is taken between the square roots of 1/2 and 2 */
  F mantissa = (F)((bits & 0x7fffff) + 0x3f3504f3), exponent = __builtin_convertvector((I)bits >> 23, F);
  F t = (mantissa - 1) / (mantissa + 1), s = t * t;
  F result = exponent * 0.693147181f + t * (2 + s * (2.f / 3 + s * (2.f / 5 + s * (2.f / 7 + s * (2.f / 9)))));
  result = N(select)(x > 0, result, N(select)(x == 0, N(splat)(-INFINITY), N(splat)(NAN)));
  return N(select)(x == INFINITY, x, result);
}

/* sin(x + phase * pi). Pi is subtracted in parts whose multiples are exact. */
INLINE F N(sine)(F x, float phase) {
  F shifted = (x * 0.318309886f + phase) + 0x1.8p23f, turns = (shifted - 0x1.8p23f) - phase;
  F r = N(clamp)(x - turns * 3.140625f - turns * 9.67502594e-4f - turns * 1.50995799e-7f, -2, 2), s = r * r;
  F tail = -1.f / 6 + s * (1.f / 120 + s * (-1.f / 5040 + s * (1.f / 362880 + s * (-1.f / 39916800))));
  return (F)((U)(r + r * s * tail) ^ (U)shifted << 31);
}
INLINE F N(sin)(F x) { return N(sine)(x, 0); }
INLINE F N(cos)(F x) { return N(sine)(x, 0.5f); }

#if defined(X86) && W < 16
/* Left to itself, GCC makes all of a tile's products before it adds any, and runs out of registers. */
INLINE I N(add_pairs)(I sum, XI a, XI b) {
#if defined(__AVX2__) && !defined(__clang__)
  XI products;
  __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=x"(products) : "x"(a), "x"(b));
  return sum;
#else
  return sum + (I)X86(madd_epi16)(a, b);
#endif
}
#endif

/* 8-bit dot products, as in bwe_kernels.h. The bytes of b are never -128. */
INLINE I N(dots)(I sum, F a, F b) {
#if defined(X86) && W < 16 && defined(__SSSE3__)
  XI pairs = X86(maddubs_epi16)(X86(abs_epi8)((XI)a), X86(sign_epi8)((XI)b, (XI)a));
  return N(add_pairs)(sum, pairs, X86(set1_epi16)(1));
#elif defined(X86) && (W < 16 || defined(__AVX512BW__))
  XI even_a = X86(srai_epi16)(X86(slli_epi16)((XI)a, 8), 8), odd_a = X86(srai_epi16)((XI)a, 8);
  XI even_b = X86(srai_epi16)(X86(slli_epi16)((XI)b, 8), 8), odd_b = X86(srai_epi16)((XI)b, 8);
  return sum + (I)X86(madd_epi16)(even_a, even_b) + (I)X86(madd_epi16)(odd_a, odd_b);
#elif defined(NEON) && defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(sum, (int8x16_t)a, (int8x16_t)b);
#elif defined(NEON)
  int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)a), vget_low_s8((int8x16_t)b));
  return vpadalq_s16(sum, vpaddq_s16(low, vmull_high_s8((int8x16_t)a, (int8x16_t)b)));
#elif defined(WASM)
  v128_t even_a = wasm_i16x8_shr(wasm_i16x8_shl((v128_t)a, 8), 8), odd_a = wasm_i16x8_shr((v128_t)a, 8);
  v128_t even_b = wasm_i16x8_shr(wasm_i16x8_shl((v128_t)b, 8), 8), odd_b = wasm_i16x8_shr((v128_t)b, 8);
  return sum + wasm_i32x4_dot_i16x8(even_a, even_b) + wasm_i32x4_dot_i16x8(odd_a, odd_b);
#else
  for (int lane = 0; lane < W; lane++) sum[lane] = dots_1(sum[lane], a[lane], b[lane]);
  return sum;
#endif
}

INLINE I N(dotu)(I sum, F a, F b) {
#if defined(X86) && defined(__AVX512VNNI__) && defined(__AVX512VL__)
  return (I)X86(dpbusd_epi32)((XI)sum, (XI)a, (XI)b);
#elif defined(X86) && W < 16 && defined(__AVXVNNI__)
  return (I)X86(dpbusd_avx_epi32)((XI)sum, (XI)a, (XI)b);
#else
  /* An unsigned byte is a signed one plus 128. */
  F flip = (F)((U){EVERY(SAME, 0x80808080u)});
  return N(dots)(sum, (F)((U)a ^ (U)flip), b) - N(dots)((I){0}, flip, b);
#endif
}

INLINE I N(dotw)(I sum, F a, F b) {
#if defined(X86) && defined(__AVX512VNNI__) && defined(__AVX512VL__)
  return (I)X86(dpwssd_epi32)((XI)sum, (XI)a, (XI)b);
#elif defined(X86) && W < 16
  return N(add_pairs)(sum, (XI)a, (XI)b);
#elif defined(X86) && defined(__AVX512BW__)
  return sum + (I)X86(madd_epi16)((XI)a, (XI)b);
#elif defined(WASM)
  return sum + wasm_i32x4_dot_i16x8((v128_t)a, (v128_t)b);
#else
  return sum + ((I)((U)a << 16) >> 16) * ((I)((U)b << 16) >> 16) + ((I)a >> 16) * ((I)b >> 16);
#endif
}

#if defined(X86) && defined(__AVX2__) && (W < 16 || defined(__AVX512BW__))
/* The empty statements keep the compiler from reordering the sums, which would take more registers than there are. */
INLINE I N(start_run)(F a, F b) {
  I run = (I)X86(maddubs_epi16)((XI)a, (XI)b);
  __asm__ volatile("" : "+v"(run));
  return run;
}
INLINE I N(dotr)(I run, F a, F b) {
  run = (I)X86(add_epi16)((XI)run, X86(maddubs_epi16)((XI)a, (XI)b));
  __asm__ volatile("" : "+v"(run));
  return run;
}
INLINE I N(end_run)(I sum, I run) { return sum + (I)X86(madd_epi16)((XI)run, X86(set1_epi16)(1)); }
#else
INLINE I N(start_run)(F a, F b) { return N(dotu)((I){0}, a, b); }
INLINE I N(dotr)(I run, F a, F b) { return N(dotu)(run, a, b); }
INLINE I N(end_run)(I sum, I run) { return sum + run; }
#endif

INLINE F N(dot_sum)(I sum) { return __builtin_convertvector(sum, F); }

#undef W
#undef EVERY
#undef F
#undef I
#undef U
#undef N
#undef X86
#undef XI
#undef NEON
#undef WASM
