// The findings, in plain words, the likeliest cause first. Each leads to its evidence.

import { element, ending, refill } from "./dom.js";
import { counted, whole } from "./format.js";

export function createFindings({ focus }) {
  const node = element("section.findings", { ariaLabel: "Findings" });

  function entry(finding, chip) {
    const { severity, layer, step, cleared_step: cleared, message, advice } = finding;
    const { label, since_step: since } = finding;
    const from = since === step ? "" : `, first seen at step ${whole(since)}`;
    const until = cleared === null ? "" : `, cleared at step ${whole(cleared)}`;
    const rest = `${label.slice(layer.length)} at step ${whole(step)}${from}${until}. ${message}`;
    return element(
      "button.finding",
      { dataset: { severity }, onclick: () => focus(finding) },
      element("i.badge", { role: "img", ariaLabel: severity }),
      element(
        "span.words",
        {},
        element("span", {}, chip, heading(finding), rest, " ", ledTo(finding)),
        element("span.advice", {}, advice),
      ),
    );
  }

  /** `absent` has a chosen run that cannot be drawn, with the reason, if there is one. */
  function draw(runs, absent = []) {
    const entries = runs.flatMap(({ name, overview }, at) => {
      const chip = () =>
        runs.length + absent.length > 1 &&
        element("span.chip", {}, runs.length > 1 && element(`i.dot.run-${at}`), ending(name));
      const found = overview.findings.map((finding) => entry(finding, chip()));
      return [...found, ...remarks(overview).map(([kind, text]) => remark(kind, chip(), text))];
    });
    const left = absent.map(([name, why]) => remark("info", element("code", {}, name), ` ${why}`));
    refill(node, left, entries);
  }

  return { node, draw };
}

/** The numbers behind a finding, for the panel. */
export function evidence(finding, run) {
  const item = ([name, text]) => element("li", {}, element("span", {}, name), ` ${text}`);
  return element(
    "section.evidence",
    { dataset: { severity: finding.severity } },
    element("p", {}, run !== null && element(`i.dot.run-${run}`), heading(finding)),
    element("ul", {}, finding.evidence.map(item)),
    ledTo(finding),
  );
}

export function heading({ rule, layer }) {
  const place = layer === "(root)" ? [] : [" in ", element("code", {}, layer)];
  return element("span", {}, element("b", {}, titleOf(rule)), place);
}

function ledTo({ consequences }) {
  const listed = consequences.map((rule) => rule.replaceAll("-", " ")).join(", ");
  return listed && element("span.led-to", {}, `It led to: ${listed}.`);
}

function remarks({ has_statistics, samples, unjudged, findings, types, damage }) {
  const layers = types.filter(([name]) => name !== "(data)");
  const extent = `${counted(samples, "sample")} of ${counted(layers.length, "layer")}`;
  const more = damage.length > 1 ? ` (and ${damage.length - 1} more)` : "";
  const verdict = samples
    ? ["healthy", `No findings in ${extent}.`]
    : ["info", "No training step was sampled, so there is nothing to diagnose."];
  return [
    unjudged > 0 && ["info", `Diagnosing: ${counted(unjudged, "sample")} to go.`],
    has_statistics && !unjudged && !findings.length && verdict,
    damage.length > 0 && ["info", `Part of this run is not shown: ${damage[0]}${more}`],
  ].filter(Boolean);
}

function remark(severity, chip, text) {
  const badge = element("i.badge", { ariaHidden: "true" });
  return element("p.remark", { dataset: { severity } }, badge, element("span", {}, chip, text));
}

export function titleOf(rule) {
  if (rule === "non-finite") return "NaN or infinity";
  return rule[0].toUpperCase() + rule.slice(1).replaceAll("-", " ");
}
