// The loss, above a heat map. It carries the step axis of both, and dragging across it zooms.

import { element, fill } from "./dom.js";
import { number, whole } from "./format.js";
import { colour, curve, exceptions, marks, plot } from "./plots.js";

// The chart overhangs its column by these margins, so that its axis lines up with the map.
const MARGIN = [56, 12, 8, 22];
const NOT_LOGGED = "No loss is logged. In PyTorch: watcher.log(loss=loss)";
const NEVER_FINITE = "The loss is NaN or infinite at every step.";

export function createLoss(choose) {
  const chart = element(".loss");
  const absent = element(".no-loss");
  let axis;

  function listen() {
    chart.on("plotly_click", ({ points }) => choose({ step: axis.stepAt(points[0].x) }));
    chart.on("plotly_relayout", (changes) => {
      const ends = [changes["xaxis.range[0]"], changes["xaxis.range[1]"]];
      if (ends.every(Number.isFinite)) choose({ zoom: ends.map((end) => axis.stepAt(end)) });
    });
  }

  return {
    node: element(".loss-frame", {}, absent, chart),
    async draw({ loss, spikes }, newAxis, scale, color, labelled) {
      const isNew = !axis;
      axis = newAxis;
      const hasNumbers = loss?.values.some(Number.isFinite);
      fill(absent, loss ? NEVER_FINITE : NOT_LOGGED).hidden = Boolean(hasNumbers);
      const shown = loss ? traces(loss, spikes, axis, scale, color) : [{ x: [], y: [] }];
      const drawn = plot(chart, shown, {
        margin: MARGIN,
        overhang: 5,
        dragmode: "zoom",
        hovermode: "x",
        hoverdistance: -1,
        hoverlabel: {
          bgcolor: colour("card"),
          bordercolor: colour("line"),
          font: { color: colour("text"), size: 12 },
        },
        xaxis: {
          ...axis.layout(chart.clientWidth - MARGIN[0] - MARGIN[1]),
          fixedrange: false,
          showline: true,
          ticks: "outside",
          ticklen: 3,
        },
        yaxis: { ...scale.layout, showgrid: Boolean(hasNumbers), showticklabels: labelled },
      });
      if (isNew) listen();
      await drawn;
    },
  };
}

function traces({ steps, values }, spikes, axis, scale, color) {
  const position = (step) => axis.position(step, steps[0], steps.at(-1));
  const positions = Array.from(steps, position);
  const peaks = new Set(spikes.map(({ step }) => step));
  const text = Array.from(steps, (step, at) => {
    return `${peaks.has(step) ? "Spike: " : ""}${number(values[at], 4)} at step ${whole(step)}`;
  });
  const inView = (place) => place >= axis.range[0] && place <= axis.range[1];
  const shown = (_, at) => inView(positions[at]);
  const isBad = (value) => !Number.isFinite(value);
  const seen = spikes.filter(({ step }) => inView(position(step)));
  const [x, y] = [seen.map(({ step }) => position(step)), seen.map((s) => scale.place(s.value))];
  return [
    { ...curve(positions, values, scale, color), text, hoverinfo: "text" },
    ...exceptions(positions.filter(shown), values.filter(shown), scale, color, isBad),
    ...(seen.length ? [{ ...marks(x, y, "diamond", colour("spike"), 8), name: "spikes" }] : []),
  ];
}
