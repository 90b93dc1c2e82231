// One run's heat map, and the legend of all of them.

import { element, fill } from "./dom.js";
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
  const [across, down] = [node.clientWidth / width, node.clientHeight / height];
  const roomy = down >= 10 && width * height < 10000;
  const map = {
    ...coloured(scale),
    z,
    x0: first + (stride - 1) / 2,
    dx: stride,
    xgap: roomy && across >= 16 ? 1 : 0,
    ygap: roomy ? 1 : 0,
  };
  const zeros = scale.kind === "size" ? pattern(".", "zero", "zero-dots") : null;
  const traces = [
    map,
    scale.kind !== "share" && patches(cells, 0, map, across, down, zeros),
    patches(cells, Infinity, map, across, down, pattern("/", "non-finite", "hatch")),
  ];
  return plot(node, traces.filter(Boolean), {
    xaxis: { range: [...axis.range], visible: false },
    yaxis: { range: [height - 0.5, -0.5], visible: false },
  });
}

export function createLegend() {
  const bar = element(".legend-bar");
  const swatches = element(".swatches");
  const swatch = (kind, text) => element("span", {}, element(`i.swatch.${kind}`), text);
  return {
    node: element(".legend", {}, bar, swatches),
    draw(scale) {
      const { kind, low, high, ticks } = scale;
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
function patches(cells, value, { xgap, ygap }, across, down, fillpattern) {
  const [x, y] = [[], []];
  const [insetX, insetY] = [xgap / across / 2, ygap / down / 2];
  const edge = (column) => cells.first - 0.5 + column * cells.stride;
  for (let row = 0; row < cells.height; row++) {
    for (let column = 0; column < cells.width; column++) {
      if (cells.value(row, column) !== value) continue;
      const left = edge(column + insetX);
      while (!xgap && column + 1 < cells.width && cells.value(row, column + 1) === value) column++;
      const right = edge(column + 1 - insetX);
      const [top, bottom] = [row - 0.5 + insetY, row + 0.5 - insetY];
      x.push(left, right, right, left, left, null);
      y.push(top, top, bottom, bottom, top, null);
    }
  }
  const paint = fillpattern ? { fillpattern } : { fillcolor: colour("none") };
  const line = { width: 0, simplify: false };
  const name = value ? "non-finite" : "zero";
  return x.length > 0 && { type: "scatter", mode: "lines", fill: "toself", name, x, y, line, ...paint };
}
