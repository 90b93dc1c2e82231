// Choosing ranges, so that one exploding step does not flatten all the others.

import { alike } from "./format.js";

// Viridis and a ramp of reds: both are ordered by lightness, so they read without colour vision.
const VIRIDIS = "#440154 #472d7b #3b528b #2c728e #21918c #28ae80 #5ec962 #addc30 #fde725";
const REDS = "#fdbb84 #fc8d59 #ef6548 #d7301f #a50f15";
const MOST_SORTED = 20000;
const NO_TICKS = { tickvals: [], ticktext: [] };
const SHARE_TICKS = { tickvals: [0, 0.5, 1], ticktext: ["0", "50%", "100%"] };

export const SHARE_SCALE = scale((value) => value, 0, 1, SHARE_TICKS);
// With nothing to give them a size, these have no other numbers on their axes.
const EMPTY_SCALE = scale((value) => value, 0, 1, NO_TICKS);
const ZERO_SCALE = scale((value) => value, -1, 1, { tickvals: [0], ticktext: ["0"] });

/**
 * The colours of a measure's maps. `at` takes a value to its place between `low` and `high`, and
 * `beyond` has the least and the greatest value, if they lie outside.
 */
export function colourScale(kind, arrays) {
  const stops = (kind === "count" ? REDS : VIRIDIS).split(" ");
  const colours = stops.map((colour, at) => [at / (stops.length - 1), colour]);
  if (kind === "share") {
    return { kind, colours, at: (value) => value, low: 0, high: 1, ticks: SHARE_TICKS, beyond: [] };
  }
  const logs = sortedLogs(arrays, MOST_SORTED);
  const quantile = (share) => logs[Math.round(share * (logs.length - 1))] ?? 0;
  let [low, high] = [0, Math.max(Math.ceil(quantile(1)), 2)];
  if (kind === "size") {
    const fence = Math.max(2, 1.5 * (quantile(0.75) - quantile(0.25)));
    low = Math.max(quantile(0), quantile(0.25) - fence);
    high = Math.min(quantile(1), quantile(0.75) + fence);
    // At least three decades, or the small differences of a healthy model would look alarming.
    const padding = Math.max(3 - (high - low), 0) / 2;
    [low, high] = [low - padding, high + padding];
  }
  const [least, most] = extremes(arrays);
  const isEmpty = kind === "size" && !most;
  const ticks = isEmpty ? NO_TICKS : decades(low, high, 5);
  const beyond = [Math.log10(least) < low && least, Math.log10(most) > high && most];
  const typical = 10 ** quantile(0.5);
  return { kind, colours, at: Math.log10, low, high, ticks, beyond, typical, isEmpty };
}

/** An axis for curves: logarithmic if they are positive and span a wide range. */
export function curveScale(arrays, { withOutliers = false } = {}) {
  const finite = arrays.flatMap((values) => [...values].filter(Number.isFinite));
  if (!finite.length) return EMPTY_SCALE;
  if (finite.every((value) => value === 0)) return ZERO_SCALE;
  if (finite.some((value) => value < 0)) return linearScale(finite, finite, finite);
  // Each curve has its own body, so that one run is never beyond the scale for being unlike another.
  const logs = arrays.map((values) => sortedLogs([values])).filter((each) => each.length);
  const ends = logs.flatMap(withOutliers ? (each) => [each[0], each.at(-1)] : withoutOutliers);
  const [low, high] = [Math.min(...ends), Math.max(...ends)];
  if (high - low > 1.7) return scale(Math.log10, low, high, decades(low - 0.01, high + 0.01, 3));
  const [least, most] = [finite.includes(0) ? 0 : 10 ** low, 10 ** high];
  // At least a tenth of the value, or a steady curve would show nothing but its noise.
  const padding = Math.max(0.1 * most - (most - least), 0) / 2;
  return scale((value) => value, least - padding, most + padding);
}

