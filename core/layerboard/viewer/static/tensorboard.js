// The page inside TensorBoard, which calls `render` in a frame of its own origin.

import { Address } from "./address.js";
import { element, loadScript, memo } from "./dom.js";

const POLL_MILLISECONDS = 5000;

export async function render() {
  // TensorBoard's tabs share its address, and some have a `run` of their own in it.
  const address = new Address(parent, "lb.");
  // The charting script is by far the largest file, so it does not wait for the other modules. The
  // table of all runs has no need of it. A failure is reported when a chart is first needed.
  const plotly = memo(loadPlotly);
  opensOnRun(address)
    .then((isNeeded) => isNeeded && plotly())
    .catch(() => {});
  const [{ start }] = await Promise.all([import("./app.js"), loadStyle()]);
  const app = start({ ask, plotly, address });
  followTheme(app);
  followReloadButton(app);
  setInterval(app.poll, POLL_MILLISECONDS);
}

async function ask(route, run = "", name = "") {
  // Relative addresses, so that any --path_prefix works.
  const reply = await fetch(`${route}?${new URLSearchParams({ run, name })}`);
  if (!reply.ok) throw new Error(await reply.text());
  return reply.text();
}

async function opensOnRun(address) {
  return "run" in address.read() || JSON.parse(await ask("catalogue", "", "any")).runs.length < 2;
}

function loadStyle() {
  return new Promise((onload) => {
    const href = "static/style.css";
    document.head.append(element("link", { rel: "stylesheet", href, onload, onerror: onload }));
  });
}

async function loadPlotly() {
  try {
    await loadScript("plotly.js");
  } catch {
    throw new Error(await (await fetch("plotly.js")).text());
  }
}

function followTheme(app) {
  const host = parent.document.body;
  const follow = () => app.setTheme(host.classList.contains("dark-mode") ? "dark" : "light");
  new MutationObserver(follow).observe(host, { attributeFilter: ["class"] });
  follow();
}

function followReloadButton(app) {
  const { port1: ours, port2: theirs } = new MessageChannel();
  ours.onmessage = ({ data }) => {
    const { type, id, isReply } = JSON.parse(data);
    if (isReply) return;
    ours.postMessage(JSON.stringify({ type, id, payload: null, error: null, isReply: true }));
    if (type === "experimental.DataReloaded") app.reload();
  };
  parent.postMessage("experimental.bootstrap", location.origin, [theirs]);
}
