#include "@prefix@_batch.h"

@tile_kernels@
extern const unsigned char @prefix@_batch_weights[];

void @prefix@_step_batch(void *scratch, @prefix@ *const *streams, size_t count, @parameters@) {
  unsigned char *aligned = (unsigned char *)scratch + -(uintptr_t)scratch % @alignment@;
  void *waiting[TILE * POINTERS], **end = waiting;
  for (size_t slot = 0; slot < count; slot++) {
    if (!streams[slot]) continue;
    void *const pointers[POINTERS] = {streams[slot], @rows@};
    for (int i = 0; i < POINTERS; i++) *end++ = pointers[i];
    if (end == waiting + TILE * POINTERS) {
      run_tile(@prefix@_batch_weights, aligned, waiting);
      end = waiting;
    }
  }
  for (void **left = waiting; left < end; left += POINTERS) @prefix@_step(@left@);
}
