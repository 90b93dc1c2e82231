// One run's column of the board: its loss, its heat map, and the marks on them.

import { Cells } from "./cells.js";
import { element, ending, fill, hideTooltip, memo, pointerShare, showTooltip } from "./dom.js";
import { counted, measured, whole } from "./format.js";
import { drawHeatMap } from "./heatmap.js";
import { createLoss } from "./loss.js";
import { colour } from "./plots.js";
import { StepAxis } from "./steps.js";

const [THINNEST_COLUMN, LOWEST_TEXT] = [2, 12];

export function createColumn(number, actions) {
  const title = element(".run-title");
  const loss = createLoss(actions.choose);
  const lossCursor = element(".cursor");
  const chart = element(".heat-map");
  const overlay = element(".overlay");
  const body = element(".cells", {}, chart, overlay);
  let shown;

  const axisOf = memo((map, zoom) => new StepAxis(map.steps, zoom));
  const cellsOf = memo((map, rows, scale, { first, last }, width) => {
    return new Cells(map, rows, scale, first, last, Math.max(width / THINNEST_COLUMN, 1));
  });
  // The size and the theme are not drawn from, but a change of either calls for a new drawing.
  const paintMap = memo((cells, axis, scale) => drawHeatMap(chart, cells, axis, scale));
  const paintLoss = memo((overview, axis, scale) => {
    return loss.draw(overview, axis, scale, colour(`run-${number}`), number === 0);
  });

  function cellAt(event) {
    const { x, y } = pointerShare(event, body);
    const row = Math.floor(y * shown.rows.length);
    const sample = shown.axis.first + Math.floor(x * shown.axis.length);
    return { row: shown.rows[row], ...shown.cells.at(row, sample) };
  }

  body.onpointerleave = hideTooltip;
  body.onpointermove = (event) => {
    showTooltip(event, describeCell(cellAt(event), shown.measure, shown.run.overview));
  };
  body.onclick = (event) => {
    const { row, layer = row.layers[0], step } = cellAt(event);
    actions.inspect({ layer, step });
  };
  body.ondblclick = (event) => {
    const { key } = cellAt(event).row;
    if (key) actions.toggle(key, true);
  };

  return {
    head: element(".run-head", {}, title, loss.node, lossCursor),
    body,
    /** Returns the position of the chosen `sample`, and a promise of being `drawn`. */
    draw(run, { rows, rowOf, scale, lossScale }, { measure, step, zoom, theme, comparing }) {
      const [width, height] = [body.clientWidth, body.clientHeight];
      const axis = axisOf(run.map, zoom);
      const cells = cellsOf(run.map, rows, scale, axis, width);
      shown = { run, rows, axis, cells, measure };
      const { spikes } = run.overview;
      fill(
        title,
        comparing && element("b", {}, element(`i.dot.run-${number}`), ending(run.name)),
        element("span.tag", {}, run.overview.loss?.tag ?? "loss"),
        spikes.length > 0 && element("span.spikes", {}, counted(spikes.length, "spike")),
      );

      const along = (position) => `${100 * axis.share(position)}%`;
      const inView = (position) => position >= axis.first && position <= axis.last;
      const sample = axis.nearest(step);
      const pins = run.overview.findings.toReversed().map((finding) => {
        const [row, at] = [rowOf.get(finding.layer), axis.nearest(finding.sampled_step)];
        if (row === undefined || !inView(at)) return null;
        const style = { left: along(at), top: `${(100 * (row + 0.5)) / rows.length}%` };
        return element("i.badge.pin", { style, dataset: { severity: finding.severity } });
      });
      Object.assign(lossCursor, { hidden: !inView(sample) }).style.left = along(sample);
      overlay.classList.toggle("thin", height / rows.length < 32);
      fill(overlay, gaps(rows, run, measure, height), lossCursor.cloneNode(), pins);
      const drawn = Promise.all([
        paintMap(cells, axis, scale, height, theme),
        paintLoss(run.overview, axis, lossScale, width, theme),
      ]);
      return { sample, drawn };
    },
  };
}

/** Words in each row that has no value at all. */
function gaps(rows, { map, overview }, measure, height) {
  if (height / rows.length < LOWEST_TEXT) return [];
  const [known, cut] = [new Set(map.layers), new Set(overview.disconnected)];
  return rows.map(({ layers }, row) => {
    if (layers.some((name) => known.has(name))) return null;
    const isCut = measure.key === "gradients" && layers.some((name) => cut.has(name));
    const style = { top: `${(100 * (row + 0.5)) / rows.length}%` };
    return element("span.gap", { style }, isCut ? "no gradient" : "not measured");
  });
}

export function describeCell({ row, layer, step, value }, measure, overview) {
  const overflowed = Number.isNaN(value) && overview.overflows.includes(step);
  const text = overflowed ? "skipped by the loss scaler" : measured(value, measure.scale);
  return [
    element("code", {}, layer ?? row.label),
    element("", {}, `${measure.title} `, element("b", {}, text), ` at step ${whole(step)}`),
    row.key &&
      layer &&
      element("small", {}, `The most extreme of ${row.layers.length} in ${row.label}`),
  ];
}
