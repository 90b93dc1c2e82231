// The chosen layer: what it is, its curves, and the distribution of each of its tensors.

import { MARGIN, drawBands, drawHistogram } from "./distributions.js";
import { element, fill, pointerShare } from "./dom.js";
import { counted, measured, number, shape, spread, whole } from "./format.js";
import { clear, colour, cursor, curve, exceptions, plot } from "./plots.js";
import { SHARE_SCALE, curveScale } from "./scales.js";
import { StepAxis } from "./steps.js";

export function createDetails({ choose }) {
  const node = element("aside.card.details", { ariaLabel: "Layer" });
  let figures = [];
  let outline, shown;

  // A layer may have dozens of tensors, so a figure is drawn only once it is nearly in view.
  function drawVisible() {
    const { top, bottom } = node.getBoundingClientRect();
    const visible = figures.filter((figure) => {
      const box = figure.node.getBoundingClientRect();
      return figure.drawnFor !== shown && box.bottom > top - 100 && box.top < bottom + 100;
    });
    return Promise.all(visible.map((figure) => figure.draw((figure.drawnFor = shown))));
  }
  node.onscroll = drawVisible;

  function chooseStep(event) {
    const { clientWidth: width } = event.currentTarget;
    const x = pointerShare(event, event.currentTarget).x * width - MARGIN[0];
    choose({
      step: shown.axis.stepAt((x / (width - MARGIN[0] - MARGIN[1])) * shown.axis.length - 0.5),
    });
  }

  /** `layers` has the details of the layer in each run, or null where a run lacks it. */
  function draw(layers, { runs, measures, step, namedStep }) {
    const present = layers.filter(Boolean);
    const curves = measures.filter(({ key }) =>
      present.some((each) => isTelling(key, each.curves[key])),
    );
    const names = [
      ...new Set(present.flatMap((each) => each.tensors.map((tensor) => tensor.name))),
    ];
    const tensors = names.flatMap((name) =>
      layers.flatMap((each, run) =>
        each?.tensors.some((tensor) => tensor.name === name) ? [[name, run]] : [],
      ),
    );
    const newOutline = JSON.stringify([
      present[0]?.layer,
      curves,
      tensors,
      runs.map((run) => run.name),
    ]);
    if (newOutline !== outline) {
      outline = newOutline;
      clear(node);
      const small = curves.map((measure) => curveFigure(measure, chooseStep));
      const wide = tensors.map(([name, run]) =>
        tensorFigure(name, run, runs.length > 1, chooseStep),
      );
      figures = [...small, ...wide];
      fill(
        node,
        present.length > 0 && summary(present[0].layer),
        element(
          ".curves",
          {},
          small.map((figure) => figure.node),
        ),
        wide.length > 0 &&
          element(
            "h3",
            {},
            "Distributions",
            element("small", {}, "median, 68%, 95% and all values"),
          ),
        wide.map((figure) => figure.node),
      );
    }
    const axis = StepAxis.over(present.flatMap((each) => Object.values(each.curves)));
    shown = { layers, step, namedStep, axis };
    return drawVisible();
  }

  return { node, draw };
}

function isTelling(key, series) {
  return series && (key !== "non-finite" || series.values.some((count) => count > 0));
}

function summary({
  name,
  type,
  kind,
  activation,
  followed_by,
  output_shape,
  parameters,
  parameter_count,
}) {
  const fact = (term, ...words) => [element("dt", {}, term), element("dd", {}, ...words)];
  const chips = [type, kind !== "other" && kind !== type.toLowerCase() && kind];
  if (activation !== type.toLowerCase()) chips.push(activation);
  chips.push(
    followed_by && `then ${followed_by}`,
    parameter_count > 0 && counted(parameter_count, "parameter"),
  );
  const described = parameters.flatMap(({ name, shape: sizes, dtype, trainable }) =>
    fact(name, shape(sizes), element("small", {}, trainable ? dtype : `${dtype}, frozen`)),
  );
  return element(
    "header",
    {},
    element("h2", {}, name),
    element(
      ".chips",
      {},
      chips.map((text) => text && element("span.chip", {}, text)),
    ),
    element("dl", {}, described, output_shape && fact("output", shape(output_shape))),
  );
}

function curveFigure({ key, title, scale: kind }, onclick) {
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

function tensorFigure(name, run, comparing, onclick) {
  const [bands, histogram] = [element(".bands", { onclick }), element(".histogram")];
  const reading = element("span.reading");
  const title = element("b", {}, comparing && element(`i.dot.run-${run}`), name);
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
