// The names beside the map. Where rows are thinner than text, those that matter most get one.

import { element, fill } from "./dom.js";
import { counted } from "./format.js";

const LINE_HEIGHT = 14;

/** `severities` is by row, and `selected` is a row. */
export function drawLabels(node, { rows, opened }, rowHeight, severities, selected, actions) {
  const apart = Math.ceil(LINE_HEIGHT / rowHeight);
  const regular = rows.map((_, row) => row).filter((row) => row % apart === 0);
  const blocked = new Set();
  const labelled = [selected, ...severities.keys(), ...regular].filter((row) => {
    if (row < 0 || blocked.has(row)) return false;
    for (let near = row - apart + 1; near < row + apart; near++) blocked.add(near);
    return true;
  });

  const label = (row) => {
    const { key, label, layers } = rows[row];
    const button = element(
      "button.label",
      {
        title: key ? `${label}: ${counted(layers.length, "layer")}. Click to open.` : label,
        style: { top: `${(row + 0.5) * rowHeight}px` },
        dataset: { severity: severities.get(row) ?? "" },
        ariaCurrent: String(row === selected),
        onclick: () => (key ? actions.toggle(key, true) : actions.choose({ layer: label })),
      },
      severities.has(row) && element("i.badge", { ariaHidden: "true" }),
      element("span.name", {}, element("bdi", {}, label)),
      key && element("span.folded", {}, `+${layers.length}`),
    );
    button.classList.toggle("block", Boolean(key));
    return button;
  };
  const bracket = ({ key, label, first, last, nesting }) =>
    element("button.bracket", {
      title: `Fold ${label}`,
      style: {
        top: `${first * rowHeight + 1}px`,
        height: `${(last - first + 1) * rowHeight - 2}px`,
        left: `${7 * nesting}px`,
      },
      onclick: () => actions.toggle(key, false),
    });
  fill(node, labelled.sort((a, b) => a - b).map(label), opened.map(bracket));
}

/** Wide enough for the longest name, within reason. */
export function labelsWidth({ rows }) {
  const letters = rows.reduce((most, row) => Math.max(most, row.label.length + 4 * !!row.key), 0);
  return Math.min(Math.max(6.7 * letters + 48, 96), 230);
}
