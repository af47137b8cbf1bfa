/* Names one stream's memory and signals as a single hop does. */
#define STREAM(s)                                 \
  unsigned char *m = streams[(s) * POINTERS];     \
  void *const *io = streams + (s) * POINTERS + 1; \
  (void)m, (void)io

/* Copies between the streams' own memory and scratch in which word i of stream s is at i * TILE + s. */
#define MOVE(direction, address, scratch, count) \
  do {                                           \
    float *own[TILE];                            \
    LOOP (s, TILE) {                             \
      STREAM(s);                                 \
      own[s] = address;                          \
    }                                            \
    direction(own, scratch, count);              \
  } while (0)

/* Four vectors, transposed in each block of four lanes. */
#define TRANSPOSE(W, v)                                             \
  do {                                                              \
    f##W even01 = even_##W(v[0], v[1]), odd01 = odd_##W(v[0], v[1]); \
    f##W even23 = even_##W(v[2], v[3]), odd23 = odd_##W(v[2], v[3]); \
    v[0] = even_##W(even01, even23), v[1] = even_##W(odd01, odd23); \
    v[2] = odd_##W(even01, even23), v[3] = odd_##W(odd01, odd23);   \
  } while (0)
#define UNROLLED(index, count) _Pragma("GCC unroll 4") for (int index = 0; index < count; index++)

/* Four words of eight streams. With AVX2, a vector's halves belong to streams that are four apart. */
INLINE void move_block(float *const own[8], ptrdiff_t i, float *scratch, int inwards) {
#if BWE_LANES >= 8 && defined(__AVX2__)
  f8 v[4];
  UNROLLED (n, 4) {
    if (inwards) v[n] = _mm256_set_m128(load_float_4(own[n + 4] + i), load_float_4(own[n] + i));
    else v[n] = load_float_8(scratch + n * TILE);
  }
  TRANSPOSE(8, v);
  UNROLLED (n, 4) {
    if (inwards) store_float_8(scratch + n * TILE, v[n]);
    else {
      store_float_4(own[n] + i, _mm256_castps256_ps128(v[n]));
      store_float_4(own[n + 4] + i, _mm256_extractf128_ps(v[n], 1));
    }
  }
#else
  UNROLLED (half, 2) {
    f4 v[4];
    UNROLLED (n, 4) v[n] = load_float_4(inwards ? own[4 * half + n] + i : scratch + n * TILE + 4 * half);
    TRANSPOSE(4, v);
    UNROLLED (n, 4) store_float_4(inwards ? scratch + n * TILE + 4 * half : own[4 * half + n] + i, v[n]);
  }
#endif
}

INLINE void move(float *const *own, float *scratch, ptrdiff_t count, int inwards) {
  ptrdiff_t i = count / 4 * 4;
  LOOP (group, TILE / 8) {
    float *const *s = own + 8 * group, *const eight[8] = {s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7]};
    LOOP (block, count / 4) move_block(eight, 4 * block, scratch + 4 * block * TILE + 8 * group, inwards);
  }
  for (; i < count; i++)
    for (int s = 0; s < TILE; s++) {
      float *at = scratch + i * TILE + s;
      __builtin_memmove(inwards ? at : own[s] + i, inwards ? own[s] + i : at, sizeof *at);
    }
}

__attribute__((unused)) KERNEL interleave(float *const *own, float *scratch, ptrdiff_t count) {
  move(own, scratch, count, 1);
}

__attribute__((unused)) KERNEL deinterleave(float *const *own, float *scratch, ptrdiff_t count) {
  move(own, scratch, count, 0);
}

/* Takes interleaved codes to interleaved groups of four bytes, eight streams at a time. */
typedef int16_t eight_shorts __attribute__((vector_size(16), may_alias));
typedef int8_t sixteen_bytes __attribute__((vector_size(16)));
#ifdef __clang__
#define PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define PICK(a, b, ...) __builtin_shuffle(a, b, (__typeof__(a)){__VA_ARGS__})
#endif

INLINE void zip_shorts(eight_shorts a, eight_shorts b, float *quads) {
  store_float_4(quads, (f4)PICK(a, b, 0, 8, 1, 9, 2, 10, 3, 11));
  store_float_4(quads + 4, (f4)PICK(a, b, 4, 12, 5, 13, 6, 14, 7, 15));
}

INLINE eight_shorts zip_bytes(const int8_t *codes) {
  sixteen_bytes a = {0}, b = {0};
  __builtin_memmove(&a, codes, 8);
  __builtin_memmove(&b, codes + TILE, 8);
  return (eight_shorts)PICK(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
}

__attribute__((unused)) KERNEL pack_16(const int16_t *codes, float *quads, ptrdiff_t count) {
  for (; count; count--, codes += 2 * TILE, quads += TILE)
    for (int s = 0; s < TILE; s += 8)
      zip_shorts(*(const eight_shorts *)(codes + s), *(const eight_shorts *)(codes + TILE + s), quads + s);
}

__attribute__((unused)) KERNEL pack_8(const int8_t *codes, float *quads, ptrdiff_t count) {
  for (; count; count--, codes += 4 * TILE, quads += TILE)
    for (int s = 0; s < TILE; s += 8) zip_shorts(zip_bytes(codes + s), zip_bytes(codes + 2 * TILE + s), quads + s);
}

/* While one stream's kernel runs, the next stream's part of the same state is on its way to the cache. */
#define FETCH_FOR_NEXT_STREAM(address, bytes) \
  do {                                        \
    m = streams[(s + 1) % TILE * POINTERS];   \
    fetch(address, bytes);                    \
    m = streams[s * POINTERS];                \
  } while (0)

INLINE void fetch(const void *start, ptrdiff_t bytes) {
  LOOP (line, (bytes + 63) / 64) prefetch(start, (uintptr_t)line * 64);
}

/* A processor drops most of a long burst of prefetches. So blocks of state wait in a queue behind the scratch, and
 * each turn of a product's innermost loop fetches a few steps of them. The last block is cached, and has no end. */
typedef struct {
  uintptr_t at, end, step;
} fetch_block;

typedef struct {
  fetch_block now, *next, blocks[];
} fetch_queue;

#define QUEUE ((fetch_queue *)(void *)(t + QUEUE_OFFSET))

INLINE void enqueue(fetch_block *block, const void *start, uintptr_t bytes, uintptr_t step) {
  *block = (fetch_block){(uintptr_t)start / 64 * 64, (uintptr_t)start + bytes, step};
}

INLINE void start_queue(fetch_queue *queue, ptrdiff_t count) {
  queue->blocks[count] = (fetch_block){(uintptr_t)queue, UINTPTR_MAX, 0};
  queue->now = queue->blocks[0];
  queue->next = queue->blocks + 1;
}

INLINE void fetch_steps(fetch_queue *queue, int steps) {
  uintptr_t at = queue->now.at;
  _Pragma("GCC unroll 16") for (int i = 0; i < steps; i++, at += queue->now.step) __builtin_prefetch((void *)at, 0, 2);
  queue->now.at = at;
  if (at >= queue->now.end) queue->now = *queue->next++;
}

#define FETCHING_LOOP(steps, index, count) \
  _Pragma("GCC unroll 1") for (ptrdiff_t index = 0; index < count; index++, fetch_steps(queue, steps))
