#include "@prefix@.h"

#include <string.h>

@kernels@
extern const unsigned char @prefix@_weights[];

@prefix@ *@prefix@_create(void *memory, size_t bytes) {
  if (!memory || bytes < @PREFIX@_BYTES) return NULL;
  void *aligned = (unsigned char *)memory + -(uintptr_t)memory % @alignment@;
  @prefix@_reset(aligned);
  return aligned;
}

void @prefix@_reset(@prefix@ *stream) {
  memset(stream, 0, @state_bytes@);
  memset((unsigned char *)stream + @buffers_start@, 0, @buffers_bytes@);
}

void @prefix@_step(@prefix@ *stream, @parameters@) {
  void *const signals[] = {@pointers@};
  run_hop(@prefix@_weights, (unsigned char *)stream, signals);
}
@int16_c@@process_c@