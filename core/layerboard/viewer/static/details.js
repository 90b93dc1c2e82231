// The panel beside the map, which shows the chosen layer or the training as a whole. On a narrow
// screen it is a sheet at the bottom, which rises when something is chosen.
//
// Its contents have a `title`, a test of whether a finding's evidence `isShown`, and the `data` that
// their figures draw from. `build` makes their `parts` and `figures`, whenever their `outline` changes.

import { MARGIN } from "./distributions.js";
import { element, fill, pointerShare } from "./dom.js";
import { evidence } from "./findings.js";
import { layerPanel } from "./layer.js";
import { clear } from "./plots.js";
import { trainingPanel } from "./training.js";

const CLEARANCE = 40;

export function createDetails({ choose }) {
  const title = element("h2");
  const tab = (text, section) => {
    const onclick = () => (setExpanded(true), choose({ section }));
    return element("button", { onclick }, text);
  };
  const tabs = [tab("Layer", null), tab("Training", "loss")];
  const handle = element("button.small.handle", {
    ariaLabel: "Show or hide the panel",
    onclick: () => setExpanded(handle.ariaExpanded !== "true"),
  });
  const header = element("header", {}, title, element(".tabs", {}, tabs), handle);
  const body = element(".contents", { onscroll: drawVisible });
  const node = element("aside.card.details", { ariaLabel: "Details" }, header, body);
  let figures = [];
  let outline, shown, leading, hasRisen;

  setExpanded(false);
  new ResizeObserver(drawVisible).observe(body);

  function setExpanded(isExpanded) {
    handle.ariaExpanded = isExpanded;
    node.classList.toggle("expanded", isExpanded);
  }

  // A layer may have dozens of tensors, so a figure is drawn only once it is nearly in view.
  function drawVisible() {
    const { top, bottom, width } = body.getBoundingClientRect();
    const visible = figures.filter((figure) => {
      const box = figure.node.getBoundingClientRect();
      return figure.drawnFor !== shown && box.bottom > top - 100 && box.top < bottom + 100;
    });
    return Promise.all(width ? visible.map((each) => each.draw((each.drawnFor = shown))) : []);
  }

  function chooseStep(event) {
    const { clientWidth: width } = event.currentTarget;
    const x = pointerShare(event, event.currentTarget).x * width - MARGIN[0];
    choose({
      step: shown.axis.stepAt((x / (width - MARGIN[0] - MARGIN[1])) * shown.axis.length - 0.5),
    });
  }

  async function draw(answers, view, isLatest) {
    const { runs, section, comparing, step, namedStep } = view;
    const contents = await (section ? trainingPanel : layerPanel)(answers, view);
    if (!isLatest()) return;
    fill(title, contents.title).classList.toggle("plain", Boolean(section));
    [tabs[0].ariaPressed, tabs[1].ariaPressed] = [!section, Boolean(section)];
    const findings = runs.flatMap(({ overview }, run) =>
      overview.findings.filter(contents.isShown).map((each) => [each, comparing ? run : null]),
    );
    const newOutline = JSON.stringify([contents.outline, findings, runs.map(({ name }) => name)]);
    if (newOutline !== outline) {
      outline = newOutline;
      const { scrollTop } = body;
      clear(body);
      const cards = findings.map((each) => evidence(...each));
      const built = contents.build(chooseStep, cards);
      figures = built.figures;
      // The same tensor stays in view from one layer to the next.
      fill(body, built.parts).scrollTop = scrollTop;
    }
    const newLeading = JSON.stringify([section, view.jumps, view.measure.needs]);
    if (newLeading !== leading) [leading, body.scrollTop] = [newLeading, 0];
    shown = { ...contents.data, step, namedStep };
    await drawVisible();
  }

  /** Scroll the page, if the sheet has just risen over this element. */
  function uncover(chosen) {
    if (hasRisen && chosen && handle.offsetWidth) {
      const covered = chosen.getBoundingClientRect().bottom - node.getBoundingClientRect().top;
      scrollBy(0, Math.max(covered + CLEARANCE, 0));
    }
    hasRisen = false;
  }

  function expand() {
    setExpanded(true);
    hasRisen = true;
  }

  return { node, draw, expand, uncover };
}
