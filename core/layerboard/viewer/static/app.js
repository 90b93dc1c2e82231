// The page: what the user has chosen, and drawing it. Every change goes through `choose`.

import { Answers } from "./answers.js";
import { createBoard } from "./board.js";
import { createDetails } from "./details.js";
import { element, fill, memo } from "./dom.js";
import { createFindings } from "./findings.js";
import { matcher } from "./folding.js";
import { failure, noRuns, noStatistics } from "./notices.js";
import { StepAxis } from "./steps.js";
import { createToolbar } from "./toolbar.js";

/** `ask` answers questions about the runs, and `plotly` resolves once its script has loaded. */
export function start({ ask, plotly, compact = false }) {
  const answers = new Answers(ask);
  const state = {
    other: null,
    measure: "gradients",
    // The measure to open a run on, if it has no finding.
    favourite: "gradients",
    // How often a finding was clicked: each click scrolls to its layer, even if that is chosen.
    jumps: 0,
    folded: true,
    theme: null,
    ...opening(null),
  };
  const actions = { choose, open, focus, toggle };
  const toolbar = createToolbar(actions);
  const findings = createFindings(actions);
  const board = createBoard(actions);
  const details = createDetails(actions);
  const trouble = element("p.trouble", { role: "alert", hidden: true });
  const notice = element("section.card.notice", {}, element("p", {}, "Reading the run…"));
  const main = element("main", { hidden: true }, board.node, !compact && details.node);
  const page = element(".page", {}, toolbar.node, trouble, findings.node, notice, main);
  const typesOf = memo((...overviews) => new Map(overviews.flatMap(({ types }) => types)));
  const axisOf = memo((...maps) => StepAxis.over(maps));
  const runNames = () => [state.run, state.other].filter(Boolean);
  // What is on the screen is stale while it belongs to other runs than the chosen ones.
  const isStale = () => shownRuns !== JSON.stringify(runNames());
  let [drawings, reloads, hasLoaded, shownRuns] = [0, 0, false, null];

  toolbar.node.hidden = true;
  page.classList.toggle("compact", compact);
  document.body.append(page);
  new ResizeObserver(() => main.offsetWidth > 0 && draw()).observe(board.node);
  draw();

  function choose(changes) {
    Object.assign(state, changes, { guided: false });
    draw();
  }

  function open(run) {
    Object.assign(state, opening(run), run === state.other && { other: state.run });
    state.settled = true;
    draw();
  }

  function focus({ measure, layer, sampled_step: step }) {
    const filter = matcher(state.filter)(layer) ? state.filter : "";
    const toggled = new Map([...state.toggled].filter(([, isOpen]) => isOpen));
    choose({ measure, layer, step, filter, toggled, zoom: null, jumps: state.jumps + 1 });
  }

  function toggle(key, isOpen) {
    choose({ toggled: new Map(state.toggled).set(key, isOpen) });
  }

  async function reload() {
    if (!hasLoaded) return; // what is on its way is fresh
    reloads++;
    try {
      const changed = await answers.refresh(runNames(), state.settled ? state.run : "");
      if (changed || !trouble.hidden) await draw();
    } catch (error) {
      complain(error);
    } finally {
      reloads--;
    }
  }

  async function draw() {
    const turn = ++drawings;
    const isLatest = () => turn === drawings;
    page.ariaBusy = "true";
    page.classList.toggle("stale", isStale());
    try {
      const { catalogue, runs } = await gather();
      if (runs.length) await plotly;
      if (isLatest()) await show(catalogue, runs, isLatest);
      if (!isLatest()) return;
      trouble.hidden = true;
      if (runs.some(({ overview }) => overview.unjudged)) setTimeout(poll);
    } catch (error) {
      if (isLatest()) complain(error);
    }
    if (isLatest()) [page.ariaBusy, hasLoaded] = ["false", true];
  }

  async function gather() {
    const catalogue = await answers.catalogue();
    const allowed = state.settled ? catalogue.runs : [catalogue.first];
    if (!allowed.includes(state.run)) Object.assign(state, opening(catalogue.first));
    if (!catalogue.runs.includes(state.other) || state.other === state.run) state.other = null;
    // Another run can be chosen even while this one is slow to read, or cannot be read.
    if (toolbar.node.hidden) toolbar.draw(catalogue, state, []);
    const names = runNames();
    const overviews = await Promise.all(names.map((name) => answers.overview(name)));
    if (overviews[0]?.has_statistics) state.settled = true;
    if (names.length && state.guided) await guide(names[0], overviews[0], catalogue.measures);
    const maps = await Promise.all(
      names.map((name) => answers.about("measure", name, state.measure)),
    );
    return {
      catalogue,
      runs: names.map((name, at) => ({ name, overview: overviews[at], map: maps[at] })),
    };
  }

  /** Until the user chooses, show the likeliest fault, or else a measure that the run has. */
  async function guide(run, overview, measures) {
    const finding = overview.findings.find(({ severity }) => severity !== "info");
    let { measure = state.favourite, layer = null, sampled_step: step = null } = finding ?? {};
    for (const key of overview.has_statistics ? [measure, ...measures.map(({ key }) => key)] : []) {
      measure = key;
      if ((await answers.about("measure", run, key)).layers.length) break;
    }
    if (state.guided && state.run === run) Object.assign(state, { measure, layer, step });
  }

  async function show(catalogue, chosen, isLatest) {
    shownRuns = JSON.stringify(chosen.map(({ name }) => name));
    page.classList.remove("stale");
    toolbar.draw(catalogue, state, chosen);
    findings.draw(chosen);
    const lacking = chosen.find(({ overview }) => !overview.has_statistics);
    main.hidden = !chosen.length || Boolean(lacking);
    notice.hidden = !main.hidden;
    if (lacking) return fill(notice, noStatistics(lacking.name));
    if (!chosen.length) return fill(notice, noRuns(catalogue.logdir));

    const { steps, layers } = chosen[0].map;
    const types = typesOf(...chosen.map(({ overview }) => overview));
    const axis = axisOf(...chosen.map(({ map }) => map));
    const step = state.step ?? steps.at(-1);
    const view = {
      ...state,
      runs: chosen,
      comparing: chosen.length > 1,
      types,
      measures: catalogue.measures,
      measure: catalogue.measures.find(({ key }) => key === state.measure),
      layer: types.has(state.layer) || compact ? state.layer : (layers[0] ?? [...types.keys()][0]),
      step,
      axis,
      // The step that the page names. Whatever it shows of another step says so.
      namedStep: axis.steps[axis.nearest(step)],
    };
    await board.draw(view);
    if (compact) return;
    await new Promise((resolve) => setTimeout(resolve, 20)); // the map reaches the screen first
    if (!isLatest()) return;
    const described = await Promise.all(
      chosen.map(({ name }) => answers.about("layer", name, view.layer)),
    );
    if (isLatest()) await details.draw(described, view);
  }

  function complain(error) {
    fill(trouble, failure(error)).hidden = false;
    if (!isStale()) return;
    main.hidden = notice.hidden = true;
    findings.draw([]);
    shownRuns = null;
  }

  function poll() {
    if (!reloads) reload();
  }

  function setTheme(theme) {
    if (theme === state.theme) return;
    document.documentElement.dataset.theme = state.theme = theme;
    draw();
  }

  return { reload, poll, setTheme };
}

/**
 * The choices that begin anew with each run. No `step` means the latest one, and the page is
 * `guided` to the first finding until the user chooses something. It is not `settled` on a run with
 * no statistics that the user did not pick, and leaves it for the first that has some.
 */
function opening(run) {
  const choices = { layer: null, step: null, zoom: null, filter: "", toggled: new Map() };
  return { run, ...choices, guided: true, settled: false };
}
