/* The model @name@ (@precision@), one hop at a time. Streams share the weights, and nothing uses the heap. */
#ifndef @PREFIX@_H
#define @PREFIX@_H

#include <stddef.h>
#include <stdint.h>

/* For each signal: SIZE is the elements in a call; HOP and DELAY count steps of its time axis; RATE is in Hz, or 0.
 * Audio is in [-1, 1]. To align an output with the input, drop its first DELAY steps, and feed zeros at the end. */
@constants@

/* Identifies the trained weights, or is empty. An encoder and its decoder work together only if theirs are equal. */
#define @PREFIX@_WEIGHTS "@weights@"

/* The memory that one stream needs, at any alignment. */
#define @PREFIX@_BYTES @bytes@

#ifdef __cplusplus
extern "C" {
#endif

typedef struct @prefix@ @prefix@;

/* Starts a stream in `memory`, which stays the caller's; there is nothing to destroy.
 * Returns NULL if `memory` is NULL or `bytes` is less than @PREFIX@_BYTES. */
@prefix@ *@prefix@_create(void *memory, size_t bytes);

/* Returns a stream to its start. */
void @prefix@_reset(@prefix@ *stream);

/* Advances one hop. The buffers must not overlap, and inputs must be finite: a NaN can stay in the state until a reset.
 * Use a stream from one thread at a time. The floating-point flags are as they were on return. */
void @prefix@_step(@prefix@ *stream, @parameters@);
@int16_h@@process_h@
#ifdef __cplusplus
}
#endif

#endif
