// The page: acting on what the user chooses, keeping up with the runs, and drawing.

import { Answers } from "./answers.js";
import { createBoard } from "./board.js";
import { fromAddress, opening, showing, switching, toAddress } from "./choices.js";
import { createDetails } from "./details.js";
import { element, fill, memo } from "./dom.js";
import { createFindings } from "./findings.js";
import { merged } from "./folding.js";
import { failure, isOutage, noRuns, noStatistics, noSuchRun } from "./notices.js";
import { StepAxis } from "./steps.js";
import { createSweep } from "./sweep.js";
import { createToolbar } from "./toolbar.js";

/** `ask` answers questions about the runs, and `plotly()` resolves once its script has loaded. */
export function start({ ask, plotly, address, compact = false }) {
  const answers = new Answers(ask);
  // `jumps` counts the findings and links followed: each scrolls to its layer, even the same one.
  const state = { ...fromAddress(address?.read() ?? {}), jumps: 0, theme: null };
  const actions = { choose, inspect, open, showAll, focus, toggle, list: change };
  const toolbar = createToolbar(actions);
  const sweep = createSweep(actions, (run) => address?.linkTo({ run }));
  const findings = createFindings(actions);
  const board = createBoard(actions);
  const details = createDetails(actions);
  const trouble = element("p.trouble", { role: "alert", hidden: true });
  const notice = element("section.card.notice", {}, element("p", {}, "Reading…"));
  const main = element("main", { hidden: true }, board.node, !compact && details.node);
  const parts = [toolbar.node, trouble, findings.node, notice, sweep.node, main];
  const page = element(".page", {}, parts);
  const typesOf = memo(typesIn);
  const axisOf = memo((...maps) => StepAxis.over(maps));
  const runNames = () => (state.allRuns ? [] : [state.run, state.other].filter(Boolean));
  const chosenRuns = () => JSON.stringify(runNames());
  // What is on the screen is stale while it belongs to other runs than the chosen ones.
  const isStale = () => shownRuns !== chosenRuns();
  let [drawings, reloads] = [0, 0];
  let [hasLoaded, isJudging, isSurveying] = [false, false, false];
  let [shownRuns, shownTypes] = [null, new Map()];
  // Why the latest look for news has failed. It stands until a later one succeeds, or, if the server
  // did answer, until other runs are chosen.
  let outage = null;

  toolbar.node.hidden = sweep.node.hidden = true;
  page.classList.toggle("compact", compact);
  document.body.append(page);
  new ResizeObserver(() => main.offsetWidth > 0 && draw()).observe(board.node);
  address?.listen((pairs) => change({ ...fromAddress(pairs), jumps: state.jumps + 1 }));
  draw();

  function change(changes, isNewPage = false) {
    const before = chosenRuns();
    Object.assign(state, changes);
    if (chosenRuns() !== before && !isOutage(outage)) outage = null;
    address?.write(toAddress(state), isNewPage);
    draw();
  }

  function choose(changes) {
    const mayRefold = "measure" in changes || "other" in changes;
    change({ ...(mayRefold && { revealed: state.layer }), ...changes, guided: false });
  }

  /** Choose a layer, and bring its panel into view. */
  function inspect(changes) {
    details.expand();
    choose({ ...changes, section: null });
  }

  function open(run) {
    change({ ...switching(state, run), jumps: state.jumps + state.allRuns }, true);
  }

  function showAll() {
    change({ allRuns: true }, true);
  }

  function focus(finding) {
    details.expand();
    choose({ ...showing(state, finding, shownTypes), jumps: state.jumps + 1 });
  }

  function toggle(key, isOpen) {
    const toggled = new Map(state.toggled).set(key, isOpen);
    choose({ toggled, revealed: isOpen ? state.revealed : null });
  }

  async function reload() {
    if (!hasLoaded) return; // what is on its way is fresh
    reloads++;
    const asked = chosenRuns();
    try {
      const changed = await answers.refresh(runNames(), !state.settled && !state.allRuns);
      outage = null;
      if (changed || !trouble.hidden) await draw();
      survey();
    } catch (error) {
      if (isOutage(error) || asked === chosenRuns()) complain((outage = error));
    } finally {
      reloads--;
    }
  }

  /** Keep the table of all runs, and the marks in the menus, up to date. */
  async function survey() {
    if (isSurveying || isJudging) return; // the run on the screen comes first
    isSurveying = true;
    try {
      const { runs } = await answers.catalogue();
      for (let isPending = state.allRuns || runs.length > 1; isPending;) {
        await answers.refreshRuns();
        const table = await answers.runs();
        toolbar.mark(table);
        if (state.allRuns) sweep.draw(table, state);
        isPending = table.runs.some(({ status }) => status === "pending") && isInView();
      }
    } catch (error) {
      if (state.allRuns) complain((outage = error));
    } finally {
      isSurveying = false;
    }
  }

  async function draw() {
    const turn = ++drawings;
    const isLatest = () => turn === drawings;
    page.ariaBusy = "true";
    page.classList.toggle("stale", isStale());
    try {
      const catalogue = await settle();
      const show = state.allRuns && catalogue.runs.length ? showAllRuns : showRuns;
      await show(catalogue, isLatest);
      if (!isLatest()) return;
      address?.write(toAddress(state));
      complain(outage);
      if (isJudging && !outage) setTimeout(poll);
    } catch (error) {
      if (isOutage(error)) outage = error;
      if (isLatest()) complain(error);
    }
    if (!isLatest()) return;
    if (!hasLoaded) survey();
    [page.ariaBusy, hasLoaded] = ["false", true];
  }

  /** Decide what the user has left open. Returns the catalogue. */
  async function settle() {
    const catalogue = await answers.catalogue();
    state.allRuns ??= catalogue.runs.length > 1;
    if (!state.settled && state.run !== catalogue.first) {
      Object.assign(state, state.guided ? opening(catalogue.first) : { run: catalogue.first });
    }
    if (state.other === state.run) state.other = null;
    // Another run can be chosen even while this one is slow to read, or cannot be read.
    toolbar.drawRuns(catalogue, state);
    return catalogue;
  }

  function reveal(part) {
    shownRuns = chosenRuns();
    page.classList.remove("stale");
    for (const each of [notice, sweep.node, main]) each.hidden = each !== part;
    return part;
  }

  async function showAllRuns(catalogue, isLatest) {
    const table = await answers.runs();
    if (!isLatest()) return;
    isJudging = false;
    findings.draw([]);
    toolbar.mark(table);
    sweep.draw(table, state);
    if (isStale()) survey();
    reveal(sweep.node);
  }

  async function showRuns(catalogue, isLatest) {
    plotly().catch(() => {}); // it loads while the run is read
    const names = runNames();
    const listed = names.filter((name) => catalogue.runs.includes(name));
    const read = await Promise.all(
      listed.map(async (name) => ({ name, overview: await answers.overview(name) })),
    );
    if (!isLatest()) return;
    isJudging = read.some(({ overview }) => overview.unjudged);
    const drawable = read.filter(({ overview }) => overview.has_statistics);
    if (!drawable.length) {
      findings.draw(read);
      toolbar.drawMeasures([]);
      if (!names.length) return fill(reveal(notice), noRuns(catalogue.logdir));
      if (listed.includes(state.run)) return fill(reveal(notice), noStatistics(state.run));
      return fill(reveal(notice), noSuchRun(state.run, catalogue.logdir, showAll));
    }

    state.settled = true;
    const types = typesOf(...drawable.map(({ overview }) => overview));
    const measures = measuresIn(catalogue, drawable);
    if (state.guided) await guide(drawable[0], measures, types, isLatest);
    // A choice that these runs lack stands, for when the user goes back to one that has it.
    const measure = measures.find(({ key }) => key === state.measure) ?? measures[0];
    const mapOf = ({ name }) => answers.about("measure", name, measure.key);
    const runs = await Promise.all(
      drawable.map(async (run) => ({ ...run, map: await mapOf(run) })),
    );
    await plotly();
    if (!isLatest()) return;

    const absent = names.filter((name) => !runs.some((run) => run.name === name));
    const why = (name) => (listed.includes(name) ? "has no layer statistics" : "is not there");
    findings.draw(
      runs,
      absent.map((name) => [name, `${why(name)}, so there is nothing to compare.`]),
    );
    toolbar.drawMeasures(measures, measure);
    reveal(main);
    shownTypes = types;
    const view = viewOf(runs, types, measures, measure);
    await board.draw(view);
    if (compact) return;
    details.uncover(board.node.querySelector(".selected"));
    await new Promise((resolve) => setTimeout(resolve, 20)); // the map reaches the screen first
    if (isLatest()) await details.draw(answers, view, isLatest);
  }

  /** Until the user chooses, show the likeliest fault, or else a measure that the run has. */
  async function guide({ name, overview }, measures, types, isLatest) {
    const finding = overview.findings.find(({ severity }) => severity !== "info");
    const place = finding ? showing(state, finding, types) : { step: null, section: null };
    // A run that is seen to grow is followed, even if it has a finding.
    if (overview.samples > (state.firstSamples ??= overview.samples)) place.step = null;
    const hasRow = finding && !finding.section;
    for (const key of [place.measure ?? state.measure, ...measures.map(({ key }) => key)]) {
      place.measure = key;
      if (hasRow || (await answers.about("measure", name, key)).layers.length) break;
    }
    if (isLatest()) Object.assign(state, place);
  }

  function viewOf(runs, types, measures, measure) {
    const { layers } = runs[0].map;
    const axis = axisOf(...runs.map(({ map }) => map));
    const step = state.step ?? axis.steps.at(-1);
    const sick = runs[0].overview.findings.filter(({ section }) => !section);
    const wanted = [state.layer, ...sick.map(({ layer }) => layer), layers[0], ...types.keys()];
    return {
      ...state,
      runs,
      comparing: runs.length > 1,
      types,
      measures,
      measure,
      layer: compact ? state.layer : wanted.find((name) => types.has(name)),
      step,
      isFollowing: state.step === null,
      axis,
      // The step that the page names. Whatever it shows of another step says so.
      namedStep: axis.steps[axis.nearest(step)],
    };
  }

  /** With no `error`, takes the complaint away. */
  function complain(error) {
    fill(trouble, error && failure(error)).hidden = !error;
    page.classList.toggle("troubled", Boolean(error));
    if (!error || !isStale()) return;
    main.hidden = notice.hidden = sweep.node.hidden = true;
    findings.draw([]);
    shownRuns = null;
  }

  function poll() {
    if (!reloads && isInView()) reload();
  }

  function setTheme(theme) {
    if (theme === state.theme) return;
    document.documentElement.dataset.theme = state.theme = theme;
    draw();
  }

  return { reload, poll, setTheme };
}

/** TensorBoard hides the frame, rather than removing it, while another tab is shown. */
function isInView() {
  return !document.hidden && innerWidth * innerHeight > 0;
}

/** Each layer's type by its name, in the forward order of all these runs. */
function typesIn(...overviews) {
  const types = new Map(overviews.toReversed().flatMap((overview) => overview.types));
  const names = merged(overviews.map((overview) => overview.types.map(([name]) => name)));
  return new Map(names.map((name) => [name, types.get(name)]));
}

function measuresIn(catalogue, runs) {
  const all = [...catalogue.measures, ...runs.flatMap(({ overview }) => overview.measures)];
  return [...new Map(all.map((measure) => [measure.key, measure])).values()];
}
