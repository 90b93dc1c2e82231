// What the page says in place of a map.

import { element } from "./dom.js";

const LINES = [
  ["PyTorch", "from layerboard.torch import watch\nwatch(model)"],
  ["Keras", "from layerboard.keras import Board\nmodel.fit(x, y, callbacks=[Board()])"],
  ["Lightning", "from layerboard.lightning import BoardLogger\nTrainer(logger=BoardLogger())"],
];

export function noRuns(logdir) {
  return howToLog("No runs yet", "There is no run under ", element("code", {}, logdir), ".");
}

export function noStatistics(run) {
  const cause = " has no sampled step: it has only just begun, or was logged without layerboard.";
  return howToLog("No layer statistics", element("code", {}, run), cause);
}

export function noSuchRun(run, logdir, showAll) {
  const [name, folder] = [run, logdir].map((text) => element("code", {}, text));
  return [
    element("h2", {}, "This run is not there"),
    element("p", {}, name, " is not under ", folder, ". It may have been deleted or moved."),
    element("button.link", { onclick: showAll }, "Show all runs"),
  ];
}

/** A fetch that reaches no server fails with a TypeError. */
export function isOutage(error) {
  return error instanceof TypeError && /fetch|load|network/i.test(error.message);
}

export function failure(error) {
  return isOutage(error)
    ? "TensorBoard is not answering, so what you see may be old. This page will go on once it is."
    : `The Layers tab could not be drawn. ${error.message}`;
}

function howToLog(title, ...cause) {
  return [
    element("h2", {}, title),
    element(
      "p",
      {},
      ...cause,
      " Add layerboard to your training, and its layers will appear here.",
    ),
    element(
      "dl",
      {},
      LINES.flatMap(([name, code]) => [
        element("dt", {}, name),
        element("dd", {}, element("pre", {}, code)),
      ]),
    ),
  ];
}
