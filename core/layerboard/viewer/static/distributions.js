// One tensor's distribution: its percentiles over time, and its histogram at one step.

import { cursor, exceptions, plot } from "./plots.js";
import { linearScale, roundTicks } from "./scales.js";

export const MARGIN = [48, 10, 8, 20];
// The whole range, and what lies within two and one standard deviations if the values are normal.
const BANDS = [
  [0, 1],
  [0.023, 0.977],
  [0.159, 0.841],
];

export function drawBands(node, tensor, axis, step, color) {
  const x = Array.from(tensor.steps, (each) => axis.position(each));
  const over = (share) => x.map((_, at) => percentile(bucketsAt(tensor, at), share));
  const median = over(0.5);
  const scale = linearScale(tensor.min, median, tensor.max);
  const placed = (values) =>
    values.map((value) => (Number.isNaN(value) ? null : scale.place(value)));
  const bands = BANDS.map((ends) => band(x, ...ends.map((share) => placed(over(share))), color));
  const isBad = (_, at) => tensor.nan[at] + tensor.inf[at] > 0;
  const traces = [
    ...bands,
    { type: "scatter", mode: "lines", x, y: placed(median), line: { color, width: 1.5 } },
    ...exceptions(x, tensor.max, scale, color, isBad),
    ...exceptions(x, tensor.min, scale, color, () => false),
  ];
  return plot(node, traces, {
    margin: MARGIN,
    xaxis: { ...axis.layout(node.clientWidth - MARGIN[0]), showline: true },
    yaxis: scale.layout,
    shapes: [cursor(axis.position(step))],
  });
}

/** On a scale of its own, so that it shows even a step that is beyond that of the bands. */
export function drawHistogram(node, tensor, at, color) {
  const buckets = bucketsAt(tensor, at);
  const { edges, counts } = buckets;
  const [min, max] = [edges[0], edges.at(-1)];
  // An outer bucket may stretch to a lone outlier, which is left out of view.
  const [inner, outer] = [percentile(buckets, 0.01), percentile(buckets, 0.99)];
  const reach = (outer - inner) / 2 || max - min || Math.abs(max) || 1;
  const range =
    min < max
      ? [Math.max(min, inner - reach), Math.min(max, outer + reach)]
      : [min - reach, max + reach];
  const thinnest = (range[1] - range[0]) / 40;
  const filled = [...counts.keys()].filter((bucket) => counts[bucket] > 0);
  const width = filled.map((bucket) => Math.max(edges[bucket + 1] - edges[bucket], thinnest));
  const bars = {
    type: "bar",
    x: filled.map((bucket) => edges[bucket] / 2 + edges[bucket + 1] / 2),
    y: filled.map((bucket, each) => (counts[bucket] * thinnest) / width[each]),
    width,
    marker: { color, line: { width: 0.5, color } },
  };
  const padded = [range[0] - thinnest, range[1] + thinnest];
  return plot(node, [bars], {
    margin: [18, 18, MARGIN[2], MARGIN[3]],
    xaxis: {
      range: padded,
      visible: filled.length > 0,
      showline: true,
      showgrid: false,
      ...roundTicks(...padded, 3),
    },
    yaxis: { visible: false },
  });
}

function bucketsAt({ steps, edges, counts }, at) {
  const size = counts.length / steps.length;
  return {
    edges: edges.subarray(at * (size + 1), (at + 1) * (size + 1)),
    counts: counts.subarray(at * size, (at + 1) * size),
  };
}

function percentile({ edges, counts }, share) {
  if (share === 1) return edges.at(-1);
  let left = share * counts.reduce((sum, count) => sum + count, 0);
  for (const [bucket, count] of counts.entries()) {
    if (count > 0 && left <= count) {
      return edges[bucket] + (left / count) * (edges[bucket + 1] - edges[bucket]);
    }
    left -= count;
  }
  return NaN;
}

/** An outline for each unbroken stretch of steps. A lone step is given some width. */
function band(positions, lows, highs, color) {
  const [x, y] = [[], []];
  for (let first = 0, end = 1; first < positions.length; first = end++) {
    if (lows[first] === null) continue;
    while (end < positions.length && lows[end] !== null) end++;
    const lone = end - first === 1;
    const part = (values) => (lone ? [values[first], values[first]] : values.slice(first, end));
    const along = lone ? [positions[first] - 0.3, positions[first] + 0.3] : part(positions);
    x.push(...along, ...along.toReversed(), null);
    y.push(...part(highs), ...part(lows).reverse(), null);
  }
  return {
    type: "scatter",
    mode: "lines",
    x,
    y,
    fill: "toself",
    fillcolor: `${color}38`,
    line: { width: 0 },
  };
}
