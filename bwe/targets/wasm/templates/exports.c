/* What the ES module calls. An instance of the WebAssembly module is one stream. */
#include <string.h>

#include "bwe_kernels.h"
#include "programs.h"

#define EXPORT(name) __attribute__((export_name(#name))) name

extern const unsigned char packed_weights[];
__attribute__((aligned(@alignment@))) float @prefix@_weights[WEIGHT_BYTES / 4 + 1];
static unsigned char memory[MODEL_BYTES];
static model *stream;

static void unpack_weights(void) {
  enum { LINE = @alignment@ / 4 };
  const unsigned char *from = packed_weights;
  for (float *to = @prefix@_weights; to < @prefix@_weights + WEIGHT_BYTES / 4; to += LINE) {
    int is_narrow = *from++;
    if (is_narrow)
      for (int i = 0; i < LINE; i++) to[i] = widen((uint16_t)(from[2 * i] | from[2 * i + 1] << 8));
    else
      memcpy(to, from, 4 * LINE);
    from += is_narrow ? 2 * LINE : 4 * LINE;
  }
}

void EXPORT(@prefix@_start)(void) {
  unpack_weights();
  stream = model_create(memory, sizeof memory);
}

void *EXPORT(signal_address)(int index) { return signals[index].data; }
void EXPORT(reset)(void) { @prefix@_reset(stream); }
void EXPORT(step)(void) { model_step(stream); }

#ifdef @PREFIX@_PROCESS_DELAY
/* Blocks pass through the step's own buffers, so `count` is at most a hop. */
size_t EXPORT(process)(size_t count) { return @prefix@_process(stream, @arguments@, count); }
#endif
