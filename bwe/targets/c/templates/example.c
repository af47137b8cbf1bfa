/* Streams raw files through the model, a hop at a time: one file for each input, then one for each output.
 * The output is aligned with the input, and as long. Audio is 32-bit float, as from `ffmpeg -f f32le`. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "programs.h"

static unsigned char memory[MODEL_BYTES];

static void fail(const char *path) {
  perror(path);
  exit(1);
}

/* Fills an input, with zeros once its file has ended, and returns the elements that were read. */
static size_t read_hop(int i, FILE *file, const char *path) {
  if (signals[i].has_time) memset(signals[i].data, 0, signals[i].size * signals[i].element_bytes);
  size_t count = fread(signals[i].data, signals[i].element_bytes, signals[i].size, file);
  if (ferror(file)) fail(path);
  return signals[i].has_time ? count : 0;
}

int main(int argc, char **argv) {
  if (argc != 1 + SIGNALS) {
    fprintf(stderr, "usage: %s, then %d raw input file(s), then %d new output file(s)\n", argv[0], INPUTS, SIGNALS - INPUTS);
    return 2;
  }
  char **paths = argv + 1;
  FILE *files[SIGNALS];
  for (int i = 0; i < SIGNALS; i++)
    if (!(files[i] = fopen(paths[i], i < INPUTS ? "rb" : "wbx"))) fail(paths[i]);
  int clock = 0; /* the input whose length decides the outputs' */
  while (clock < INPUTS - 1 && !signals[clock].has_time) clock++;

  model *stream = model_create(memory, sizeof memory);
  uint64_t length = 0;
  for (uint64_t hop = 0, unfinished = 1; unfinished; hop++) {
    for (int i = 0; i < INPUTS; i++) {
      size_t count = read_hop(i, files[i], paths[i]);
      if (i == clock) length += count;
    }
    model_step(stream);
    unfinished = 0;
    for (int i = INPUTS; i < SIGNALS; i++) {
      /* Of all that this output produces, the file gets the elements from `delay` to `end`. */
      uint64_t size = signals[i].size, delay = signals[i].delay, start = hop * size;
      uint64_t end = delay + (length * size + signals[clock].size - 1) / signals[clock].size;
      uint64_t from = start > delay ? start : delay, to = start + size < end ? start + size : end;
      if (from < to) {
        const char *first = (const char *)signals[i].data + (from - start) * signals[i].element_bytes;
        if (fwrite(first, signals[i].element_bytes, (size_t)(to - from), files[i]) != to - from) fail(paths[i]);
      }
      unfinished |= start + size <= end;
    }
  }
  for (int i = 0; i < SIGNALS; i++)
    if (fclose(files[i])) fail(paths[i]);
  return 0;
}
