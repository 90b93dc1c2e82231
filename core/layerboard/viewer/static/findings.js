// The findings, in plain words, the likeliest cause first. Each leads to its layer and step.

import { element, fill, memo } from "./dom.js";
import { counted, whole } from "./format.js";

export function createFindings({ focus }) {
  const node = element("section.findings", { ariaLabel: "Findings" });

  function entry(finding, chip) {
    const { rule, severity, layer, step, cleared_step: cleared, message, advice } = finding;
    const until = cleared === null ? "" : `, cleared at step ${whole(cleared)}`;
    const heading = [element("b", {}, titleOf(rule)), " in ", element("code", {}, layer)];
    return element(
      "button.finding",
      { dataset: { severity }, onclick: () => focus(finding) },
      element("i.badge", { role: "img", ariaLabel: severity }),
      element(
        "span.words",
        {},
        element("span", {}, chip, heading, ` at step ${whole(step)}${until}. ${message}`),
        element("span.advice", {}, advice),
      ),
    );
  }

  const list = memo((names, ...overviews) => {
    const entries = overviews.flatMap((overview, at) => {
      const chip = () =>
        overviews.length > 1 &&
        element("span.chip", {}, element(`i.dot.run-${at}`), JSON.parse(names)[at]);
      const found = overview.findings.map((finding) => entry(finding, chip()));
      return [...found, ...remarks(overview).map(([kind, text]) => remark(kind, chip(), text))];
    });
    fill(node, entries);
  });

  return {
    node,
    draw: (runs) =>
      list(JSON.stringify(runs.map((run) => run.name)), ...runs.map((run) => run.overview)),
  };
}

function remarks({ samples, judged, findings, types, damage }) {
  const extent = `${counted(samples, "sample")} of ${counted(types.length, "layer")}`;
  const more = damage.length > 1 ? ` (and ${damage.length - 1} more)` : "";
  return [
    judged < samples && ["info", `Diagnosing: ${whole(judged)} of ${extent} so far.`],
    samples > 0 &&
      judged === samples &&
      !findings.length && ["healthy", `No findings in ${extent}.`],
    damage.length > 0 && ["info", `Part of this run could not be read: ${damage[0]}${more}`],
  ].filter(Boolean);
}

function remark(severity, chip, text) {
  const badge = element("i.badge", { ariaHidden: "true" });
  return element("p.remark", { dataset: { severity } }, badge, element("span", {}, chip, text));
}

function titleOf(rule) {
  if (rule === "non-finite") return "NaN or infinity";
  return rule[0].toUpperCase() + rule.slice(1).replaceAll("-", " ");
}
