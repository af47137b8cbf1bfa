/* Many streams of the model @name@ in one call, which is faster than stepping each. */
#ifndef @PREFIX@_BATCH_H
#define @PREFIX@_BATCH_H

#include "@prefix@.h"

/* Active streams advance this many at a time, and those left over one by one. */
#define @PREFIX@_BATCH_TILE @tile_streams@

/* The scratch memory that a call needs, at any alignment and for any number of streams. */
#define @PREFIX@_BATCH_BYTES @tile_bytes@

#ifdef __cplusplus
extern "C" {
#endif

/* Advances `count` different streams by one hop each. Every signal has `count` rows of its SIZE, one for each stream.
 * A stream that is NULL is idle, and its rows are neither read nor written. `scratch` holds nothing between calls.
 * The rules of @prefix@_step apply, and a stream may take any of its hops there instead. */
void @prefix@_step_batch(void *scratch, @prefix@ *const *streams, size_t count, @parameters@);

#ifdef __cplusplus
}
#endif

#endif
