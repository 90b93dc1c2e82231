// The controls: which runs, which measure, which layers.

import { element, ending, fill, memo, refill } from "./dom.js";

const SICK_MARK = "⚠ ";

export function createToolbar({ choose, open, showAll, list }) {
  const all = element("button.all-runs", { onclick: showAll }, "All runs");
  const run = createMenu("Run", "Open a run…", open);
  const other = createMenu("Compare with", "Compare with…", (name) => {
    choose({ other: name || null });
  });
  const measures = element(".segments", { role: "group", ariaLabel: "Measure" });
  const more = createMenu("More measures", "More…", (key) => choose({ measure: key }));
  const search = (label, title, onchange) =>
    element("input", {
      type: "search",
      placeholder: label,
      ariaLabel: label,
      title: `${title} All words must match. Commas separate alternatives, and * is anything.`,
      oninput: ({ target }) => onchange(target.value),
    });
  const layerFilter = search("Filter layers", "Parts of a name or a type.", (filter) => {
    choose({ filter });
  });
  const runFilter = search("Filter runs", "A name, verdict, finding, or lr=0.1.", (text) => {
    list({ search: text });
  });
  const picker = element(".runs", {}, all, run.node, other.node);
  const node = element("nav.toolbar", {}, picker, measures, more.node, layerFilter, runFilter);
  let severities = new Map();
  let listed;

  const listMeasures = memo((described) => {
    const button = ({ key, title, meaning }) => {
      const onclick = () => choose({ measure: key });
      return element("button", { value: key, title: meaning, onclick }, title);
    };
    fill(measures, JSON.parse(described).map(button));
  });

  function drawMenus() {
    const { names, chosen, compared } = listed;
    const entry = (name) => {
      const severity = severities.get(name);
      return { value: name, title: name, text: severity ? SICK_MARK + name : name, severity };
    };
    const others = names.filter((name) => name !== chosen).map(entry);
    run.draw(names.map(entry), chosen && entry(chosen));
    other.draw([{ value: "", text: "No comparison" }, ...others], compared && entry(compared));
    other.node.hidden = !chosen || !(others.length || compared);
  }

  return {
    node,
    drawRuns({ runs: names }, state) {
      const [chosen, compared] = state.allRuns ? [] : [state.run, state.other];
      listed = { names, chosen, compared };
      drawMenus();
      node.hidden = !names.length;
      all.ariaPressed = state.allRuns;
      runFilter.hidden = !state.allRuns;
      if (state.allRuns || !measures.children.length) this.drawMeasures([]);
      if (layerFilter.value !== state.filter) layerFilter.value = state.filter;
      if (runFilter.value !== state.search) runFilter.value = state.search;
    },
    /** Those that every run has are buttons, and the rest are in a menu. */
    drawMeasures(offered, chosen) {
      const extra = offered.filter(({ needs }) => needs);
      const entry = ({ key, title }) => ({ value: key, title, text: title });
      listMeasures(JSON.stringify(offered.filter(({ needs }) => !needs)));
      for (const button of measures.children) button.ariaPressed = button.value === chosen.key;
      more.draw(extra.map(entry), chosen?.needs && entry(chosen));
      more.node.classList.toggle("pressed", Boolean(chosen?.needs));
      more.node.hidden = !extra.length;
      measures.hidden = layerFilter.hidden = !offered.length;
    },
    /** Mark the sick runs of the table of all runs. */
    mark({ runs }) {
      const sick = runs.filter(({ status }) => status === "sick");
      severities = new Map(sick.map((row) => [row.name, severityOf(row)]));
      if (listed) drawMenus();
    },
  };
}

export function severityOf({ findings }) {
  return findings.some(({ severity }) => severity === "error") ? "error" : "warning";
}

/** A native menu, unseen over a face of our own, on which a long name can keep its end. */
function createMenu(label, placeholder, onchange) {
  const select = element("select", { ariaLabel: label, onchange: () => onchange(select.value) });
  const face = element(".face", { ariaHidden: "true" });
  // An open menu closes when its options are replaced, so they are left alone if they are the same.
  const listOptions = memo((values) => {
    const options = JSON.parse(values).map((value) => element("option", { value }));
    fill(select, options);
  });
  return {
    node: element(".menu", {}, face, select),
    draw(entries, chosen) {
      listOptions(JSON.stringify(entries.map(({ value }) => value)));
      entries.forEach(({ text }, at) => {
        if (select.options[at].textContent !== text) select.options[at].textContent = text;
      });
      const at = entries.findIndex(({ value }) => value === (chosen?.value ?? ""));
      if (select.selectedIndex !== at) select.selectedIndex = at;
      select.title = chosen?.title ?? "";
      const severity = chosen?.severity;
      const badge = severity && element("i.badge", { dataset: { severity } });
      refill(face, badge, chosen ? ending(chosen.title) : element("span", {}, placeholder));
    },
  };
}
