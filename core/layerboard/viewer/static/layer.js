// The panel of the chosen layer: what it is, its curves, and the distribution of each tensor.

import { element, facts } from "./dom.js";
import { curveFigure, expertsFigure, tensorFigure, tensorsOf } from "./figures.js";
import { counted, shape } from "./format.js";
import { StepAxis } from "./steps.js";

/** Returns the panel's contents, as `details.js` describes them. */
export async function layerPanel(answers, { runs, layer, measures, measure, comparing }) {
  // The details of the layer in each run, or null where a run lacks it.
  const layers = await Promise.all(runs.map(({ name }) => answers.layer(name, layer, measures)));
  const present = layers.filter(Boolean);
  // What belongs to a measure from the menu would otherwise be far down the panel.
  const isAsked = (kind) => Boolean(kind) && kind === measure.needs;
  const curves = measures
    .filter(({ key }) => present.some((each) => isTelling(key, each.curves[key])))
    .sort((a, b) => isAsked(b.needs) - isAsked(a.needs));
  const tensors = tensorsOf(layers).sort(([a], [b]) => isAsked(b.kind) - isAsked(a.kind));
  const mixtures = [...layers.keys()].filter((run) => layers[run]?.experts.length);
  return {
    title: layer,
    isShown: (finding) => !finding.section && finding.layer === layer,
    outline: [present[0]?.layer, curves, tensors, mixtures],
    data: { layers, axis: StepAxis.over(present.flatMap((each) => Object.values(each.curves))) },
    build(chooseStep, evidence) {
      const bars = mixtures.map((run) => expertsFigure(run, comparing));
      const small = curves.map((each) => curveFigure(each, chooseStep));
      const wide = tensors.map(([tensor, run]) => tensorFigure(tensor, run, comparing, chooseStep));
      const nodes = (figures) => figures.map((figure) => figure.node);
      const bands = element("small", {}, "median, 68%, 95% and all values");
      const parts = [
        present.length > 0 && summary(present[0].layer),
        ...evidence,
        ...nodes(bars),
        element(".curves", {}, nodes(small)),
        wide.length > 0 && element("h3", {}, "Distributions", bands),
        ...nodes(wide),
      ];
      return { parts, figures: [...bars, ...small, ...wide] };
    },
  };
}

function isTelling(key, series) {
  return series && (key !== "non-finite" || series.values.some((count) => count > 0));
}

function summary(layer) {
  const { type, kind, activation, followed_by, output_shape, parameters } = layer;
  const chips = [
    type,
    kind !== "other" && kind !== type.toLowerCase() && kind,
    activation !== type.toLowerCase() && activation,
    followed_by && `then ${followed_by}`,
    layer.parameter_count > 0 && counted(layer.parameter_count, "parameter"),
  ].map((text) => text && element("span.chip", {}, text));
  const rows = parameters.map(({ name, shape: sizes, dtype, trainable }) => [
    name,
    shape(sizes),
    element("small", {}, trainable ? dtype : `${dtype}, frozen`),
  ]);
  if (output_shape) rows.push(["output", shape(output_shape)]);
  return element(".summary", {}, element(".chips", {}, chips), facts(rows));
}
