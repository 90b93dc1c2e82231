// A loss curve the size of a word. It is plain SVG, as a table may have hundreds.

import { curveScale } from "./scales.js";

const [WIDTH, HEIGHT, INSET] = [120, 30, 3];

export function sparkline({ steps, values }) {
  const place = placing(values);
  const x = (at) =>
    INSET + ((WIDTH - 2 * INSET) * (steps[at] - steps[0])) / (steps.at(-1) - steps[0] || 1);
  const y = (value) => HEIGHT - INSET - (HEIGHT - 2 * INSET) * place(value);
  const line = Array.from(values, (value, at) => {
    if (!Number.isFinite(value)) return "";
    const point = `${x(at).toFixed(1)} ${y(value).toFixed(1)}`;
    return Number.isFinite(values[at - 1]) ? `L${point}` : `M${point}h0.1`;
  });
  const bad = values.findIndex((value) => !Number.isFinite(value));
  const chart = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, class: "sparkline" });
  const floor = shape("path", {
    d: `M${INSET} ${HEIGHT - INSET}H${WIDTH - INSET}`,
    class: "floor",
  });
  chart.append(floor, shape("path", { d: line.join("") }));
  if (bad >= 0) chart.append(shape("path", { d: `M${x(bad) - 3} 1l6 6m0 -6l-6 6`, class: "bad" }));
  return chart;
}

/** From a value to its height, 0 to 1. Where it can, it begins at zero, so a flat loss looks flat. */
function placing(values) {
  const finite = values.filter(Number.isFinite);
  const most = Math.max(...finite);
  if (finite.every((value) => value >= 0) && most <= 30 * finite[0])
    return (value) => value / (most || 1);
  const { low, high, place } = curveScale([values], { withOutliers: true });
  return (value) => (place(value) - low) / (high - low);
}

function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}
