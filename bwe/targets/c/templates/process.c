#define INPUT_HOP @input_hop@
#define OUTPUT_HOP @output_hop@
#define LAG @lag@

INLINE float control(const float *value, float low, float high) {
  return min_1(max_1(value && !isnan(*value) ? *value : 0, low), high);
}

/* One NaN from a host would stay in the state for good, and subnormal numbers are slow in WebAssembly. */
INLINE void from_float(const float *from, float *to, size_t count) {
  for (size_t i = 0; i < count; i++) to[i] = abs_1(from[i]) >= 0x1p-100f && abs_1(from[i]) <= @peak@ ? from[i] : 0;
}

/* How much of the last step's output has been given by the time that `filled` samples wait for the next. */
INLINE size_t given(uint32_t filled) { return OUTPUT_HOP - LAG + (size_t)((uint64_t)filled * OUTPUT_HOP / INPUT_HOP); }

/* Writes `count` samples at `start` in the output, and returns the next start. */
INLINE size_t give(const float *samples, size_t count, void *output, size_t start, int is_int16) {
  if (is_int16)
    to_int16(samples, (int16_t *)output + start, count);
  else
    memcpy((float *)output + start, samples, count * sizeof *samples);
  return start + count;
}

INLINE size_t process(@prefix@ *stream, @any_parameters@, size_t count, int is_int16) {
  hop_buffers *hop = buffers_of(stream);
  size_t written = 0;
  for (size_t read = 0, taken; read < count; read += taken) {
    taken = count - read < INPUT_HOP - hop->filled ? count - read : INPUT_HOP - hop->filled;
    if (is_int16)
      from_int16((const int16_t *)@audio@ + read, hop->@audio@ + hop->filled, taken);
    else
      from_float((const float *)@audio@ + read, hop->@audio@ + hop->filled, taken);
    size_t first = given(hop->filled);
    hop->filled += (uint32_t)taken;
    if (hop->filled == INPUT_HOP) {
      written = give(hop->output + first, OUTPUT_HOP - first, output, written, is_int16);
      @prefix@_step(stream, @process_arguments@);
      first = hop->filled = 0;
    }
    written = give(hop->output + first, given(hop->filled) - first, output, written, is_int16);
  }
  return written;
}

size_t @prefix@_process(@prefix@ *stream, @parameters@, size_t count) {
  return process(stream, @arguments@, count, 0);
}

size_t @prefix@_process_int16(@prefix@ *stream, @int16_parameters@, size_t count) {
  return process(stream, @arguments@, count, 1);
}
