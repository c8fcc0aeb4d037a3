/** Maps values to pixels. `drawing/ticks.py` chooses a picture's ticks by the same rule. */
export class Axis {
  /** `room` is the share of the range that is added at each end. */
  constructor([low, high], [first, last], { log = false, whole = false, room = 0 }) {
    const forward = log ? Math.log10 : (value) => value;
    const [a, b] = [forward(low), forward(high)];
    const single = b - a <= 1e-9 * Math.max(Math.abs(a), Math.abs(b));
    const pad = single ? (!whole && !log && Math.abs(b) / 10) || 1 : (b - a) * room;
    Object.assign(this, { log, whole, forward, first, last, a: a - pad, b: b + pad });
  }

  /** A value that a log scale cannot show is far below its range. */
  pixel(value) {
    const at = this.log && value <= 0 ? -Infinity : this.forward(value);
    const share = Math.max(-50, Math.min(50, (at - this.a) / (this.b - this.a)));
    return this.first + share * (this.last - this.first);
  }

  value(pixel) {
    return this.a + ((pixel - this.first) / (this.last - this.first)) * (this.b - this.a);
  }

  /** Round values with their labels, at least so many pixels apart. */
  ticks(apart) {
    const most = Math.max(3, Math.abs(this.last - this.first) / apart);
    if (!this.log) return linearTicks(this.a, this.b, most, this.whole);
    const [low, high, decades] = [10 ** this.a, 10 ** this.b, this.b - this.a];
    if (decades < 1) return linearTicks(low, high, most * 0.8);
    const [every, found] = [Math.ceil(decades / most), []];
    for (let power = Math.floor(this.a / every) * every; power <= this.b; power += every) {
      for (const n of decades * 2.5 < most ? [1, 2, 5] : [1]) found.push(Number(`${n}e${power}`));
    }
    return found.filter((v) => v >= low && v <= high).map((v) => [v, number(v)]);
  }
}

function linearTicks(low, high, most, whole) {
  const least = Math.max((high - low) / most, whole ? 1 : 1e-300);
  const power = 10 ** Math.floor(Math.log10(least));
  const gap = power * [1, 2, 5, 10].find((factor) => power * factor >= least * 0.999);
  const largest = Math.max(Math.abs(low), Math.abs(high));
  const fits = ([, scale]) => largest < 1e15 && largest >= 10 * scale && gap >= scale / 10;
  const [suffix, scale] = Object.entries({ G: 1e9, M: 1e6, k: 1e3 }).find(fits) ?? ["", 1];
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, n) => {
    const value = (first + n) * gap;
    return [value, value ? number(value / scale, 10, largest / scale) + suffix : "0"];
  });
}

/** A number as text. `size` decides whether it has an exponent. */
export function number(value, digits = 4, size = Math.abs(value)) {
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "inf");
  const rounded = Number(value.toPrecision(digits));
  if (value && (size < 1e-3 || size >= 1e7)) return rounded.toExponential().replace("+", "");
  return rounded.toLocaleString("en", { maximumSignificantDigits: digits });
}

/** The lowest and the highest of some values, or nothing if there are none. */
export function extent(values) {
  if (!values.length) return undefined;
  return [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
}

/** A moving average with no bias towards 0. A value that is not `ordinary` stays as it is. */
export function smoothed({ mean, thinning }, weight, ordinary) {
  const decay = weight ** thinning;
  let [sum, count] = [0, 0];
  return mean.map((value) => {
    if (!ordinary(value)) return value;
    [sum, count] = [sum * decay + value, count * decay + 1];
    return sum / count;
  });
}
