const FFT_SIZE = 1024, FLOOR_DB = -112, CEILING_DB = -32;
const HANN = Float32Array.from({ length: FFT_SIZE }, (_, i) => Math.sin((Math.PI * i) / FFT_SIZE) ** 2);
const COSINES = Float32Array.from({ length: FFT_SIZE }, (_, i) => Math.cos((2 * Math.PI * i) / FFT_SIZE));
const SHADES = [[9, 11, 20], [38, 22, 84], [112, 32, 120], [196, 60, 92], [246, 136, 52], [253, 240, 176]];
const PALETTE = Uint32Array.from({ length: 256 }, (_, level) => {
  const position = (level / 256) * (SHADES.length - 1), low = Math.floor(position);
  const [r, g, b] = SHADES[low].map((value, i) => value + (SHADES[low + 1][i] - value) * (position - low));
  return (255 << 24) | (b << 16) | (g << 8) | r;
});

/** Adds the power spectrum of the window at `start` to `powers`. A full-scale tone has a power of 1. */
function addSpectrum(samples, start, powers) {
  const real = new Float32Array(FFT_SIZE), imaginary = new Float32Array(FFT_SIZE);
  for (let i = 0, reversed = 0; i < FFT_SIZE; i++) {
    real[reversed] = (samples[start + i] ?? 0) * HANN[i] * (4 / FFT_SIZE);
    for (let bit = FFT_SIZE >> 1; bit && !((reversed ^= bit) & bit); ) bit >>= 1;
  }
  for (let half = 1; half < FFT_SIZE; half *= 2)
    for (let k = 0; k < half; k++) {
      const turn = (k * FFT_SIZE) / (2 * half), cos = COSINES[turn], sin = COSINES[turn + FFT_SIZE / 4];
      for (let a = k, b = k + half; a < FFT_SIZE; a += 2 * half, b += 2 * half) {
        const re = real[b] * cos - imaginary[b] * sin, im = real[b] * sin + imaginary[b] * cos;
        real[b] = real[a] - re;
        imaginary[b] = imaginary[a] - im;
        real[a] += re;
        imaginary[a] += im;
      }
    }
  for (let bin = 0; bin < powers.length; bin++) powers[bin] += real[bin] ** 2 + imaginary[bin] ** 2;
}

/** A canvas with one row for each frequency. */
class Spectrogram {
  constructor(canvas) {
    canvas.height = FFT_SIZE / 2;
    this.canvas = canvas;
    this.context = canvas.getContext("2d");
  }

  clear() {
    this.context.clearRect(0, 0, this.canvas.width, this.canvas.height);
  }

  /** Paints `samples` across the last `width` columns. */
  paint(samples, width = this.canvas.width) {
    const { height } = this.canvas, image = new ImageData(width, height), pixels = new Uint32Array(image.data.buffer);
    const span = Math.max(samples.length - FFT_SIZE, 0) / width, windows = Math.ceil(span / FFT_SIZE) || 1;
    for (let x = 0; x < width; x++) {
      const powers = new Float32Array(height);
      for (let i = 0; i < windows; i++) addSpectrum(samples, Math.round((x + i / windows) * span), powers);
      powers.forEach((power, bin) => {
        const level = (10 * Math.log10(power / windows) - FLOOR_DB) / (CEILING_DB - FLOOR_DB);
        pixels[(height - 1 - bin) * width + x] = PALETTE[Math.floor(255 * Math.min(Math.max(level, 0), 1))];
      });
    }
    this.context.putImageData(image, this.canvas.width - width, 0);
  }

  /** Moves the picture left, and paints `samples` in the columns that this frees. */
  scroll(samples, width) {
    this.context.drawImage(this.canvas, -width, 0);
    this.paint(samples, width);
  }
}

