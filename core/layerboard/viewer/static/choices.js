// What the user has chosen: how it begins, how it changes, and how it is written in the address.

import { matcher } from "./matching.js";

/** The choices for an address. `allRuns` is null until the number of runs decides it. */
export function fromAddress(pairs) {
  const { run = null, compare = null, measure, layer = null, panel = null, filter = "" } = pairs;
  const steps = (text = "") => (text.match(/-?\d+/g) ?? []).map(Number);
  const [step = null, zoom] = [steps(pairs.step)[0], steps(pairs.zoom).sort((a, b) => a - b)];
  const isChosen = ["compare", "measure", "layer", "step", "filter"].some((name) => name in pairs);
  return {
    ...opening(run),
    allRuns: run === null ? ("runs" in pairs ? true : null) : false,
    search: pairs.runs ?? "",
    sort: pairs.sort ?? "",
    settled: run !== null,
    guided: !isChosen,
    other: compare,
    measure: measure ?? "gradients",
    layer,
    revealed: layer,
    step,
    zoom: zoom.length === 2 ? zoom : null,
    section: panel,
    filter,
    folded: pairs.fold !== "no",
  };
}

export function toAddress(state) {
  const given = (pairs) => Object.fromEntries(Object.entries(pairs).filter(([, text]) => text));
  if (state.allRuns) return { runs: state.search, ...given({ sort: state.sort }) };
  if (!state.settled) return {};
  // A run's name alone leads to its first finding, or else to the latest step's gradients.
  const isOpening = state.step !== null || (state.layer === null && state.measure === "gradients");
  if (state.guided && isOpening && !state.other) return { run: state.run };
  return given({
    run: state.run,
    compare: state.other,
    measure: state.measure,
    layer: state.layer,
    step: String(state.step ?? "latest"),
    zoom: state.zoom?.join("_"),
    filter: state.filter,
    panel: state.section,
    fold: !state.folded && "no",
  });
}

/**
 * The choices for a run that is opened afresh. No `step` means the latest one. The page is `guided`
 * to the first finding until the user chooses something. It is not `settled` on a run with no
 * statistics that the user did not pick, and leaves it for the first that has some.
 */
export function opening(run) {
  return {
    run,
    measure: "gradients",
    layer: null,
    // It has a row of its own, even inside a folded block or with nothing measured.
    revealed: null,
    step: null,
    zoom: null,
    // The part of the Training panel that comes first. With none, the layer's panel is shown.
    section: null,
    filter: "",
    toggled: new Map(),
    guided: true,
    // How many samples the run had when it was first seen.
    firstSamples: null,
    settled: false,
  };
}

/** Another run is chosen from the menu. It is shown at the same place, for comparison. */
export function switching(state, run) {
  if (state.allRuns) return { ...opening(run), allRuns: false, other: null, settled: true };
  const other = run === state.other ? state.run : state.other;
  return { run, other, revealed: state.layer, zoom: null, firstSamples: null, settled: true };
}

/** The place that shows a finding. One about the whole model leaves the layer as it is. */
export function showing(state, { measure, layer, section, sampled_step: step }, types) {
  const isLayer = types.has(layer) && !(section && layer.startsWith("("));
  const isHidden = isLayer && !matcher(state.filter)(layer, types.get(layer));
  const place = isLayer ? { layer, revealed: layer } : {};
  return { measure, step, section, ...place, zoom: null, filter: isHidden ? "" : state.filter };
}
