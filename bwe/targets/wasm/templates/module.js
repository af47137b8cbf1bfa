// The model @name@ as WebAssembly with SIMD, for browsers and Node.js.

/** The signals of a step, and `audio`, which is null unless the model takes one channel of audio to another. */
export const info = @info@;

const ARRAYS = {
  float32: Float32Array, float64: Float64Array, float16: Uint16Array, bool: Uint8Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
};

/** One caller's state. `inputs` and `outputs` hold a typed array for each signal, by its name. */
export class Stream {
  #wasm;
  #block;
  #result;

  constructor(instance) {
    const wasm = (this.#wasm = instance.exports);
    wasm.@prefix@_start();
    let index = 0;
    const view = ({ name, type, size }) => [name, new ARRAYS[type](wasm.memory.buffer, wasm.signal_address(index++), size)];
    this.inputs = Object.fromEntries(info.inputs.map(view));
    this.outputs = Object.fromEntries(info.outputs.map(view));
    this.#block = this.inputs[info.audio?.input];
    this.#result = this.outputs[info.outputs[0].name];
  }

  /** Advances one hop, from `inputs` to `outputs`. Between two resets, use either this or `process`. */
  step() {
    this.#wasm.step();
  }

  /**
   * Takes a Float32Array of any length, and returns the audio that is due, `info.audio.delaySamples` late.
   * Given an `output` of just the right length, as at equal rates, it fills that and allocates nothing.
   */
  process(input, output) {
    if (!info.audio) throw new TypeError(`${info.name} is not a model from audio to audio; use step()`);
    if (!(input instanceof Float32Array)) throw new TypeError("the input must be a Float32Array");
    const block = this.#block, result = this.#result;
    const most = Math.ceil((input.length * result.length) / block.length);
    output ??= new Float32Array(most);
    if (output.length < most) throw new RangeError(`the output holds ${output.length} samples, and needs ${most}`);
    let written = 0;
    for (let read = 0; read < input.length; read += block.length) {
      const count = Math.min(block.length, input.length - read);
      for (let i = 0; i < count; i++) block[i] = input[read + i];
      const made = this.#wasm.process(count);
      for (let i = 0; i < made; i++) output[written + i] = result[i];
      written += made;
    }
    return written === output.length ? output : output.subarray(0, written);
  }

  /** Returns the stream to its start. Controls keep their values. */
  reset() {
    this.#wasm.reset();
  }
}

class Model {
  #bytes;
  #module;

  constructor(bytes, module) {
    this.#bytes = bytes;
    this.#module = module;
  }

  async stream() {
    return new Stream(await WebAssembly.instantiate(this.#module));
  }

  /** An AudioWorkletNode, with an AudioParam for each control. Its `close()` lets the browser free it. */
  async node(context, { channels = 1 } = {}) {
    const { inputRate, outputRate } = info.audio ?? {};
    if (!inputRate || inputRate !== outputRate)
      throw new TypeError(`a worklet needs audio in and out at one rate; export ${info.name} with --input-rate and --output-rate`);
    if (context.sampleRate !== inputRate)
      throw new RangeError(`${info.name} runs at ${inputRate} Hz, not ${context.sampleRate}; use new AudioContext({ sampleRate: ${inputRate} })`);
    await context.audioWorklet.addModule(new URL("@prefix@.worklet.js", import.meta.url));
    const node = new AudioWorkletNode(context, "@prefix@", {
      channelCount: channels,
      channelCountMode: "explicit",
      outputChannelCount: [channels],
      processorOptions: { bytes: this.#bytes },
    });
    return Object.assign(node, { close: () => node.port.postMessage("close") });
  }
}

/** Compiles the model. `source` is the .wasm file's bytes, or its URL if it does not lie beside this file. */
export async function load(source = new URL("@prefix@.wasm", import.meta.url)) {
  let bytes = source;
  if (typeof source === "string" || source instanceof URL) {
    const response = await fetch(source);
    if (!response.ok) throw new Error(`cannot load ${source}: HTTP status ${response.status}`);
    bytes = await response.arrayBuffer();
  }
  return new Model(bytes, await WebAssembly.compile(bytes));
}
