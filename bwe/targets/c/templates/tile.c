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

INLINE void transpose(const float *const from[4], float *const to[4]) {
  f4 a = load_float_4(from[0]), b = load_float_4(from[1]), c = load_float_4(from[2]), d = load_float_4(from[3]);
  f4 even_ab = even_4(a, b), odd_ab = odd_4(a, b), even_cd = even_4(c, d), odd_cd = odd_4(c, d);
  store_float_4(to[0], even_4(even_ab, even_cd));
  store_float_4(to[1], even_4(odd_ab, odd_cd));
  store_float_4(to[2], odd_4(even_ab, even_cd));
  store_float_4(to[3], odd_4(odd_ab, odd_cd));
}

INLINE void move(float *const *own, float *scratch, ptrdiff_t count, int inwards) {
  ptrdiff_t i = 0;
  for (; i + 4 <= count; i += 4)
    _Pragma("GCC unroll 4") for (int s = 0; s < TILE; s += 4) {
      float *const rows[] = {own[s] + i, own[s + 1] + i, own[s + 2] + i, own[s + 3] + i}, *at = scratch + i * TILE + s;
      float *const columns[] = {at, at + TILE, at + 2 * TILE, at + 3 * TILE};
      transpose((const float *const *)(inwards ? rows : columns), inwards ? columns : rows);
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

/* A processor drops most of a long burst of prefetches. So large blocks of state wait in a queue behind the scratch,
 * and each turn of a product's innermost loop fetches `step` bytes of them. */
typedef struct {
  uintptr_t step, first, count;
  struct {
    uintptr_t at, end;
  } blocks[BLOCKS];
} fetch_queue;

#define QUEUE ((fetch_queue *)(void *)(t + QUEUE_OFFSET))

INLINE void start_queue(fetch_queue *queue, uintptr_t step) { queue->step = step, queue->first = queue->count = 0; }

INLINE void enqueue(fetch_queue *queue, const void *start, uintptr_t bytes) {
  queue->blocks[queue->count].at = (uintptr_t)start;
  queue->blocks[queue->count++].end = (uintptr_t)start + bytes;
}

/* Where a loop of so many turns starts to fetch. An empty queue gives memory that is cached already. */
INLINE uintptr_t dequeue(fetch_queue *queue, uintptr_t turns) {
  if (queue->first == queue->count) return (uintptr_t)queue;
  uintptr_t at = queue->blocks[queue->first].at;
  queue->blocks[queue->first].at += turns * queue->step;
  queue->first += queue->blocks[queue->first].at >= queue->blocks[queue->first].end;
  return at;
}

#define FETCHING_LOOP(index, count)                             \
  uintptr_t ahead = dequeue(queue, count), step = queue->step; \
  _Pragma("GCC unroll 1") for (ptrdiff_t index = 0; index < count; index++, __builtin_prefetch((void *)ahead, 0, 2), ahead += step)
