// The page inside TensorBoard, which calls `render` in a frame of its own origin.

import { start } from "./app.js";
import { element, loadScript } from "./dom.js";

const POLL_MILLISECONDS = 5000;

export async function render() {
  const sheet = element("link", { rel: "stylesheet", href: "static/style.css" });
  await new Promise((resolve) => {
    sheet.onload = sheet.onerror = resolve;
    document.head.append(sheet);
  });
  const app = start({ ask, plotly: loadPlotly() });
  followTheme(app);
  followReloadButton(app);
  // TensorBoard hides the frame, rather than removing it, while another tab is shown.
  setInterval(() => !document.hidden && innerWidth > 0 && app.poll(), POLL_MILLISECONDS);
}

async function ask(route, run = "", name = "") {
  // Relative addresses, so that any --path_prefix works.
  const reply = await fetch(`${route}?${new URLSearchParams({ run, name })}`);
  if (!reply.ok) throw new Error(await reply.text());
  return reply.text();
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
