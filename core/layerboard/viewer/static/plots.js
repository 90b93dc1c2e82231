// Plotly, dressed in the page's colours. It is given numbers only, never logged text.

import { fittedAcross, fittedDown } from "./ticks.js";

const FONT_SIZE = 11;
const STATIC = { staticPlot: true };
const INTERACTIVE = { displayModeBar: false, doubleClick: false, showTips: false };

export function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

/**
 * Draw at the node's own size. `margin` is the left, right, top and bottom one, in pixels. A label
 * of the x axis may reach `overhang` pixels into the side ones.
 */
export function plot(node, traces, { margin = [0, 0, 0, 0], overhang, xaxis, yaxis, ...layout }) {
  const [l, r, t, b] = margin;
  const [width, height] = [Math.max(node.clientWidth, 10), Math.max(node.clientHeight, 10)];
  const family = getComputedStyle(document.body).fontFamily;
  const font = `${FONT_SIZE}px ${family}`;
  const axis = {
    type: "linear",
    zeroline: false,
    showline: false,
    ticks: "",
    tickangle: 0,
    automargin: false,
    fixedrange: true,
    gridcolor: colour("grid"),
    tickcolor: colour("line"),
    linecolor: colour("line"),
    ticklabeloverflow: "allow",
  };
  const dressed = {
    width,
    height,
    margin: { l, r, t, b, autoexpand: false },
    font: { family, size: FONT_SIZE, color: colour("muted") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    showlegend: false,
    xaxis: { ...axis, ...fittedAcross(xaxis, width - l - r, [overhang ?? l, overhang ?? r], font) },
    yaxis: { ...axis, ticklabelstandoff: 4, ...fittedDown(yaxis, height - t - b, l - 5, font) },
    ...layout,
  };
  return Plotly.react(node, traces, dressed, layout.dragmode ? INTERACTIVE : STATIC);
}

/** Empty a node, and free the charts in it. */
export function clear(node) {
  for (const chart of node.querySelectorAll(".js-plotly-plot")) Plotly.purge(chart);
  node.replaceChildren();
}

export function marks(x, y, symbol, color, size = 6) {
  const marker = { symbol, color, size, line: { color, width: symbol === "x-thin" ? 2 : 1 } };
  return { type: "scatter", mode: "markers", x, y, marker, cliponaxis: false, hoverinfo: "skip" };
}

/** A triangle at the edge for each point beyond the scale, and a cross for each that `isBad`. */
export function exceptions(positions, values, scale, color, isBad) {
  const where = (test) => positions.filter((_, at) => test(values[at], at));
  const row = (x, y, ...style) =>
    marks(
      x,
      x.map(() => y),
      ...style,
    );
  const beyond = (side) => where((value) => Number.isFinite(value) && scale.side(value) === side);
  return [
    row(beyond(1), scale.high, "triangle-up", color),
    row(beyond(-1), scale.low, "triangle-down", color),
    row(where(isBad), scale.high, "x-thin", colour("non-finite")),
  ].filter((trace) => trace.x.length);
}

export function curve(positions, values, scale, color, dash = "solid") {
  const y = Array.from(values, (value) => (Number.isFinite(value) ? scale.place(value) : null));
  const mode = y.filter((value) => value !== null).length < 3 ? "lines+markers" : "lines";
  const line = { color, width: 1.5, dash };
  return { type: "scatter", mode, x: positions, y, line, marker: { color, size: 5 } };
}

export function cursor(position) {
  const line = { color: colour("muted"), width: 1, dash: "dot" };
  return { type: "line", x0: position, x1: position, yref: "paper", y0: 0, y1: 1, line };
}
