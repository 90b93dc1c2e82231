// All runs at a glance: a row for each, with its verdict, first finding, loss and hyperparameters.

import { element, fill, memo } from "./dom.js";
import { heading, titleOf } from "./findings.js";
import { counted, number, whole } from "./format.js";
import { matcher } from "./matching.js";
import { sparkline } from "./sparkline.js";
import { severityOf } from "./toolbar.js";

// In the order of the table: the gravest first.
const VERDICTS = {
  error: ["error", "Error"],
  warning: ["warning", "Warning"],
  unreadable: ["error", "Unreadable"],
  clean: ["healthy", "Healthy"],
  "no-statistics": ["info", "No statistics"],
  pending: ["", "Reading…"],
};
const NATURAL = new Intl.Collator("en", { numeric: true });
const TIME = new Intl.DateTimeFormat(undefined, { dateStyle: "short", timeStyle: "short" });

/** `linkTo(run)` gives a run's address, so that it can be opened in a new window. */
export function createSweep({ open, list }, linkTo) {
  const [tally, head, body] = [element("p"), element("tr"), element("tbody")];
  const blank = element("p.no-match");
  const table = element("table", {}, element("thead", {}, head), body);
  const header = element("header", {}, element("h2", {}, "All runs"), tally);
  const node = element("section.card.sweep", {}, header, element(".rows", {}, table, blank));
  // By name: a row's element is kept while it shows the same, and so keeps the keyboard's focus.
  let rows = new Map();
  let sorted = "";

  const columnsOf = memo((names) => columns(JSON.parse(names)));
  const drawHead = memo((all) => {
    const cell = ({ key, title }) => {
      const onclick = () => list({ sort: sorted === key ? `-${key}` : key });
      const button = element("button", { onclick }, title);
      return element("th", { scope: "col", dataset: { key } }, button);
    };
    fill(head, all.map(cell));
  });

  function rowOf(run, all) {
    const contents = JSON.stringify([run, all.map(({ key }) => key)]);
    if (rows.get(run.name)?.contents === contents) return rows.get(run.name);
    const onclick = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey || String(getSelection())) return;
      event.preventDefault();
      open(run.name);
    };
    const cells = all.map(({ key, look = key, title, draw }) =>
      element(`td.${look}`, { dataset: { title } }, draw(run, linkTo)),
    );
    return { contents, node: element("tr", { onclick }, cells) };
  }

  return {
    node,
    draw({ runs, hparams }, { search, sort }) {
      const matches = matcher(search);
      const shown = runs.filter((run) => matches(...textsOf(run, hparams)));
      // A filter may leave only runs of one experiment, which lack the settings of the others.
      const used = hparams.map((name, at) => shown.some((run) => run.hparams[at]) && name);
      const all = columnsOf(JSON.stringify(used));
      const column = all.find(({ key }) => key === sort.replace(/^-/, ""));
      sorted = column ? sort : "verdict";
      const [by, sign] = [column ?? all[1], sorted.startsWith("-") ? -1 : 1];
      drawHead(all);
      for (const cell of head.children) {
        const order = sign > 0 ? "ascending" : "descending";
        cell.ariaSort = cell.dataset.key === by.key ? order : "none";
      }

      shown.sort((a, b) => compare(by.value(a), by.value(b), sign));
      rows = new Map(shown.map((run) => [run.name, rowOf(run, all)]));
      const nodes = shown.map(({ name }) => rows.get(name).node);
      nodes.forEach((row, at) => {
        if (body.children[at] !== row) body.insertBefore(row, body.children[at] ?? null);
      });
      while (body.children.length > nodes.length) body.lastChild.remove();
      fill(tally, tallyOf(runs, shown));
      fill(blank, `No run matches “${search}”.`).hidden = shown.length > 0 || !search;
    },
  };
}

