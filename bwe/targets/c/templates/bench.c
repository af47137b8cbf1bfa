/* Times single hops on noise, flat out and paced at the real hop rate, and prints bwe-bench's JSON.
 * Exit status: 0 done, 1 failed, 2 usage, 3 latency budget missed. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <time.h>

#include "programs.h"

#define WARM_UP_HOPS 100
#define ROUNDS 20
#define MOST_HOPS 1000000

static unsigned char memory[MODEL_BYTES];
static double times_ms[MOST_HOPS];

static double now_ms(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

static void sleep_until(double moment_ms) {
  for (double left_ms; (left_ms = moment_ms - now_ms()) > 0;)
    nanosleep(&(struct timespec){(time_t)(left_ms / 1e3), (long)(fmod(left_ms, 1e3) * 1e6)}, NULL);
}

static void fill_with_noise(void) {
  for (int i = 0; i < INPUTS; i++)
    for (size_t at = 0; signals[i].is_float && at < signals[i].size; at++)
      ((float *)signals[i].data)[at] = (float)(0.2 * rand() / RAND_MAX - 0.1);
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double percentile_ms(int hops, double percent) { return times_ms[(int)ceil(hops * percent / 100) - 1]; }

/* Prints a field whose value is unknown unless it is positive. */
static void print_optional(const char *name, double value) {
  if (value > 0)
    printf("\"%s\": %.6g", name, value);
  else
    printf("\"%s\": null", name);
}

/* Runs for `seconds`, starting a hop every `period_ms`, prints the statistics, and returns the 99th percentile. */
static double measure(const char *name, double seconds, double period_ms, double budget_ms) {
  model *stream = model_create(memory, sizeof memory);
  for (int hop = 0; hop < WARM_UP_HOPS; hop++) {
    fill_with_noise();
    model_step(stream);
  }
  int hops = 0, misses = 0, late = 0;
  double total_ms = 0, began_ms = now_ms();
  do {
    sleep_until(began_ms + (hops + 1) * period_ms);
    fill_with_noise();
    double start_ms = now_ms();
    model_step(stream);
    double took_ms = times_ms[hops++] = now_ms() - start_ms;
    total_ms += took_ms;
    misses += budget_ms > 0 && took_ms > budget_ms;
    late += start_ms + took_ms > began_ms + (hops + 1) * period_ms;
  } while (hops < MOST_HOPS && now_ms() - began_ms < seconds * 1e3);

  double best_ms = INFINITY; /* the lowest median of any round: other work on a machine only ever adds time */
  for (int first = 0, count = (hops + ROUNDS - 1) / ROUNDS; first + count <= hops; first += count) {
    qsort(times_ms + first, (size_t)count, sizeof *times_ms, ascending);
    best_ms = fmin(best_ms, times_ms[first + (count - 1) / 2]);
  }
  qsort(times_ms, (size_t)hops, sizeof *times_ms, ascending);
  printf(",\n  \"%s\": {\"hops\": %d, \"p50_ms\": %.6g, \"p99_ms\": %.6g, \"p999_ms\": %.6g, \"max_ms\": %.6g, ", name,
         hops, percentile_ms(hops, 50), percentile_ms(hops, 99), percentile_ms(hops, 99.9), times_ms[hops - 1]);
  print_optional("budget_ms", budget_ms);
  printf(", \"misses\": %d, ", misses);
  print_optional("real_time_factor", HOP_MS > 0 ? total_ms / (hops * HOP_MS) : 0);
  if (period_ms > 0)
    printf(", \"missed_deadlines\": %d}", late);
  else
    printf(", \"best_p50_ms\": %.6g}", best_ms);
  return percentile_ms(hops, 99);
}

int main(int argc, char **argv) {
  double seconds = 3, limit_ms = 0;
  for (int i = 1; i < argc; i += 2) {
    double *option = !strcmp(argv[i], "--seconds") ? &seconds : !strcmp(argv[i], "--budget-ms") ? &limit_ms : NULL;
    char *end = NULL;
    if (!option || i + 1 == argc || !((*option = strtod(argv[i + 1], &end)) > 0) || *end || isinf(*option)) {
      fprintf(stderr, "usage: %s [--seconds OF_EACH_RUN] [--budget-ms LIMIT_FOR_P99]\n", argv[0]);
      return 2;
    }
  }
  double budget_ms = limit_ms > 0 ? limit_ms : HOP_MS;
  printf("{\n  \"version\": 1, \"model\": \"" MODEL "\", \"backend\": \"c\", \"precision\": \"" PRECISION "\",\n  ");
  struct utsname host;
  printf("\"streams\": %d, \"machine\": \"%s\", ", STREAMS, uname(&host) < 0 ? "unknown" : host.machine);
  print_optional("hop_ms", HOP_MS);
  printf(", \"delay_ms\": %.6g, \"memory_mb\": %.6g", DELAY_MS, ((double)MODEL_BYTES + WEIGHT_BYTES) / 1e6);
  double p99_ms = measure("flat_out", seconds, 0, budget_ms);
  if (HOP_MS > 0)
    p99_ms = fmax(p99_ms, measure("paced", seconds, HOP_MS, budget_ms));
  else
    printf(",\n  \"paced\": null");
  if (puts("\n}") < 0 || fflush(stdout)) return 1;
  if (limit_ms > 0 && p99_ms > limit_ms) {
    fprintf(stderr, "%s: p99 is %.4g ms, over the budget of %.4g ms\n", argv[0], p99_ms, limit_ms);
    return 3;
  }
  return 0;
}
