// One run's heat map, and the legend of all of them.

import { element, fill } from "./dom.js";
import { number } from "./format.js";
import { colour, plot } from "./plots.js";

const LEGEND_STEPS = 64;

export function drawHeatMap(node, cells, axis, scale) {
  const { width, height, stride, first } = cells;
  const z = Array.from({ length: height }, (_, row) => {
    const line = new Array(width);
    for (let column = 0; column < width; column++) {
      const place = scale.at(cells.value(row, column));
      line[column] = Number.isFinite(place) ? place : null;
    }
    return line;
  });
  const rowHeight = node.clientHeight / height;
  const ygap = rowHeight >= 20 ? 1 : 0;
  const inset = ygap / rowHeight / 2;
  const zeros = scale.kind === "size" ? pattern(".", "zero", "zero-dots") : null;
  const traces = [
    { ...coloured(scale), z, x0: first + (stride - 1) / 2, dx: stride, ygap },
    scale.kind !== "share" && patches(cells, 0, inset, zeros),
    patches(cells, Infinity, inset, pattern("/", "non-finite", "hatch")),
  ];
  return plot(node, traces.filter(Boolean), {
    xaxis: { range: [...axis.range], visible: false },
    yaxis: { range: [height - 0.5, -0.5], visible: false },
  });
}

export function createLegend() {
  const bar = element(".legend-bar");
  const [below, above] = [element(".beyond"), element(".beyond")];
  const swatches = element(".swatches");
  const swatch = (kind, text) => element("span", {}, element(`i.swatch.${kind}`), text);
  return {
    node: element(".legend", {}, below, bar, above, swatches),
    draw(scale) {
      const { kind, low, high, ticks, beyond } = scale;
      bar.classList.toggle("unused", Boolean(scale.isEmpty));
      fill(below, beyond[0] && `down to ${number(beyond[0], 1)} ◂`);
      fill(above, beyond[1] && `▸ up to ${number(beyond[1], 1)}`);
      fill(
        swatches,
        kind === "size" && swatch("zero", "exactly 0"),
        kind === "count" ? swatch("none", "none") : swatch("non-finite", "NaN or ∞"),
      );
      const dx = (high - low) / LEGEND_STEPS;
      const ramp = Array.from({ length: LEGEND_STEPS }, (_, at) => low + (at + 0.5) * dx);
      return plot(bar, [{ ...coloured(scale), z: [ramp], x0: ramp[0], dx }], {
        margin: [16, 16, 4, 20],
        xaxis: { range: [low, high], ...ticks, ticks: "outside", ticklen: 3, showgrid: false },
        yaxis: { visible: false },
      });
    },
  };
}

function coloured({ colours, low, high }) {
  return { type: "heatmap", colorscale: colours, zmin: low, zmax: high, showscale: false };
}

/** A texture as well as a colour, so that it stands out with any colour vision. */
function pattern(shape, ground, ink) {
  const colours = { bgcolor: colour(ground), fgcolor: colour(ink) };
  return { shape, size: 7, solidity: shape === "." ? 0.12 : 0.25, fgopacity: 1, ...colours };
}

/** The cells that hold a value which has no place on the scale, as rectangles. */
function patches(cells, value, inset, fillpattern) {
  const [x, y] = [[], []];
  const edge = (column) => cells.first - 0.5 + column * cells.stride;
  for (let row = 0; row < cells.height; row++) {
    for (let column = 0; column < cells.width; column++) {
      if (cells.value(row, column) !== value) continue;
      const left = edge(column);
      while (column + 1 < cells.width && cells.value(row, column + 1) === value) column++;
      const right = edge(column + 1);
      const [top, bottom] = [row - 0.5 + inset, row + 0.5 - inset];
      x.push(left, right, right, left, left, null);
      y.push(top, top, bottom, bottom, top, null);
    }
  }
  const paint = fillpattern ? { fillpattern } : { fillcolor: colour("none") };
  const line = { width: 0, simplify: false };
  const name = value ? "non-finite" : "zero";
  return (
    x.length > 0 && { type: "scatter", mode: "lines", fill: "toself", name, x, y, line, ...paint }
  );
}
