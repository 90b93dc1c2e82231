// From a measure to the cells of a map. Where a cell covers several layers or samples, it shows the
// most extreme of them, never an average, so that folding cannot hide a fault.

const FAR_BELOW = 100;

export class Cells {
  /** Cover the samples from `first` to `last`, in no more than `mostColumns` columns. */
  constructor(map, rows, scale, first, last, mostColumns) {
    this.first = first;
    this.stride = Math.ceil((last - first + 1) / mostColumns);
    this.width = Math.ceil((last - first + 1) / this.stride);
    this.height = rows.length;
    this.map = map;
    // For each cell, where its value stands in the measure.
    this.sources = new Int32Array(this.width * this.height).fill(-1);

    const rank = ranking(scale);
    const layerAt = new Map(map.layers.map((name, at) => [name, at]));
    rows.forEach(({ layers }, row) => {
      const best = new Float64Array(this.width).fill(-1);
      for (const name of layers.filter((each) => layerAt.has(each))) {
        const start = layerAt.get(name) * map.steps.length;
        for (let sample = first; sample <= last; sample++) {
          const column = ((sample - first) / this.stride) | 0;
          const ranked = rank(map.values[start + sample]);
          if (ranked > best[column]) {
            best[column] = ranked;
            this.sources[row * this.width + column] = start + sample;
          }
        }
      }
    });
  }

  value(row, column) {
    const source = this.sources[row * this.width + column];
    return source < 0 ? NaN : this.map.values[source];
  }

  /** The layer, step and value that the cell over a sample shows. An empty one has no layer. */
  at(row, sample) {
    const column = Math.floor((sample - this.first) / this.stride);
    const source = this.sources[row * this.width + column];
    const { layers, steps, values } = this.map;
    if (source < 0) return { step: steps[sample], value: NaN };
    const layer = layers[Math.floor(source / steps.length)];
    return { layer, step: steps[source % steps.length], value: values[source] };
  }
}

/**
 * The largest size wins, unless another lies far below the typical one: were the two sides equal, a
 * healthy block would flicker between them. Only a NaN outranks a zero.
 */
function ranking({ kind, typical }) {
  if (kind !== "size") return (value) => value;
  return (value) => {
    if (value === Infinity) return value;
    return Math.min(Math.max(value / typical, typical / value / FAR_BELOW), Number.MAX_VALUE);
  };
}
