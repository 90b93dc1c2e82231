// The page as one file, which holds every answer, gzipped.

import { Address } from "./address.js";
import { start } from "./app.js";
import { loadScript, memo } from "./dom.js";
import { bytesOf } from "./packed.js";

const contents = JSON.parse(document.getElementById("contents").textContent);
const answers = new Map(contents.answers.map(([key, packed]) => [JSON.stringify(key), packed]));

function unpack(packed) {
  const stream = new Blob([bytesOf(packed)]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).text();
}

async function ask(route, ...about) {
  // A question with no answer of its own gets that of its beginning, as for a measure of no layer.
  const keys = [2, 1, 0].map((length) => JSON.stringify([route, ...about.slice(0, length)]));
  const packed = answers.get(keys.find((key) => answers.has(key)));
  return packed ? unpack(packed) : "null";
}

async function loadPlotly() {
  const script = new Blob([await unpack(contents.plotly)], { type: "text/javascript" });
  await loadScript(URL.createObjectURL(script));
}

// A notebook's frame has no address of its own.
const { compact } = contents;
const address = compact ? null : new Address(window);
const app = start({ ask, plotly: memo(loadPlotly), address, compact });
const dark = matchMedia("(prefers-color-scheme: dark)");
dark.onchange = () => app.setTheme(dark.matches ? "dark" : "light");
dark.onchange();
