/* The same with 16-bit audio, whose full scale is 32768. The output is rounded, and saturates. */
void @prefix@_step_int16(@prefix@ *stream, @int16_parameters@);
