// The board: a row for each layer or block, through the names, the heat maps and the depth profile.

import { Cells } from "./cells.js";
import { createColumn, describeCell } from "./column.js";
import { element, fill, hideTooltip, memo, pointerShare, showTooltip } from "./dom.js";
import { fold, matcher, merged, unfolded } from "./folding.js";
import { counted, whole } from "./format.js";
import { createLegend } from "./heatmap.js";
import { drawLabels, labelsWidth } from "./labels.js";
import { colour } from "./plots.js";
import { drawProfile } from "./profile.js";
import { colourScale, curveScale } from "./scales.js";

const [THINNEST_ROW, THICKEST_ROW] = [3, 96];
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export function createBoard(actions) {
  const caption = element(".caption");
  const legend = createLegend();
  const labels = element(".labels");
  const columns = [0, 1].map((number) => createColumn(number, actions));
  const stepper = element(".stepper");
  const chart = element(".profile");
  const profile = element(".profile-frame", {}, chart);
  const highlights = element(".highlights");
  const head = element(".board-head", {}, element(".corner", {}, "step"), columns.map((each) => each.head), stepper);
  const body = element(".board-body", {}, labels, columns.map((each) => each.body), profile, highlights);
  const board = element(".board", { tabIndex: 0, ariaLabel: "Layers by steps" }, head, body);
  const blank = element("p.blank");
  const node = element("section.card.map", {}, element("header", {}, caption, legend.node), board, blank);
  let shown;

  const scaleOf = memo((kind, ...maps) => colourScale(kind, maps.map((map) => map.values)));
  const lossScaleOf = memo((...losses) => curveScale(losses.map((loss) => loss?.values ?? [])));
  const rowsOf = memo(arrange);
  const paintLegend = memo(legend.draw);

  function move(samples, layers) {
    const { names, profiles, view } = shown;
    const [{ cells }] = profiles;
    const step = cells.map.steps[cells.first + samples] ?? view.step;
    const layer = names[names.indexOf(view.layer) + layers] ?? view.layer;
    actions.choose(samples ? { step } : { layer });
  }

  function profileAt(event) {
    const row = Math.floor(pointerShare(event, profile).y * shown.rows.length);
    return shown.profiles.map(({ cells }) => ({ row: shown.rows[row], ...cells.at(row, cells.first) }));
  }

  board.onkeydown = (event) => {
    if (!ARROWS[event.key]) return;
    event.preventDefault();
    board.focus({ preventScroll: true });
    move(...ARROWS[event.key]);
  };
  profile.onpointerleave = hideTooltip;
  profile.onpointermove = (event) => {
    const { measure, runs } = shown.view;
    showTooltip(event, profileAt(event).flatMap((cell, at) => describeCell(cell, measure, runs[at].overview)));
  };
  profile.onclick = (event) => {
    const [{ row, layer = row.layers[0] }] = profileAt(event);
    actions.choose({ layer });
  };

  function drawStepper(step, zoom) {
    const button = (text, title, onclick) => element("button.small", { title, onclick }, text);
    fill(
      stepper,
      element("b", {}, "Depth profile"),
      element(
        "",
        {},
        button("‹", "Previous sample", () => move(-1, 0)),
        element("output", {}, `step ${whole(step)}`),
        button("›", "Next sample", () => move(1, 0)),
      ),
      zoom && element("button.link", { onclick: () => actions.choose({ zoom: null }) }, "Show all steps"),
    );
  }

  function drawRows(layout, view, rowHeight) {
    const severities = new Map();
    for (const { layer, severity } of view.runs.flatMap((run) => run.overview.findings)) {
      const row = layout.rowOf.get(layer);
      if (row !== undefined && (severities.get(row) ?? "info") === "info") severities.set(row, severity);
    }
    const selected = layout.rowOf.get(view.layer) ?? -1;
    drawLabels(labels, layout, rowHeight, severities, selected, actions);
    const band = (row, selector, dataset) => {
      const style = { top: `${row * rowHeight}px`, height: `${rowHeight}px` };
      return element(selector, { style, dataset });
    };
    fill(
      highlights,
      [...severities].map(([row, severity]) => band(row, ".sick", { severity })),
      selected >= 0 && band(selected, ".selected"),
    );
    if (view.layer !== shown?.view.layer && selected >= 0) reveal(selected * rowHeight);
  }

  function reveal(top) {
    const room = board.clientHeight - head.offsetHeight;
    if (top < board.scrollTop || top > board.scrollTop + room - 8) board.scrollTop = top - room / 2;
  }

  async function draw(view) {
    const { runs, measure, filter, folded, toggled, zoom, theme } = view;
    const sick = runs.flatMap((run) => run.overview.findings.map((finding) => finding.layer));
    const maps = runs.map((run) => run.map);
    const layout = rowsOf(filter, folded, toggled, JSON.stringify(sick), view.types, ...maps);
    const { names, rows, total } = layout;
    const some = names.length < total ? `${whole(names.length)} of ` : "";
    fill(caption, element("h2", {}, measure.title), `${measure.meaning} · ${some}${counted(total, "layer")}`);
    board.hidden = legend.node.hidden = !rows.length;
    blank.hidden = !board.hidden;
    fill(blank, total ? `No layer that has this measure matches “${filter}”.` : measure.missing);
    if (!rows.length) return;

    board.style.setProperty("--labels", `${labelsWidth(layout)}px`);
    board.style.setProperty("--runs", runs.length);
    columns.forEach((column, at) => (column.head.hidden = column.body.hidden = !runs[at]));
    const room = board.clientHeight - head.offsetHeight - 12;
    const rowHeight = Math.min(Math.max(room / rows.length, THINNEST_ROW), THICKEST_ROW);
    body.style.height = `${rowHeight * rows.length}px`;
    drawRows(layout, view, rowHeight);

    const scale = scaleOf(measure.scale, ...maps);
    const lossScale = lossScaleOf(...runs.map((run) => run.overview.loss));
    const drawings = runs.map((run, at) => columns[at].draw(run, { ...layout, scale, lossScale }, view));
    const profiles = drawings.map(({ sample }, at) => ({
      color: colour(`run-${at}`),
      cells: new Cells(maps[at], rows, scale, sample, sample, 1),
    }));
    shown = { view, names, rows, profiles };
    drawStepper(maps[0].steps[drawings[0].sample], zoom);
    await Promise.all([
      ...drawings.map(({ drawn }) => drawn),
      drawProfile(chart, profiles, scale),
      paintLegend(scale, theme),
    ]);
  }

  return { node, draw };
}

function arrange(filter, folded, toggled, sick, types, ...maps) {
  const all = merged(maps.map((map) => map.layers));
  const matches = matcher(filter);
  const names = all.filter((name) => matches(name, types.get(name) ?? ""));
  const pinned = new Set(JSON.parse(sick));
  const { rows, opened } = folded ? fold(names, { toggled, pinned }) : unfolded(names);
  const rowOf = new Map(rows.flatMap(({ layers }, row) => layers.map((name) => [name, row])));
  return { names, total: all.length, rows, opened, rowOf };
}
