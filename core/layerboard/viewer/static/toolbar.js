// The controls: which runs, which measure, which layers.

import { element, fill, memo } from "./dom.js";
import { isDeep } from "./folding.js";

export function createToolbar({ choose, open }) {
  const run = element("select", { ariaLabel: "Run", onchange: () => open(run.value) });
  const other = element("select", {
    ariaLabel: "Compare with",
    onchange: () => choose({ other: other.value || null }),
  });
  const picker = element(".runs", {}, run, other);
  const measures = element(".segments", { role: "group", ariaLabel: "Measure" });
  const filter = element("input", {
    type: "search",
    placeholder: "Filter layers",
    ariaLabel: "Filter layers",
    title: "Part of a name or a type. Separate several by spaces; * matches anything.",
    oninput: () => choose({ filter: filter.value }),
  });
  const folded = element("input", {
    type: "checkbox",
    onchange: () => choose({ folded: folded.checked, toggled: new Map() }),
  });
  const folding = element("label", {}, folded, "Fold blocks");

  // An open menu closes when its options are replaced, so they are left alone if they are the same.
  const listRuns = memo((listed, chosen) => {
    const names = JSON.parse(listed);
    const options = (some) => some.map((value) => element("option", { value }, value));
    fill(run, options(names));
    const others = names.filter((name) => name !== chosen);
    fill(other, element("option", { value: "" }, "Compare with…"), options(others));
    other.hidden = !others.length;
  });
  const listMeasures = memo((listed) => {
    const button = ({ key, title, meaning }) => {
      const onclick = () => choose({ measure: key, favourite: key });
      return element("button", { value: key, title: meaning, onclick }, title);
    };
    fill(measures, JSON.parse(listed).map(button));
  });

  const node = element(
    "nav.toolbar",
    {},
    picker,
    measures,
    element(".narrowing", {}, folding, filter),
  );
  return {
    node,
    draw(catalogue, state, runs) {
      node.hidden = !catalogue.runs.length;
      listRuns(JSON.stringify(catalogue.runs), state.run);
      listMeasures(JSON.stringify(catalogue.measures));
      [run.value, other.value] = [state.run, state.other ?? ""];
      for (const button of measures.children) button.ariaPressed = button.value === state.measure;
      if (filter.value !== state.filter) filter.value = state.filter;
      folded.checked = state.folded;
      folding.hidden = !runs.some(({ map }) => isDeep(map.layers));
    },
  };
}
