// Leaving out the labels of an axis that would touch or be cut off, and so read as other numbers.

const [GAP, LINE] = [8, 12];
const ruler = document.createElement("canvas").getContext("2d");

/** Plotly's settings for an x axis of so many `pixels`, with this much `room` at each end. */
export function fittedAcross(axis, pixels, room, font) {
  return fitted(axis, pixels, (text, at) => {
    const width = widthOf(text, font);
    return at - width / 2 >= -room[0] && at + width / 2 <= pixels + room[1] && width + GAP;
  });
}

/** The same for a y axis, with this much `room` on its left. */
export function fittedDown(axis, pixels, room, font) {
  return fitted(axis, pixels, (text) => widthOf(text, font) <= room && LINE);
}

/** `lengthOf` gives what a label takes along the axis, or false if it has no place. */
function fitted(axis, pixels, lengthOf) {
  if (!axis?.tickvals) return axis;
  const [low, high] = axis.range;
  const ticks = axis.tickvals
    .map((value, index) => {
      const [text, at] = [axis.ticktext[index], (pixels * (value - low)) / (high - low)];
      return { value, text, at, length: lengthOf(text, at) };
    })
    .filter(({ length }) => length)
    .sort((a, b) => a.at - b.at);
  const isClear = (tick, index, all) =>
    !index || tick.at - all[index - 1].at >= (tick.length + all[index - 1].length) / 2;
  let kept = ticks;
  for (let every = 2; !kept.every(isClear); every++)
    kept = ticks.filter((_, at) => at % every === 0);
  const [tickvals, ticktext] = ["value", "text"].map((part) => kept.map((tick) => tick[part]));
  return { ...axis, tickmode: "array", tickvals, ticktext };
}

function widthOf(text, font) {
  ruler.font = font;
  return ruler.measureText(text).width;
}
