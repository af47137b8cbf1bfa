/* A mono LADSPA 1.1 plugin around `process`. It declares the little that it needs of that interface, so that
 * building it takes no SDK. */
#include <stdio.h>
#include <stdlib.h>

@includes@

enum { INPUT = 1, OUTPUT = 2, CONTROL = 4, AUDIO = 8 }; /* kinds of port */
enum { BOUNDED = 3, DEFAULT_0 = 0x200 };                /* hints */
enum { HARD_REAL_TIME = 4 };

typedef struct {
  int hints;
  float low, high;
} port_range;

typedef struct descriptor {
  unsigned long id;
  const char *label;
  int properties;
  const char *name, *maker, *copyright;
  unsigned long port_count;
  const int *port_kinds;
  const char *const *port_names;
  const port_range *port_ranges;
  void *unused;
  void *(*instantiate)(const struct descriptor *, unsigned long rate);
  void (*connect)(void *, unsigned long port, float *data);
  void (*activate)(void *);
  void (*run)(void *, unsigned long count);
  void (*run_adding)(void *, unsigned long count);
  void (*set_adding_gain)(void *, float gain);
  void (*deactivate)(void *);
  void (*cleanup)(void *);
} descriptor;

/* Hosts know the port that reports a delay by its name. */
#define PORTS(EACH) @ports@ EACH("latency", OUTPUT | CONTROL, 0, 0, 0)
#define NAME(name, kind, hints, low, high) name,
#define KIND(name, kind, hints, low, high) kind,
#define RANGE(name, kind, hints, low, high) {hints, low, high},
static const char *const port_names[] = {PORTS(NAME)};
static const int port_kinds[] = {PORTS(KIND)};
static const port_range port_ranges[] = {PORTS(RANGE)};
enum { LATENCY = @signals@, PORT_COUNT };

/* The model, compiled once for each rate. */
#define VARIANTS(EACH) @variants@
#define ADAPT(prefix, PREFIX, ...)                                                              \
  static void *start_##prefix(void *memory) { return prefix##_create(memory, PREFIX##_BYTES); } \
  static void run_##prefix(void *stream, float *const *ports, size_t count) { prefix##_process(stream, __VA_ARGS__, count); }
#define LIST(prefix, PREFIX, ...) {PREFIX##_OUTPUT_RATE, PREFIX##_PROCESS_DELAY, PREFIX##_BYTES, start_##prefix, run_##prefix},
VARIANTS(ADAPT)
static const struct variant {
  unsigned long rate;
  float delay;
  size_t bytes;
  void *(*start)(void *memory);
  void (*run)(void *stream, float *const *ports, size_t count);
} variants[] = {VARIANTS(LIST)};

typedef struct {
  const struct variant *variant;
  float *ports[PORT_COUNT];
  void *stream;
  unsigned char memory[];
} instance;

static void report_latency(instance *self) {
  if (self->ports[LATENCY]) *self->ports[LATENCY] = self->variant->delay;
}

static void activate(void *handle) {
  instance *self = handle;
  self->stream = self->variant->start(self->memory);
  report_latency(self);
}

static void *instantiate(const descriptor *plugin, unsigned long rate) {
  for (size_t i = 0; i < sizeof variants / sizeof *variants; i++)
    if (variants[i].rate == rate) {
      instance *self = calloc(1, sizeof *self + variants[i].bytes);
      if (self) self->variant = &variants[i], activate(self);
      return self;
    }
  fprintf(stderr, "%s runs at @rates@ Hz, and not at %lu; resample the audio first\n", plugin->label, rate);
  return NULL;
}

static void connect_port(void *handle, unsigned long port, float *data) {
  if (port < PORT_COUNT) ((instance *)handle)->ports[port] = data;
}

static void run(void *handle, unsigned long count) {
  instance *self = handle;
  self->variant->run(self->stream, self->ports, count);
  report_latency(self);
}

__attribute__((visibility("default"))) const descriptor *ladspa_descriptor(unsigned long index) {
  static const descriptor plugin = {
      .id = @id@,
      .label = "@prefix@",
      .properties = HARD_REAL_TIME,
      .name = "Speech bandwidth extension (@name@)",
      .maker = "bwe-edge",
      .copyright = "That of the model and of bwe-edge",
      .port_count = PORT_COUNT,
      .port_kinds = port_kinds,
      .port_names = port_names,
      .port_ranges = port_ranges,
      .instantiate = instantiate,
      .connect = connect_port,
      .activate = activate,
      .run = run,
      .cleanup = free,
  };
  return index ? NULL : &plugin;
}
