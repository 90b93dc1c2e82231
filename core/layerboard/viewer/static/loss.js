// The loss, above a heat map. It carries the step axis of both, and dragging across it zooms.

import { element } from "./dom.js";
import { number, whole } from "./format.js";
import { colour, curve, exceptions, plot } from "./plots.js";

// The chart overhangs its column by these margins, so that its axis lines up with the map.
const MARGIN = [56, 12, 8, 22];

export function createLoss(choose) {
  const chart = element(".loss");
  const absent = element(".no-loss", {}, "No loss is logged. In PyTorch: watcher.log(loss=loss)");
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
    async draw(loss, newAxis, scale, color, labelled) {
      const isNew = !axis;
      axis = newAxis;
      absent.hidden = Boolean(loss);
      const drawn = plot(chart, loss ? traces(loss, axis, scale, color) : [{ x: [], y: [] }], {
        margin: MARGIN,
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
        yaxis: { ...scale.layout, visible: Boolean(loss), showticklabels: labelled },
      });
      if (isNew) listen();
      await drawn;
    },
  };
}

function traces({ steps, values }, axis, scale, color) {
  const positions = Array.from(steps, (step) => axis.position(step, steps[0], steps.at(-1)));
  const text = Array.from(steps, (step, at) => `${number(values[at], 4)} at step ${whole(step)}`);
  const shown = (_, at) => positions[at] >= axis.range[0] && positions[at] <= axis.range[1];
  const isBad = (value) => !Number.isFinite(value);
  return [
    { ...curve(positions, values, scale, color), text, hoverinfo: "text" },
    ...exceptions(positions.filter(shown), values.filter(shown), scale, color, isBad),
  ];
}
