// Scales with round ends, and numbers as they are written on them.

const LEAST_SHARE = 0.02; // A scale covers this share of a channel's range, so noise stays small.

function roundStep(span, count) {
  const power = 10 ** Math.floor(Math.log10(span / count));
  return power * [1, 2, 5, 10].find((factor) => power * factor * count >= span);
}

export function extremes(values) {
  return [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
}

export class Scale {
  constructor(values, usualSpan, leastSpan = 0) {
    const [least, most] = extremes(values);
    const span = Math.max(most - least, LEAST_SHARE * usualSpan, leastSpan) || Math.abs(most) / 10 || 1;
    const middle = (least + most) / 2;
    this.step = roundStep(span, 12);
    this.low = Math.floor((middle - span / 2) / this.step + 1e-6) * this.step;
    this.high = Math.ceil((middle + span / 2) / this.step - 1e-6) * this.step;
  }

  share(value) {
    return (value - this.low) / (this.high - this.low);
  }

  // With `extra` more digits than its ends need.
  written(value, extra = 0) {
    const decimals = Math.ceil(-Math.log10(this.step) - 1e-6) + extra;
    const text = value.toFixed(Math.min(Math.max(decimals, 0), 50));
    return Number(text) === 0 ? text.replace("-", "") : text;
  }
}

// A few round numbers from `low` to `high`.
export function roundTicks(low, high) {
  const step = roundStep(high - low || 1, 4);
  const first = Math.ceil(low / step - 1e-6);
  const count = Math.floor(high / step + 1e-6) - first + 1;
  return Array.from({ length: count }, (_, index) => Number(((first + index) * step).toPrecision(10)));
}
