// The timing half of web.py. Prints JSON: µs a hop, as the lowest median of any round, and the outputs' agreement.
import { readFileSync } from "node:fs";
import * as ort from "onnxruntime-web";

const ROUNDS = 20, SILENT_HOPS = 3000;
const [prefix, inputs, seconds] = process.argv.slice(2);
const { load, info } = await import(`./${prefix}.js`);
const speech = new Float32Array(new Uint8Array(readFileSync("speech")).buffer), size = info.audio.hopSamples;
const hops = Array.from({ length: speech.length / size }, (_, hop) => speech.subarray(hop * size, (hop + 1) * size));
const silence = new Float32Array(size);

const model = await load(readFileSync(`${prefix}.wasm`));
async function ourStep() {
  const stream = await model.stream();
  return (hop) => {
    stream.inputs.audio.set(hop);
    stream.step();
    return stream.outputs.audio_out;
  };
}

ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(readFileSync("step.onnx"), { graphOptimizationLevel: "all" });
const zeros = (type, shape) => new ort.Tensor(type, Array(shape.reduce((a, b) => a * b, 1)).fill(0), shape);
const feeds = Object.fromEntries(JSON.parse(inputs).map(([name, type, shape]) => [name, zeros(type, shape)]));
const states = session.outputNames.filter((name) => name.startsWith("state_out_")).map((name) => [name.replace("_out_", "_in_"), name]);
async function theirStep(hop) {
  feeds.audio.data.set(hop);
  const results = await session.run(feeds);
  for (const [input, output] of states) feeds[input] = results[output];
  return results.audio_out.data;
}

const [ours, faded] = [await ourStep(), await ourStep()];
let signal = 0, error = 0;
for (const hop of hops) {
  const mine = ours(hop);
  (await theirStep(hop)).forEach((sample, i) => ((signal += sample ** 2), (error += (sample - mine[i]) ** 2)));
  faded(hop);
}
for (let hop = 0; hop < SILENT_HOPS; hop++) faded(silence);

const steps = Object.entries({ ours, silence: () => faded(silence), theirs: theirStep }), best = {};
for (let round = 0; round < ROUNDS; round++)
  for (const [name, step] of steps) {
    const times = [], end = performance.now() + (1000 * seconds) / ROUNDS / steps.length;
    for (let hop = 0; !hop || performance.now() < end; hop++) {
      const start = performance.now();
      await step(hops[hop % hops.length]);
      times.push(1000 * (performance.now() - start));
    }
    best[name] = Math.min(best[name] ?? Infinity, times.sort((a, b) => a - b)[times.length >> 1]);
  }
console.log(JSON.stringify({ ...best, snr: 10 * Math.log10(signal / error), node: process.versions.node, version: ort.env.versions.web }));