/** Each has a `value` to sort by, which is undefined where a run has none, and can `draw` a cell. */
function columns(hparams) {
  const lastLoss = ({ loss }) => loss?.values.at(-1);
  return [
    {
      key: "run",
      title: "Run",
      value: ({ name }) => name,
      draw: ({ name }, linkTo) => element("a", { href: linkTo(name) ?? "#" }, name),
    },
    {
      key: "verdict",
      title: "Verdict",
      value: (run) => Object.keys(VERDICTS).indexOf(verdictOf(run)),
      draw(run) {
        const [severity, words] = VERDICTS[verdictOf(run)];
        const badge = severity && element("i.badge", { ariaHidden: "true" });
        return element("span", { dataset: { severity } }, badge, words);
      },
    },
    {
      key: "first",
      title: "First finding",
      value: ({ findings }) => findings[0] && titleOf(findings[0].rule),
      draw: firstFinding,
    },
    {
      key: "loss",
      look: "trend",
      title: "Loss",
      value: (run) => (Number.isNaN(lastLoss(run)) ? Infinity : lastLoss(run)),
      draw(run) {
        if (!run.loss) return null;
        const last = element("span", {}, number(lastLoss(run)));
        return element(
          "",
          { title: `${run.loss.tag}, and its last value` },
          sparkline(run.loss),
          last,
        );
      },
    },
    ...[...hparams.entries()]
      .filter(([, name]) => name)
      .map(([at, name]) => ({
        key: `hparam:${name}`,
        look: "hparam",
        title: name,
        value({ hparams: { [at]: text } }) {
          return text ? (Number.isNaN(Number(text)) ? text : Number(text)) : undefined;
        },
        draw: ({ hparams: { [at]: text } }) => text && element("span", { title: text }, text),
      })),
    {
      key: "step",
      title: "Last step",
      value: (run) => run.last_step ?? undefined,
      draw: (run) => run.last_step !== null && whole(run.last_step),
    },
    {
      key: "began",
      title: "Began",
      value: (run) => run.began ?? undefined,
      draw: ({ began }) => began > 0 && began < 1e12 && TIME.format(1000 * began),
    },
  ];
}

function firstFinding({ findings: [first, ...others], trouble }) {
  if (!first) return trouble && element("small", { title: trouble }, trouble);
  const more = others.length > 0 && `, and ${others.length} more`;
  const note = first.severity === "info" && "Note: ";
  return [
    element("", {}, note, heading(first), ` at step ${whole(first.step)}`, more),
    element("small", { title: first.message }, first.message),
  ];
}

function verdictOf(run) {
  return run.status === "sick" ? severityOf(run) : run.status;
}

function textsOf(run, hparams) {
  const found = run.findings.flatMap(({ rule, layer }) => [rule, titleOf(rule), layer]);
  const settings = hparams.flatMap((name, at) =>
    run.hparams[at] ? `${name}=${run.hparams[at]}` : [],
  );
  return [run.name, run.status, VERDICTS[verdictOf(run)][1], ...found, ...settings];
}

/** Numbers come before texts, and a missing value comes last in either direction. */
function compare(a, b, sign) {
  if (a === undefined || b === undefined) return (a === undefined) - (b === undefined);
  const [isText, isOtherText] = [typeof a === "string", typeof b === "string"];
  if (isText && isOtherText) return sign * NATURAL.compare(a, b);
  return sign * (isText - isOtherText || (a > b) - (a < b));
}

function tallyOf(runs, shown) {
  const part = (status, words) => {
    const count = shown.filter((run) => run.status === status).length;
    return count > 0 ? [`${whole(count)} ${words}`] : [];
  };
  const parts = [
    ...part("sick", "sick"),
    ...part("clean", "healthy"),
    ...part("no-statistics", "with no layer statistics"),
    ...part("unreadable", "unreadable"),
    ...part("pending", "still to read"),
  ];
  const some = shown.length < runs.length ? `${whole(shown.length)} of ` : "";
  return `${some}${counted(runs.length, "run")}${parts.length ? ": " : ""}${parts.join(", ")}`;
}
