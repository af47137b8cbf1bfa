const { inputRate: RATE, delaySamples, controls } = info.audio;
const LONGEST_SECONDS = 60, LIVE_COLUMNS_A_SECOND = 200, FADE_SECONDS = 0.01;
const LINES = { given: null, wideband: [0, 7000], telephone: [300, 3400] }; // the bands that they pass, in Hz
const CONTROL_LOOKS = { added_db: { title: "Added level", unit: " dB", least: -24, most: 12 } };

const $ = (id) => document.getElementById(id);
const pictures = [new Spectrogram($("before")), new Spectrogram($("after"))];
const sliders = new Map();
let model;
let recording = null; // { name, buffer }
let player = null; // { context, paths, source, began, microphone }
let position = 0; // seconds into the recording, while it is paused
let drawing = 0, playing = 0; // each request outdates those before it

function say(text, isError = false) {
  $("status").textContent = text;
  $("status").classList.toggle("error", isError);
}

/** An event handler that shows its failure on the page. */
const guarded = (action) => async (event) => {
  try {
    await action(event);
  } catch (error) {
    say(error.message, true);
  }
};

/** The band-pass filter of the chosen line: a sinc under a Blackman window. */
function lineFilter(context) {
  const band = LINES[document.querySelector("[name=line]:checked").value], half = Math.round(RATE / 100);
  if (!band) return new GainNode(context);
  const below = (hz, n) => (n ? Math.sin((2 * Math.PI * Math.min(hz, RATE / 2) * n) / RATE) / (Math.PI * n) : Math.min((2 * hz) / RATE, 1));
  const buffer = context.createBuffer(1, 2 * half + 1, RATE);
  buffer.getChannelData(0).forEach((_, i, taps) => {
    const n = i - half, angle = (Math.PI * n) / half;
    taps[i] = (below(band[1], n) - below(band[0], n)) * (0.42 + 0.5 * Math.cos(angle) + 0.08 * Math.cos(2 * angle));
  });
  return new ConvolverNode(context, { buffer, disableNormalization: true });
}

/** From `source`, the audio without and with the model, in step with each other. */
async function wire(context, source) {
  const mono = new GainNode(context, { channelCount: 1, channelCountMode: "explicit" });
  const line = source.connect(mono).connect(lineFilter(context)), widened = await model.node(context);
  const given = new DelayNode(context, { delayTime: delaySamples / RATE, maxDelayTime: 1 + delaySamples / RATE });
  for (const [name, slider] of sliders) widened.parameters.get(name).value = slider.valueAsNumber;
  return [line.connect(given), line.connect(widened)];
}

async function draw() {
  if (!recording || player?.microphone) return;
  const request = ++drawing, { buffer } = recording;
  const context = new OfflineAudioContext(2, buffer.length, RATE), merger = new ChannelMergerNode(context, { numberOfInputs: 2 });
  const source = new AudioBufferSourceNode(context, { buffer });
  (await wire(context, source)).forEach((path, channel) => path.connect(merger, 0, channel));
  merger.connect(context.destination);
  source.start();
  const both = await context.startRendering();
  if (request !== drawing) return;
  pictures.forEach((picture, channel) => picture.paint(both.getChannelData(channel)));
  $("pictures").dataset.shows = recording.name;
}

const now = () => (player?.source.buffer ? (player.context.currentTime - player.began) % recording.buffer.duration : position);

function stop() {
  playing++;
  position = now();
  player?.microphone?.getTracks().forEach((track) => track.stop());
  player?.context.close();
  player = null;
  show();
}

/** Plays the recording in a loop, or else the microphone. */
async function play(microphone) {
  stop();
  const request = playing, context = new AudioContext({ sampleRate: RATE });
  const source = microphone ? context.createMediaStreamSource(microphone) : new AudioBufferSourceNode(context, { buffer: recording.buffer, loop: true });
  const paths = (await wire(context, source)).map((node) => {
    const fader = new GainNode(context, { gain: 0 }), analyser = new AnalyserNode(context, { fftSize: 8 * FFT_SIZE });
    node.connect(analyser);
    node.connect(fader).connect(context.destination);
    return { node, fader, analyser };
  });
  if (request !== playing) {
    microphone?.getTracks().forEach((track) => track.stop());
    return context.close();
  }
  source.start?.(0, position);
  player = { context, paths, source, microphone, began: context.currentTime - position, painted: context.currentTime };
  show();
  follow(player);
}

/** Moves the playhead, or scrolls the microphone's pictures, for as long as `active` plays. */
function follow(active) {
  if (active !== player) return;
  const columns = Math.floor((active.context.currentTime - active.painted) * LIVE_COLUMNS_A_SECOND);
  if (active.microphone && columns) {
    active.painted += columns / LIVE_COLUMNS_A_SECOND;
    active.paths.forEach(({ analyser }, index) => {
      const samples = new Float32Array(analyser.fftSize), fresh = Math.round((columns * RATE) / LIVE_COLUMNS_A_SECOND);
      analyser.getFloatTimeDomainData(samples);
      pictures[index].scroll(samples.subarray(-FFT_SIZE - fresh), Math.min(columns, $("after").width));
    });
  }
  showPosition();
  requestAnimationFrame(() => follow(active));
}

function showPosition() {
  $("pictures").style.setProperty("--position", recording && !player?.microphone ? now() / recording.buffer.duration : 0);
}

