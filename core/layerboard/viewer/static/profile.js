// The depth profile: one step's values, row by row beside the map. A fault of depth is a slope.

import { Cells } from "./cells.js";
import { describeCell } from "./column.js";
import { element, fill, hideTooltip, pointerShare, showTooltip } from "./dom.js";
import { whole } from "./format.js";
import { colour, marks, plot } from "./plots.js";
import { decades } from "./scales.js";

/** `move(samples, layers)` chooses a neighbouring sample. */
export function createProfile({ choose, inspect }, move) {
  const button = (text, title, by) =>
    element("button.small", { title, onclick: () => move(by, 0) }, text);
  const step = element("output");
  const steps = element(
    "",
    {},
    button("‹", "Previous sample", -1),
    step,
    button("›", "Next sample", 1),
  );
  const latest = element(
    "button.latest",
    {
      title: "Go to the latest sample, and stay on it as the run goes on",
      onclick: () => choose({ step: null, zoom: null }),
    },
    "Latest",
  );
  const elsewhere = element("small");
  const title = element("b", {}, "Depth profile");
  const stepper = element(".stepper", {}, title, steps, latest, elsewhere);
  const [chart, axis] = [element(".profile"), element(".profile-axis")];
  const body = element(".profile-frame", {}, chart);
  let shown;

  function cellsAt(event) {
    const row = Math.floor(pointerShare(event, body).y * shown.rows.length);
    return shown.profiles.map(({ cells }) => ({
      row: shown.rows[row],
      ...cells.at(row, cells.first),
    }));
  }

  body.onpointerleave = hideTooltip;
  body.onpointermove = (event) => {
    const { measure, runs } = shown.view;
    const lines = cellsAt(event).flatMap((cell, at) =>
      describeCell(cell, measure, runs[at].overview),
    );
    showTooltip(event, lines);
  };
  body.onclick = (event) => {
    const [{ row, layer = row.layers[0] }] = cellsAt(event);
    inspect({ layer });
  };

  return {
    head: element(".profile-head", {}, stepper, axis),
    body,
    /** `samples` has the position of each run's chosen sample. */
    draw(samples, { rows, scale }, view) {
      const profiles = samples.map((sample, at) => ({
        color: colour(`run-${at}`),
        cells: new Cells(view.runs[at].map, rows, scale, sample, sample, 1),
      }));
      shown = { rows, profiles, view };
      fill(step, `step ${whole(view.namedStep)}`);
      // One of two runs may have no sample at that step.
      const own = samples.map((sample, at) => view.runs[at].map.steps[sample]);
      const odd = own.findIndex((each) => each !== view.namedStep);
      fill(elsewhere, odd >= 0 && [element(`i.dot.run-${odd}`), `at step ${whole(own[odd])}`]);
      elsewhere.hidden = odd < 0;
      latest.ariaPressed = view.isFollowing;
      return drawLines(chart, axis, profiles, scale);
    },
  };
}

/** The axis has a node of its own, which stays in view when the rows scroll. */
function drawLines(node, axisNode, profiles, scale) {
  const { height } = profiles[0].cells;
  const rows = Array.from({ length: height }, (_, row) => row);
  const places = profiles.map(({ cells }) => rows.map((row) => scale.at(cells.value(row, 0))));
  const finite = places.flat().filter(Number.isFinite);
  const [least, most] = [Math.min(scale.low, ...finite), Math.max(scale.high, ...finite)];
  const [low, high] = [least - 0.06 * (most - least), most + 0.06 * (most - least)];
  const size = Math.min(Math.max(node.clientHeight / height - 3, 2), 6);

  const traces = profiles.flatMap(({ color }, run) => {
    const measured = rows.filter((row) => !Number.isNaN(places[run][row]));
    const x = measured.map((row) => (Number.isFinite(places[run][row]) ? places[run][row] : null));
    const edge = (place, at, ...style) => {
      const y = rows.filter((row) => places[run][row] === place);
      return marks(
        y.map(() => at),
        y,
        ...style,
        size,
      );
    };
    return [
      {
        ...marks(x, measured, "circle", color, size),
        mode: "lines+markers",
        line: { color, width: 1.5 },
      },
      edge(-Infinity, low, "circle-open", color),
      edge(Infinity, high, "x-thin", colour("non-finite")),
    ];
  });
  const ticks = scale.kind === "share" || scale.isEmpty ? scale.ticks : decades(least, most, 4);
  const xaxis = { range: [low, high], ...ticks, ticklen: 3 };
  return Promise.all([
    plot(node, traces, {
      margin: [6, 12, 0, 0],
      xaxis: { ...xaxis, showticklabels: false },
      yaxis: { range: [height - 0.5, -0.5], visible: false },
    }),
    plot(axisNode, [{ x: [], y: [] }], {
      margin: [6, 12, 4, 22],
      xaxis: { ...xaxis, showline: true, ticks: "outside", showgrid: false },
      yaxis: { visible: false },
    }),
  ]);
}
