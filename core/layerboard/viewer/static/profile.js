// The depth profile: one step's values, row by row beside the map. A fault of depth is a slope.

import { colour, marks, plot } from "./plots.js";
import { decades } from "./scales.js";

// The chart overhangs the rows by this much, for its axis.
const AXIS_HEIGHT = 22;

/** `profiles` has each run's `color`, and its `cells` of one column. */
export function drawProfile(node, profiles, scale) {
  const { height } = profiles[0].cells;
  const rows = Array.from({ length: height }, (_, row) => row);
  const places = profiles.map(({ cells }) => rows.map((row) => scale.at(cells.value(row, 0))));
  const finite = places.flat().filter(Number.isFinite);
  const [least, most] = [Math.min(scale.low, ...finite), Math.max(scale.high, ...finite)];
  const [low, high] = [least - 0.06 * (most - least), most + 0.06 * (most - least)];
  const size = Math.min(Math.max(node.clientHeight / height - 2, 3), 7);

  const traces = profiles.flatMap(({ color }, run) => {
    const measured = rows.filter((row) => !Number.isNaN(places[run][row]));
    const x = measured.map((row) => (Number.isFinite(places[run][row]) ? places[run][row] : null));
    const edge = (place, at, ...style) => {
      const y = rows.filter((row) => places[run][row] === place);
      return marks(y.map(() => at), y, ...style, size + 1);
    };
    return [
      { ...marks(x, measured, "circle", color, size), mode: "lines+markers", line: { color, width: 1.5 } },
      edge(-Infinity, low, "circle-open", color),
      edge(Infinity, high, "x", colour("non-finite")),
    ];
  });
  const ticks = scale.kind === "share" ? scale.ticks : decades(least, most, 4);
  return plot(node, traces, {
    margin: [6, 6, AXIS_HEIGHT, 0],
    xaxis: { range: [low, high], ...ticks, side: "top", showline: true, ticks: "outside", ticklen: 3, tickangle: 0 },
    yaxis: { range: [height - 0.5, -0.5], visible: false },
  });
}