/** An axis for intervals, which leaves out those that reach far beyond the others. */
export function linearScale(lows, middles, highs) {
  const finite = Float64Array.from(middles).filter(Number.isFinite).sort();
  if (!finite.length) return EMPTY_SCALE;
  const centre = finite[(finite.length - 1) >> 1];
  const reaches = Array.from(lows, (low, at) => Math.max(centre - low, highs[at] - centre));
  const limit = 1.001 * 10 ** body(sortedLogs([reaches]), 0.8, 2)[1];
  let [low, high] = [centre, centre];
  reaches.forEach((reach, at) => {
    if (reach <= limit) [low, high] = [Math.min(low, lows[at]), Math.max(high, highs[at])];
  });
  return low || high ? scale((value) => value, low, high) : ZERO_SCALE;
}

/** Ticks at no more than `most` powers of ten. */
export function decades(low, high, most) {
  const needed = (Math.floor(high) - Math.ceil(low) + 1) / most;
  const every = [1, 2, 3, 4, 5, 10, 20, 50, 100].find((each) => each >= needed) ?? 200;
  const tickvals = [];
  for (let at = Math.ceil(low / every) * every; at <= high; at += every) tickvals.push(at);
  return {
    tickvals,
    ticktext: alike(
      tickvals.map((at) => 10 ** at),
      1,
    ),
  };
}

/** Evenly spaced ticks at round values: no more than `most`, and two if there is room. */
export function roundTicks(low, high, most) {
  const unit = 10 ** Math.floor(Math.log10((high - low) / most));
  const multiples = (every) => {
    const [first, last] = [Math.ceil(low / every), Math.floor(high / every)];
    return Array.from({ length: last - first + 1 }, (_, at) => (first + at) * every);
  };
  if (!(unit > 0 && unit < Infinity)) return NO_TICKS;
  const choices = [1, 1.5, 2, 3, 4, 5, 6, 8, 10, 20].map((factor) => multiples(factor * unit));
  const fits = (ticks) => ticks.length <= most;
  const roundest = [8, 5, 2, 0].map((at) => choices[at]);
  const tickvals = roundest.find((ticks) => fits(ticks) && ticks.length > 1) ?? choices.find(fits);
  return { tickvals, ticktext: alike(tickvals, 12) };
}

/** `place` keeps a value on the chart, and `side` says if it lies above (1) or below (-1) it. */
function scale(at, least, most, ticks) {
  const padding = 0.1 * (most - least || Math.abs(most) || 1);
  const [low, high] = [least - padding, most + padding];
  return {
    low,
    high,
    layout: { range: [low, high], ...(ticks ?? roundTicks(low, high, 3)) },
    place: (value) => Math.min(Math.max(at(value), low), high),
    side: (value) => (at(value) > high) - (at(value) < low),
  };
}

/** A few far values are outliers. Many are a run that diverged, and belong on the chart. */
function withoutOutliers(logs) {
  const [low, high] = body(logs, 1.5, 6);
  const outside = logs.filter((each) => each < low || each > high).length;
  return outside > logs.length / 4 ? [logs[0], logs.at(-1)] : [low, high];
}

/** The range that reaches from the median until a gap, or a greatest distance, is too wide. */
function body(sorted, widestGap, farthest) {
  if (!sorted.length) return [0, 0];
  const middle = (sorted.length - 1) >> 1;
  return [-1, 1].map((direction) => {
    let at = middle;
    const near = (other, limit) => Math.abs(sorted[at + direction] - other) <= limit;
    while (near(sorted[at], widestGap) && near(sorted[middle], farthest)) at += direction;
    return sorted[at];
  });
}

function extremes(arrays) {
  let [least, most] = [Infinity, 0];
  for (const values of arrays) {
    for (let at = 0; at < values.length; at++) {
      if (values[at] > 0 && values[at] < least) least = values[at];
      if (values[at] > most && values[at] < Infinity) most = values[at];
    }
  }
  return [least, most];
}

/** Of the positive and finite values, or of an even spread of about `most` from each array. */
function sortedLogs(arrays, most = Infinity) {
  const logs = [];
  for (const values of arrays) {
    // The odd fraction keeps the stride from falling in step with the rows of a map.
    const stride = Math.max((0.987 * values.length) / most, 1);
    for (let at = 0; at < values.length; at += stride) logs.push(Math.log10(values[at | 0]));
  }
  return Float64Array.from(logs).filter(Number.isFinite).sort();
}
