// What marks the rows: the names beside the map, and the frames round chosen and sick layers.

import { element, fill, refill } from "./dom.js";
import { counted } from "./format.js";

export const LINE_HEIGHT = 12;
const ROOMY_LINE = 16;
const SEVERITIES = ["info", "warning", "error"];
const EVERY_COLUMN = "2 / -1";

export function createRows({ inspect, toggle }) {
  const [labels, highlights] = [element(".labels"), element(".highlights")];

  function draw({ rows, opened, rowOf }, rowHeight, { runs, layer, types, comparing }) {
    const findings = runs.map((run) => run.overview.findings);
    const severities = severitiesByRow(findings.flat(), rowOf);
    const selected = rowOf.get(layer) ?? -1;
    const span = (first, last = first) => ({
      top: `${first * rowHeight}px`,
      height: `${(last - first + 1) * rowHeight}px`,
    });

    const label = (row) => {
      const { key, label, layers } = rows[row];
      const type = types.get(label) ?? "";
      const title = type ? `${label} (${type})` : label;
      return element(
        "button.label",
        {
          title: key ? `${title}: ${counted(layers.length, "layer")}. Click to open.` : title,
          style: { top: `${(row + 0.5) * rowHeight}px` },
          dataset: { key: key ?? "", severity: severities.get(row) ?? "" },
          ariaCurrent: String(row === selected),
          onclick: () => (key ? toggle(key, true) : inspect({ layer: label })),
        },
        severities.has(row) && element("i.badge", { ariaHidden: "true" }),
        element("span.name", {}, element("bdi", {}, label)),
        key && element("span.folded", {}, `${layers.length} ▸`),
        element("span.type", {}, type),
      );
    };
    const bracket = ({ key, label, first, last, nesting }) => {
      const style = { ...span(first, last), left: `${7 * nesting}px` };
      const [title, onclick] = [`Fold ${label}`, () => toggle(key, false)];
      return element("button.bracket", { title, style, dataset: { key }, onclick });
    };
    const labelled = rowsToLabel(rows, rowHeight, [selected, ...severities.keys()]);
    refill(labels, labelled.map(label), opened.map(bracket));

    const frame = (selector, row, gridColumn, dataset) =>
      element(selector, { style: { ...span(row), gridColumn }, dataset });
    const sick = findings.flatMap((own, at) => {
      const columns = comparing ? `${2 + at} / span 1` : EVERY_COLUMN;
      return [...severitiesByRow(own, rowOf)].map(([row, severity]) =>
        frame(".sick", row, columns, { severity }),
      );
    });
    fill(highlights, selected >= 0 && frame(".selected", selected, EVERY_COLUMN), sick);
  }

  return { labels, highlights, draw };
}

/** The widths of the `names` and of their `types`: enough for the longest, within reason. */
export function labelWidths({ rows }, types) {
  const longest = (length) => rows.reduce((most, row) => Math.max(most, length(row)), 0);
  const letters = longest((row) => row.label.length + 5 * !!row.key);
  const typeLetters = longest((row) => types.get(row.label)?.length ?? 0);
  return {
    names: Math.min(Math.max(6.7 * letters + 48, 96), 230),
    types: typeLetters && Math.min(6 * typeLetters + 8, 108),
  };
}

/** Where rows are thinner than text, the `important` ones get a name, and then others that fit. */
function rowsToLabel(rows, rowHeight, important) {
  const apart = rowHeight >= LINE_HEIGHT ? 1 : Math.ceil(ROOMY_LINE / rowHeight);
  const regular = [...rows.keys()].filter((row) => row % apart === 0);
  const blocked = new Set();
  const labelled = [...important, ...regular].filter((row) => {
    if (row < 0 || blocked.has(row)) return false;
    for (let near = row - apart + 1; near < row + apart; near++) blocked.add(near);
    return true;
  });
  return labelled.sort((a, b) => a - b);
}

/** The gravest of each row's findings. */
function severitiesByRow(findings, rowOf) {
  const shown = findings.filter(({ layer }) => rowOf.has(layer));
  shown.sort((a, b) => SEVERITIES.indexOf(a.severity) - SEVERITIES.indexOf(b.severity));
  return new Map(shown.map(({ layer, severity }) => [rowOf.get(layer), severity]));
}
