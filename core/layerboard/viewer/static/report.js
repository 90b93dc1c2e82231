// The page as one file, which holds every answer, gzipped.

import { bytesOf } from "./answers.js";
import { start } from "./app.js";
import { loadScript } from "./dom.js";

const contents = JSON.parse(document.getElementById("contents").textContent);
const answers = new Map(contents.answers.map(([key, packed]) => [JSON.stringify(key), packed]));

function unpack(packed) {
  const stream = new Blob([bytesOf(packed)]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).text();
}

async function ask(route, ...about) {
  const packed = answers.get(JSON.stringify(route === "catalogue" ? [route] : [route, ...about]));
  return packed ? unpack(packed) : "null";
}

async function loadPlotly() {
  const script = new Blob([await unpack(contents.plotly)], { type: "text/javascript" });
  await loadScript(URL.createObjectURL(script));
}

const app = start({ ask, plotly: loadPlotly(), compact: contents.compact });
const dark = matchMedia("(prefers-color-scheme: dark)");
dark.onchange = () => app.setTheme(dark.matches ? "dark" : "light");
dark.onchange();
