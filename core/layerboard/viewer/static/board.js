// The board: a row for each layer or block, through the names, the heat maps and the depth profile.

import { createColumn } from "./column.js";
import { element, fill, memo } from "./dom.js";
import { fold, matcher, merged, unfolded } from "./folding.js";
import { counted, whole } from "./format.js";
import { createLegend } from "./heatmap.js";
import { createProfile } from "./profile.js";
import { createRows, labelsWidth } from "./rows.js";
import { colourScale, curveScale } from "./scales.js";

const [THINNEST_ROW, THICKEST_ROW] = [3, 140];
const BODY_MARGINS = 12;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export function createBoard(actions) {
  const caption = element(".caption");
  const legend = createLegend();
  const rowMarks = createRows(actions);
  const columns = [0, 1].map((number) => createColumn(number, actions));
  const profile = createProfile(actions, move);
  const [heads, bodies] = ["head", "body"].map((part) =>
    [...columns, profile].map((each) => each[part]),
  );
  const head = element(".board-head", {}, element(".corner", {}, "step"), heads);
  const body = element(".board-body", {}, rowMarks.labels, bodies, rowMarks.highlights);
  const board = element(".board", { tabIndex: 0, ariaLabel: "Layers by steps" }, head, body);
  const blank = element("p.blank");
  const header = element("header", {}, caption, legend.node);
  let shown;

  const valuesOf = (series) => series.map((each) => each?.values ?? []);
  const scaleOf = memo((kind, ...maps) => colourScale(kind, valuesOf(maps)));
  const lossScaleOf = memo((...losses) => curveScale(valuesOf(losses)));
  const layoutOf = memo(arrange);
  const paintLegend = memo(legend.draw);

  board.onkeydown = (event) => {
    if (!ARROWS[event.key]) return;
    event.preventDefault();
    move(...ARROWS[event.key]);
  };
  // A label is replaced when it is chosen, and would take the keyboard's focus with it.
  rowMarks.labels.onclick = () => board.focus({ preventScroll: true });

  function move(samples, layers) {
    const { names, view } = shown;
    const step = view.axis.stepAt(view.axis.nearest(view.step) + samples);
    const layer = names[names.indexOf(view.layer) + layers] ?? view.layer;
    actions.choose(samples ? { step } : { layer });
  }

  function describe({ measure, runs, filter }, { names, total }) {
    const some = names.length < total && `${whole(names.length)} of `;
    const title = element(
      "h2",
      {},
      measure.title,
      element("small", {}, some, counted(total, "layer")),
    );
    const clipped = measure.key === "gradients" && runs.some((run) => run.overview.clipped);
    fill(caption, title, measure.meaning, clipped && ", after any clipping");
    fill(blank, total ? `No layer that has this measure matches “${filter}”.` : measure.missing);
    board.hidden = legend.node.hidden = !names.length;
    blank.hidden = !board.hidden;
  }

  /** Size the columns and the rows, and return the height of a row. */
  function fit(view, layout) {
    board.style.setProperty("--labels", `${labelsWidth(layout)}px`);
    board.style.setProperty("--runs", view.runs.length);
    columns.forEach((column, at) => (column.head.hidden = column.body.hidden = !view.runs[at]));
    const room = board.clientHeight - head.offsetHeight - BODY_MARGINS;
    const rowHeight = Math.min(Math.max(room / layout.rows.length, THINNEST_ROW), THICKEST_ROW);
    body.style.height = `${rowHeight * layout.rows.length}px`;

    // Only a new choice scrolls the board, never a new drawing of the same one.
    const top = layout.rowOf.get(view.layer) * rowHeight;
    const isNew = ["layer", "folded", "jumps"].some((key) => view[key] !== shown?.view[key]);
    if (isNew && (top < board.scrollTop || top > board.scrollTop + room))
      board.scrollTop = top - room / 2;
    return rowHeight;
  }

  async function draw(view) {
    const { runs, measure, filter, folded, toggled, types, theme } = view;
    const findings = runs.flatMap((run) => run.overview.findings);
    const sick = findings.map((finding) => [finding.layer, finding.measure === measure.key]);
    const maps = runs.map((run) => run.map);
    const layout = layoutOf(filter, folded, toggled, JSON.stringify(sick), types, ...maps);
    describe(view, layout);
    if (board.hidden) return;
    rowMarks.draw(layout, fit(view, layout), view);

    const scale = scaleOf(measure.scale, ...maps);
    const lossScale = lossScaleOf(...runs.map((run) => run.overview.loss));
    const shared = { ...layout, scale, lossScale };
    const drawings = runs.map((run, at) => columns[at].draw(run, shared, view));
    const samples = drawings.map(({ sample }) => sample);
    shown = { view, names: layout.names };
    await Promise.all([
      ...drawings.map(({ drawn }) => drawn),
      profile.draw(samples, shared, view),
      paintLegend(scale, theme, legend.node.clientWidth),
    ]);
  }

  return { node: element("section.card.map", {}, header, board, blank), draw };
}

/** `sick` is JSON: each finding's layer, and whether this is the measure that shows it. */
function arrange(filter, folded, toggled, sick, types, ...maps) {
  const measured = merged(maps.map((map) => map.layers));
  // A layer may be sick for having no gradient at all, and still needs a row to be seen in.
  const shownHere = JSON.parse(sick).flatMap(([layer, isShown]) => (isShown ? [layer] : []));
  const wanted = new Set([...measured, ...shownHere]);
  const all = merged([measured, [...types.keys()].filter((name) => wanted.has(name))]);
  const matches = matcher(filter);
  const names = all.filter((name) => matches(name, types.get(name) ?? ""));
  const pinned = new Set(JSON.parse(sick).map(([layer]) => layer));
  const { rows, opened } = folded ? fold(names, { toggled, pinned }) : unfolded(names);
  const rowOf = new Map(rows.flatMap(({ layers }, row) => layers.map((name) => [name, row])));
  return { names, total: all.length, rows, opened, rowOf };
}
