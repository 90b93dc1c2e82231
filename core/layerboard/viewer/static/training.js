// The Training panel: the loss, the optimizer, the data and the loop, which no one layer owns.

import { MARGIN } from "./distributions.js";
import { element, facts, fill } from "./dom.js";
import { nearest, tensorFigure, tensorsOf } from "./figures.js";
import { number, whole } from "./format.js";
import { colour, cursor, curve, exceptions, plot } from "./plots.js";
import { curveScale } from "./scales.js";
import { StepAxis } from "./steps.js";

// By their names in `training.py`.
const SECTIONS = {
  loss: "Loss",
  learning_rate: "Learning rate",
  gradient_norm: "Gradient norm",
  weight_norm: "Weight norm",
  data: "Inputs and targets",
  loss_function: "Loss function",
  loop: "Optimizer and loop",
};
const COLOURS = ["run-0", "run-1", "healthy", "spike", "info", "error"];
const DASHES = ["solid", "dash", "dot", "dashdot", "longdash", "longdashdot"];
const GUESS = "constant guess";

/** Returns the panel's contents, as `details.js` describes them. */
export async function trainingPanel(answers, { runs, section, comparing, axis }) {
  const about = (...question) =>
    Promise.all(runs.map(({ name }) => answers.about(question[0], name, ...question.slice(1))));
  const [trainings, layers] = await Promise.all([about("training"), about("layer", "(data)")]);
  const tensors = tensorsOf(layers);
  const hasCurves = (key) => trainings.some(({ curves }) => curves[key]?.length);
  const hasFacts = (key) => trainings.some((each) => each.facts.some((at) => at[key]?.length));
  const keys = Object.keys(SECTIONS)
    .filter((key) => (key === "data" ? tensors.length : hasCurves(key) || hasFacts(key)))
    .sort((a, b) => (b === section) - (a === section));
  return {
    title: "Training",
    isShown: (finding) => finding.section === section,
    outline: [keys, tensors],
    data: { trainings, layers, axis },
    build(chooseStep, evidence) {
      const figuresOf = (key) => {
        if (key === "data") {
          return tensors.map(([tensor, run]) => tensorFigure(tensor, run, comparing, chooseStep));
        }
        if (hasCurves(key)) return [curvesFigure(key, comparing, chooseStep)];
        return runs.map((_, run) => factsFigure(key, run, comparing));
      };
      const figures = keys.map(figuresOf);
      const sections = keys.map((key, at) => {
        const nodes = figures[at].map((figure) => figure.node);
        return element("section", { dataset: { key } }, element("h3", {}, SECTIONS[key]), nodes);
      });
      const blank = !keys.length && element("p.blank", {}, "This run has no loss, rate or batch.");
      return { parts: [...evidence, ...sections, blank], figures: figures.flat() };
    },
  };
}

function curvesFigure(key, comparing, onclick) {
  const [chart, caption] = [element(".scalars", { onclick }), element("figcaption")];
  return {
    node: element("figure", {}, caption, chart),
    draw({ trainings, step, axis }) {
      const all = trainings.flatMap(({ curves }, run) =>
        (curves[key] ?? []).map((each, at) => {
          const color = colour(
            comparing ? `run-${run}` : each.tag === GUESS ? "muted" : COLOURS[at],
          );
          return { ...each, color, dash: each.tag === GUESS ? "dot" : DASHES[comparing ? at : 0] };
        }),
      );
      // Here a jump is the evidence, so it is never left off the chart.
      const arrays = all.map(({ values }) => values);
      const scale = curveScale(arrays, { withOutliers: true });
      const traces = all.flatMap(({ steps, values, color, dash }) => {
        const x = Array.from(steps, (each) => axis.position(each, steps[0], steps.at(-1)));
        const isBad = (value) => !Number.isFinite(value);
        return [
          curve(x, values, scale, color, dash),
          ...exceptions(x, values, scale, color, isBad),
        ];
      });
      const readings = all.map((each) => reading(each, step, key));
      fill(caption, readings);
      return plot(chart, traces, {
        margin: MARGIN,
        xaxis: { ...axis.layout(chart.clientWidth - MARGIN[0], 40), showline: true },
        yaxis: scale.layout,
        shapes: [cursor(axis.position(step))],
      });
    },
  };
}

function reading({ tag, steps, values, color, dash }, step, key) {
  const at = new StepAxis(steps).nearest(step);
  const name = tag.replace(/^layerboard\//, "").replace(`${key}/`, "");
  const style = {
    borderColor: color,
    borderStyle: { solid: "solid", dot: "dotted" }[dash] ?? "dashed",
  };
  return element(
    "span.reading",
    {},
    element("i.key", { style }),
    name !== key && `${name} `,
    element("b", {}, number(values[at])),
    steps[at] !== step && ` at ${whole(steps[at])}`,
  );
}

function factsFigure(key, run, comparing) {
  const node = element("figure");
  return {
    node,
    draw({ trainings, step, namedStep }) {
      const known = trainings[run].facts.filter((each) => each[key].length);
      if (!known.length) return fill(node);
      const { step: own, [key]: rows } = nearest(known, step);
      const when = (comparing || own !== namedStep) && `at step ${whole(own)}`;
      const dot = comparing && element(`i.dot.run-${run}`);
      return fill(node, when && element("small", {}, dot, when), facts(rows));
    },
  };
}
