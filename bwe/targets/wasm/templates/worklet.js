// The audio thread's half of `node()` in @prefix@.js.
import { Stream, info } from "./@prefix@.js";

class Processor extends AudioWorkletProcessor {
  static parameterDescriptors = info.audio.controls.map(({ name, min, max }) => ({
    name,
    minValue: min,
    maxValue: max,
    defaultValue: Math.min(Math.max(0, min), max),
    automationRate: "k-rate",
  }));

  #streams;
  #open = true;

  constructor({ outputChannelCount: [length], processorOptions: { bytes } }) {
    super();
    const module = new WebAssembly.Module(bytes);
    this.#streams = Array.from({ length }, () => new Stream(new WebAssembly.Instance(module)));
    this.port.onmessage = () => (this.#open = false);
  }

  process(inputs, outputs, parameters) {
    for (let channel = 0; channel < this.#streams.length; channel++) {
      const stream = this.#streams[channel], output = outputs[0][channel];
      for (const { name } of info.audio.controls) stream.inputs[name][0] = parameters[name][0];
      // An input that has ended has no channels. Silence takes its place, so that the delayed end is heard.
      stream.process(inputs[0][channel] ?? output.fill(0), output);
    }
    return this.#open;
  }
}

registerProcessor("@prefix@", Processor);
