// The charts of the panel. Each has a `node`, and can `draw` itself for what the panel shows.

import { MARGIN, drawBands, drawHistogram } from "./distributions.js";
import { element, fill } from "./dom.js";
import { measured, number, spread, whole } from "./format.js";
import { colour, cursor, curve, exceptions, plot } from "./plots.js";
import { SHARE_SCALE, curveScale, roundTicks } from "./scales.js";
import { StepAxis } from "./steps.js";

// For the kinds that a tensor's name does not give away.
const KIND_NAMES = {
  taps: "tap",
  optimizer_state: "optimizer state",
  buffers: "running statistic",
};

export function curveFigure({ key, title, scale: kind }, onclick) {
  const [chart, reading] = [element(".curve", { onclick }), element("span.reading")];
  return {
    node: element("figure", {}, element("figcaption", {}, element("b", {}, title), reading), chart),
    draw({ layers, step, namedStep, axis }) {
      const all = layers
        .map((each, run) => ({ run, ...each?.curves[key] }))
        .filter((each) => each.steps);
      const scale = kind === "share" ? SHARE_SCALE : curveScale(all.map(({ values }) => values));
      const traces = all.flatMap(({ run, steps, values }) => {
        const [x, color] = [Array.from(steps, (each) => axis.position(each)), colour(`run-${run}`)];
        return [
          curve(x, values, scale, color),
          ...exceptions(x, values, scale, color, (value) => value === Infinity),
        ];
      });
      const now = ({ run, steps, values }) => {
        const at = new StepAxis(steps).nearest(step);
        return [
          layers.length > 1 && element(`i.dot.run-${run}`),
          measured(values[at], kind),
          steps[at] !== namedStep && ` at ${whole(steps[at])}`,
        ];
      };
      fill(reading, all.flatMap(now));
      return plot(chart, traces, {
        margin: MARGIN,
        xaxis: { ...axis.layout(chart.clientWidth - MARGIN[0], 40), showline: true },
        yaxis: scale.layout,
        shapes: [cursor(axis.position(step))],
      });
    },
  };
}

export function tensorFigure({ name, kind }, run, comparing, onclick) {
  const [bands, histogram] = [element(".bands", { onclick }), element(".histogram")];
  const reading = element("span.reading");
  const title = element("b", {}, comparing && element(`i.dot.run-${run}`), name);
  if (KIND_NAMES[kind]) title.append(element("small", {}, KIND_NAMES[kind]));
  return {
    node: element("figure.tensor", {}, element("figcaption", {}, title, reading), bands, histogram),
    draw({ layers, step, namedStep, axis }) {
      const tensor = layers[run].tensors.find((each) => each.name === name);
      const [at, color] = [new StepAxis(tensor.steps).nearest(step), colour(`run-${run}`)];
      fill(reading, describe(tensor, at, namedStep));
      reading.title = `From ${number(tensor.min[at])} to ${number(tensor.max[at])}`;
      return Promise.all([
        drawBands(bands, tensor, axis, tensor.steps[at], color),
        drawHistogram(histogram, tensor, at, color),
      ]);
    },
  };
}

/** Each expert's share of the tokens at the chosen step, against an even share. */
export function expertsFigure(run, comparing) {
  const [chart, reading] = [element(".experts"), element("span.reading")];
  const title = element("b", {}, comparing && element(`i.dot.run-${run}`), "Tokens by expert");
  return {
    node: element("figure", {}, element("figcaption", {}, title, reading), chart),
    draw({ layers, step, namedStep }) {
      const { step: own, tokens } = nearest(layers[run].experts, step);
      const total = tokens.reduce((sum, count) => sum + count);
      const [x, y] = [[...tokens.keys()], tokens.map((count) => (100 * count) / total)];
      const [even, top] = [100 / x.length, 1.1 * Math.max(...y)];
      const { tickvals, ticktext } = roundTicks(0, top, 3);
      const idle = `${tokens.filter((count) => !count).length} of ${x.length} got none`;
      fill(reading, own !== namedStep && `step ${whole(own)} · `, idle);
      const level = { ...cursor(0), xref: "paper", x0: 0, x1: 1, yref: "y", y0: even, y1: even };
      return plot(chart, [{ type: "bar", x, y, marker: { color: colour(`run-${run}`) } }], {
        margin: MARGIN,
        xaxis: {
          range: [-0.5, x.length - 0.5],
          tickvals: x,
          ticktext: x.map(String),
          showline: true,
          showgrid: false,
        },
        yaxis: { range: [0, top], tickvals, ticktext: ticktext.map((text) => `${text}%`) },
        shapes: [level],
      });
    },
  };
}

/** Of entries that each have a `step`. */
export function nearest(entries, step) {
  return entries[new StepAxis(entries.map((each) => each.step)).nearest(step)];
}

/** Each tensor of a layer and its run, with those of one name next to each other. */
export function tensorsOf(layers) {
  const all = layers.flatMap((each, run) =>
    (each?.tensors ?? []).map(({ name, kind }) => [{ name, kind }, run]),
  );
  const names = all.map(([{ name }]) => name);
  return all.toSorted(([a], [b]) => names.indexOf(a.name) - names.indexOf(b.name));
}

function describe({ steps, mean, std, nan, inf, replayed, sampled }, at, step) {
  const words = [
    replayed && "replayed",
    sampled && "from a sample",
    steps[at] !== step && `step ${whole(steps[at])}`,
    !Number.isNaN(mean[at]) && spread(mean[at], std[at]),
  ];
  const spoiled = [nan[at] > 0 && `${whole(nan[at])} NaN`, inf[at] > 0 && `${whole(inf[at])} ∞`];
  const joined = (some) => some.filter(Boolean).join(" · ");
  return [joined(words), joined(spoiled) && element("strong", {}, joined(spoiled))];
}
