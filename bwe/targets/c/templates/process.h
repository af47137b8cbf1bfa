/* The delay of `process`, in samples of the output: that of a step, plus the wait for a whole hop. */
#define @PREFIX@_PROCESS_DELAY @process_delay@

/* The most samples that `process` writes when it is given `count`. */
#define @PREFIX@_PROCESS_SIZE(count) ((size_t)(((uint64_t)(count) * @output_hop@ + @input_hop@ - 1) / @input_hop@))

/* Takes a block of any length, and returns the samples written. Since the last reset, their total is that of the
 * input times the ratio of the rates, rounded down. At equal rates, the output may be the input's buffer.
 * A sample that is not finite, or is beyond @peak@, counts as 0. A control is held to its range, and NULL means 0.
 * Between two resets, use either these calls or the steps. */
size_t @prefix@_process(@prefix@ *stream, @parameters@, size_t count);
size_t @prefix@_process_int16(@prefix@ *stream, @int16_parameters@, size_t count);
