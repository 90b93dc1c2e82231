// The board: a row for each layer or block, through the names, the heat maps and the depth profile.

import { createColumn } from "./column.js";
import { element, fill, memo } from "./dom.js";
import { fold, isDeep, unfolded } from "./folding.js";
import { counted, whole } from "./format.js";
import { createLegend } from "./heatmap.js";
import { matcher } from "./matching.js";
import { createProfile } from "./profile.js";
import { LINE_HEIGHT, createRows, labelWidths } from "./rows.js";
import { colourScale, curveScale } from "./scales.js";

const [THINNEST_ROW, THICKEST_ROW] = [3, 140];
const BODY_MARGINS = 12;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
// Findings about the data or the whole model have their evidence in the Training panel.
const NO_LAYERS = ["(data)", "(root)"];

export function createBoard(actions) {
  const [title, extent, meaning] = [element("span"), element("small"), element("p")];
  const folded = element("input", {
    type: "checkbox",
    onchange: () => actions.choose({ folded: folded.checked, toggled: new Map() }),
  });
  const folding = element("label", {}, folded, "Fold blocks");
  const heading = element("", {}, element("h2", {}, title, extent), folding);
  const caption = element(".caption", {}, heading, meaning);
  const unzoom = element(
    "button.link",
    { onclick: () => actions.choose({ zoom: null }) },
    "Show all steps",
  );
  const legend = createLegend();
  const rowMarks = createRows(actions);
  const columns = [0, 1].map((number) => createColumn(number, actions));
  const profile = createProfile(actions, move);
  const [heads, bodies] = ["head", "body"].map((part) =>
    [...columns, profile].map((each) => each[part]),
  );
  const head = element(
    ".board-head",
    {},
    element(".corner", {}, unzoom, element("span", {}, "step")),
    heads,
  );
  const body = element(".board-body", {}, rowMarks.labels, bodies, rowMarks.highlights);
  const board = element(".board", { tabIndex: 0, ariaLabel: "Layers by steps" }, head, body);
  const blank = element("p.blank");
  const header = element("header", {}, caption, legend.node);
  let shown, scrolledFor;

  const valuesOf = (series) => series.map((each) => each?.values ?? []);
  const scaleOf = memo((kind, ...maps) => colourScale(kind, valuesOf(maps)));
  const lossScaleOf = memo((...losses) => curveScale(valuesOf(losses)));
  const layoutOf = memo(arrange);
  const paintLegend = memo(legend.draw);

  // The keys work wherever the focus is, unless they mean something else there.
  document.addEventListener("keydown", (event) => {
    const isModified = event.altKey || event.ctrlKey || event.metaKey || event.shiftKey;
    const isTaken = event.target.closest?.("select, [type=search], .details");
    if (isModified || isTaken || !board.offsetWidth || !shown) return;
    if (event.key === "End") actions.choose({ step: null, zoom: null });
    else if (ARROWS[event.key]) move(...ARROWS[event.key]);
    else return;
    event.preventDefault();
  });
  // A label is replaced when it is chosen, and would take the keyboard's focus with it.
  rowMarks.labels.onclick = () => board.focus({ preventScroll: true });

  function move(samples, layers) {
    const { names, view } = shown;
    const step = view.axis.stepAt(view.axis.nearest(view.step) + samples);
    const layer = names[names.indexOf(view.layer) + layers] ?? view.layer;
    actions.choose(samples ? { step } : { layer, section: null });
  }

  function describe({ measure, runs, filter, zoom, folded: isFolded }, { names, total }) {
    const some = names.length < total && `${whole(names.length)} of `;
    const clipped = measure.key === "gradients" && runs.some((run) => run.overview.clipped);
    fill(title, measure.title);
    fill(extent, some, counted(total, "layer"));
    fill(meaning, measure.meaning, clipped && ", after any clipping");
    [folded.checked, folding.hidden, unzoom.hidden] = [isFolded, !isDeep(names), !zoom];
    fill(blank, total ? `No layer that has this measure matches “${filter}”.` : measure.missing);
    board.hidden = legend.node.hidden = !names.length;
    blank.hidden = !board.hidden;
  }

  /** Size the columns and the rows, and return the height of a row. */
  function fit(view, layout) {
    const { names, types } = labelWidths(layout, view.types);
    board.style.setProperty("--labels", `${names + types}px`);
    board.style.setProperty("--types", `${types}px`);
    board.style.setProperty("--runs", view.runs.length);
    columns.forEach((column, at) => (column.head.hidden = column.body.hidden = !view.runs[at]));
    const room = board.clientHeight - head.offsetHeight - BODY_MARGINS;
    // Every row has room for its name, unless the user has asked for all layers at once.
    const thinnest = !view.folded && isDeep(layout.names) ? THINNEST_ROW : LINE_HEIGHT;
    const rowHeight = Math.min(Math.max(room / layout.rows.length, thinnest), THICKEST_ROW);
    body.style.height = `${rowHeight * layout.rows.length}px`;

    // Only a new choice or size scrolls the board, never a new drawing of the same one.
    const top = layout.rowOf.get(view.layer) * rowHeight;
    const { layer, folded, jumps, run, other, measure, filter } = view;
    const choice = JSON.stringify([layer, folded, jumps, run, other, measure.key, filter, room]);
    const isNew = choice !== scrolledFor;
    scrolledFor = choice;
    if (isNew && (top < board.scrollTop || top + rowHeight > board.scrollTop + room + 1))
      board.scrollTop = top - room / 2;
    return rowHeight;
  }

  async function draw(view) {
    const { runs, measure, filter, folded, toggled, types, theme } = view;
    const maps = runs.map((run) => run.map);
    const layout = layoutOf(filter, folded, toggled, JSON.stringify(marked(view)), types, ...maps);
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

/** The layers that get a row even with no value (`wanted`), and those that are never folded away. */
function marked({ runs, measure, revealed }) {
  const findings = runs.flatMap((run) => run.overview.findings);
  const named = (some) =>
    some.flatMap(({ layer, also_in }) => [layer, ...also_in]).filter((n) => !NO_LAYERS.includes(n));
  // A layer may be sick for having no gradient at all.
  const shownHere = findings.filter((finding) => finding.measure === measure.key);
  const hasValues = runs.some((run) => run.map.layers.length);
  const wanted = named(hasValues && !measure.needs ? findings : shownHere);
  if (measure.key === "gradients") wanted.push(...runs.flatMap((run) => run.overview.disconnected));
  if (hasValues) wanted.push(revealed);
  return { wanted, pinned: findings.map(({ layer }) => layer), revealed };
}

/** `marks` is what `marked` gives, as JSON. */
function arrange(filter, folded, toggled, marks, types, ...maps) {
  const { wanted, pinned, revealed } = JSON.parse(marks);
  const present = new Set([...maps.flatMap((map) => map.layers), ...wanted]);
  const all = [...types.keys()].filter((name) => present.has(name));
  const matches = matcher(filter);
  const names = all.filter((name) => matches(name, types.get(name) ?? ""));
  const choices = { toggled, pinned: new Set(pinned), revealed };
  const { rows, opened } = folded ? fold(names, choices) : unfolded(names);
  const rowOf = new Map(rows.flatMap(({ layers }, row) => layers.map((name) => [name, row])));
  return { names, total: all.length, rows, opened, rowOf };
}
