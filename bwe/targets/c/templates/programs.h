/* This model's names and buffers, for example.c and bench.c, which are the same for every model. */
#include "@prefix@.h"

#define MODEL "@name@"
#define PRECISION "@precision@"
#define STREAMS @streams@
#define MODEL_BYTES @PREFIX@_BYTES
#define WEIGHT_BYTES @weight_bytes@
#define HOP_MS @hop_ms@ /* 0 if the model records no rate */
#define DELAY_MS @delay_ms@
#define INPUTS @inputs@
#define SIGNALS @signals@

typedef @prefix@ model;
#define model_create @prefix@_create
#define model_step(stream) @prefix@_step(stream, @arguments@)

@buffers@

/* The inputs, then the outputs. `delay` is in elements, and 0 unless time is the outermost axis. */
static const struct {
  void *data;
  size_t size, element_bytes, delay;
  int is_float, has_time;
} signals[SIGNALS] = {
@table@
};