/** Brings the page and the sound into line with the switch and the player. */
function show() {
  const on = $("switch").checked, audible = !player?.microphone || $("monitor").checked;
  document.body.dataset.hearing = on ? "after" : "before";
  $("play").textContent = player?.microphone ? "Stop" : player ? "Pause" : "Play";
  $("microphone").setAttribute("aria-pressed", Boolean(player?.microphone));
  $("monitoring").hidden = !player?.microphone;
  player?.paths.forEach(({ fader }, index) =>
    fader.gain.setTargetAtTime(Number(audible && index === Number(on)), player.context.currentTime, FADE_SECONDS));
  showPosition();
}

async function open(name, bytes) {
  const decoder = new OfflineAudioContext(1, 1, RATE);
  const whole = await decoder.decodeAudioData(bytes).catch(() => {
    throw new Error(`This browser cannot read ${name} as audio.`);
  });
  const buffer = decoder.createBuffer(whole.numberOfChannels, Math.min(whole.length, LONGEST_SECONDS * RATE), RATE);
  for (let channel = 0; channel < whole.numberOfChannels; channel++) buffer.copyToChannel(whole.getChannelData(channel), channel);
  stop();
  recording = { name, buffer, about: `${name}, ${buffer.length < whole.length ? "the first " : ""}${buffer.duration.toFixed(1)} s` };
  position = 0;
  await showRecording();
}

async function showRecording() {
  say(recording.about);
  show();
  await draw();
}

const openFile = async (file) => file && open(file.name, await file.arrayBuffer());
const openSample = async () => open("Sample speech", await (await fetch($("sample").value)).arrayBuffer());

async function listen() {
  if (!navigator.mediaDevices) throw new Error("The microphone needs a page that is served by HTTPS.");
  const raw = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };
  const microphone = await navigator.mediaDevices.getUserMedia({ audio: raw }).catch((error) => {
    throw new Error(`The microphone is not available: ${error.message}`);
  });
  drawing++;
  pictures.forEach((picture) => picture.clear());
  await play(microphone);
  say("Microphone, live");
}

function toggle() {
  if (!player) return play();
  const wasLive = player.microphone;
  stop();
  return wasLive && showRecording();
}

function addSlider({ name, min, max }) {
  const { title = name, unit = "", least = min, most = max } = CONTROL_LOOKS[name] ?? {};
  if (most - least > 1e6) return; // a control with no stated range stays at 0
  const field = $("slider").content.cloneNode(true), slider = field.querySelector("input"), output = field.querySelector("output");
  field.querySelector("span").textContent = title;
  Object.assign(slider, { min: Math.max(least, min), max: Math.min(most, max), step: most - least > 10 ? 1 : "any", value: 0 });
  slider.oninput = () => {
    output.value = slider.valueAsNumber.toLocaleString("en", { signDisplay: "exceptZero", maximumFractionDigits: 2 }) + unit;
    if (player) player.paths[1].node.parameters.get(name).value = slider.valueAsNumber;
  };
  slider.onchange = guarded(draw);
  slider.oninput();
  sliders.set(name, slider);
  $("settings").append(field);
}

/** Times `process` on the sample, in rounds, of which the best counts: the first ones run unoptimised code. */
async function showSpeed() {
  const stream = await model.stream(), samples = recording.buffer.getChannelData(0).subarray(0, RATE);
  let best = Infinity;
  for (let round = 0; round < 8; round++) {
    await new Promise((resolve) => setTimeout(resolve, 20));
    const start = performance.now();
    stream.process(samples);
    best = Math.min(best, performance.now() - start);
  }
  $("speed").textContent = `${Number(((1000 * samples.length) / RATE / Math.max(best, 1)).toPrecision(2))}×`;
}

$("delay").textContent = `${((1000 * delaySamples) / RATE).toFixed(1)} ms`;
$("rate").textContent = `${RATE / 1000} kHz`;
for (const axis of document.querySelectorAll(".axis"))
  for (let step = RATE > 24000 ? 4000 : RATE > 8000 ? 2000 : 1000, hz = step; hz < RATE / 2 - step / 2; hz += step) {
    const tick = axis.appendChild(document.createElement("span"));
    tick.textContent = `${hz / 1000} kHz`;
    tick.style.bottom = `${(200 * hz) / RATE}%`;
  }
controls.forEach(addSlider);

$("play").onclick = guarded(toggle);
$("switch").onchange = $("monitor").onchange = show;
$("sample").onclick = guarded(openSample);
$("choose").onclick = () => $("file").click();
$("file").onchange = guarded(({ target }) => openFile(target.files[0]).finally(() => (target.value = "")));
$("microphone").onclick = guarded(() => (player?.microphone ? toggle() : listen()));
$("line").onchange = guarded(() => Promise.all([draw(), player && (player.microphone ? listen() : play())]));
document.ondragover = (event) => event.preventDefault();
document.ondrop = guarded((event) => {
  event.preventDefault();
  return openFile(event.dataTransfer.files[0]);
});
for (const canvas of document.querySelectorAll("canvas"))
  canvas.onclick = guarded(({ offsetX }) => {
    if (!recording || player?.microphone) return;
    stop();
    position = (offsetX / canvas.clientWidth) * recording.buffer.duration;
    return play();
  });

guarded(async () => {
  if (!isSecureContext) throw new Error("Browsers run an AudioWorklet only on a page from HTTPS or from this computer.");
  model = await load();
  await openSample();
  $("deck").disabled = false;
  await showSpeed();
})();
