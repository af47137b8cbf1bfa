/* Names one stream's memory and signals as a single hop does. */
#define STREAM(s)                               \
  unsigned char *m = streams[s * POINTERS];     \
  void *const *io = streams + s * POINTERS + 1; \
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
  for (int s = 0; s < TILE; s += 4) {
    float *a = own[s], *b = own[s + 1], *c = own[s + 2], *d = own[s + 3], *at = scratch + s;
    ptrdiff_t i = 0;
    for (; i + 4 <= count; i += 4, at += 4 * TILE) {
      float *const rows[] = {a + i, b + i, c + i, d + i};
      float *const columns[] = {at, at + TILE, at + 2 * TILE, at + 3 * TILE};
      transpose((const float *const *)(inwards ? rows : columns), inwards ? columns : rows);
    }
    for (; i < count; i++, at += TILE)
      for (int lane = 0; lane < 4; lane++)
        __builtin_memmove(inwards ? at + lane : own[s + lane] + i, inwards ? own[s + lane] + i : at + lane, sizeof *at);
  }
}

__attribute__((unused)) KERNEL interleave(float *const *own, float *scratch, ptrdiff_t count) {
  move(own, scratch, count, 1);
}

__attribute__((unused)) KERNEL deinterleave(float *const *own, float *scratch, ptrdiff_t count) {
  move(own, scratch, count, 0);
}
