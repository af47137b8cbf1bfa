/* A hop of each audio signal, which lies behind the kernels' memory. */
typedef struct {
  uint32_t filled;
  float @hop_members@;
} hop_buffers;

INLINE hop_buffers *buffers_of(@prefix@ *stream) { return (void *)((unsigned char *)stream + @buffers_start@); }

INLINE void from_int16(const int16_t *from, float *to, size_t count) {
  for (size_t i = 0; i < count; i++) to[i] = (float)from[i] * 0x1p-15f;
}

INLINE void to_int16(const float *from, int16_t *to, size_t count) {
  for (size_t i = 0; i < count; i++)
    to[i] = (int16_t)(isnan(from[i]) ? 0 : round_1(min_1(max_1(from[i] * 0x1p15f, INT16_MIN), INT16_MAX)));
}

void @prefix@_step_int16(@prefix@ *stream, @int16_parameters@) {
  hop_buffers *hop = buffers_of(stream);
  @int16_step@
}
