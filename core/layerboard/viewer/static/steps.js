// The step axis. Samples are dense at first and sparse later, so each gets the same width: the
// first is at position 0, the next at 1, and the steps between them are spread evenly.

import { shortStep } from "./format.js";

const LETTER_PIXELS = 6.5;

export class StepAxis {
  /** `zoom` is the first and last step to show. */
  constructor(steps, zoom = null) {
    this.steps = steps;
    this.first = zoom ? this.nearest(zoom[0]) : 0;
    this.last = zoom ? this.nearest(zoom[1]) : steps.length - 1;
    this.length = this.last - this.first + 1;
    this.range = [this.first - 0.5, this.last + 0.5];
  }

  /** The axis with the steps of all these series. */
  static over(series) {
    const steps = new Set(series.flatMap((each) => [...each.steps]));
    return new StepAxis(Float64Array.from(steps).sort());
  }

  /** Steps outside the samples, from `start` and up to `end`, share the outer half columns. */
  position(step, start = step, end = step) {
    const { steps } = this;
    const last = steps.length - 1;
    if (step < steps[0]) return (-0.5 * (steps[0] - step)) / (steps[0] - start);
    if (step > steps[last]) return last + (0.5 * (step - steps[last])) / (end - steps[last]);
    let [low, high] = [0, last];
    while (high - low > 1) {
      const middle = (low + high) >> 1;
      if (steps[middle] <= step) low = middle;
      else high = middle;
    }
    return low + (step - steps[low]) / (steps[high] - steps[low] || 1);
  }

  /** The position of the sample nearest to a step. No step means the latest. */
  nearest(step) {
    return this.#within(this.position(step ?? Infinity, -Infinity, Infinity));
  }

  stepAt(position) {
    return this.steps[this.#within(position)];
  }

  /** How far along the shown part a position lies, from 0 to 1. */
  share(position) {
    return (position - this.range[0]) / this.length;
  }

  /** Plotly's settings for this axis: the roundest steps that fit get labels. */
  layout(pixels, spacing = 44) {
    const shown = Array.from({ length: this.length }, (_, at) => this.first + at);
    shown.sort((a, b) => roundness(this.steps[b]) - roundness(this.steps[a]));
    const label = (at) => shortStep(this.steps[at]);
    const room = (at) => Math.max(spacing, LETTER_PIXELS * (label(at).length + 2));
    const areApart = (a, b) => (Math.abs(a - b) * pixels) / this.length >= (room(a) + room(b)) / 2;
    const tickvals = [];
    for (const at of shown) {
      if (tickvals.every((other) => areApart(at, other))) tickvals.push(at);
    }
    return { range: [...this.range], tickvals, ticktext: tickvals.map(label), showgrid: false };
  }

  #within(position) {
    const last = this.steps.length - 1;
    return Number.isNaN(position) ? last : Math.min(Math.max(Math.round(position), 0), last);
  }
}

function roundness(step) {
  if (step === 0) return Infinity;
  const [, digit, zeros] = /([1-9])(0*)$/.exec(String(step));
  return zeros.length + (digit === "5" ? 0.6 : digit % 2 ? 0 : 0.3);
}
