// Reading an answer: JSON with typed arrays (`wire.py`), which a report may have packed (`fitting.py`).

const typed = (Type) => (value, form) => new Type(bytesOf(value[form]).buffer);
const TYPED = {
  float32: typed(Float32Array),
  float64: typed(Float64Array),
  uint8: typed(Uint8Array),
};
const PACKED = {
  palette({ palette, high, low }) {
    const values = new palette.constructor(low.length);
    for (let at = 0; at < low.length; at++) values[at] = palette[256 * high[at] + low[at]];
    return values;
  },
  roots: ({ roots }) => Float32Array.from(roots, (root) => root * root),
  /** Each histogram has its first two edges and its last two. The others lie evenly between. */
  corners({ corners, used, width }) {
    return Float64Array.from({ length: used.length * width }, (_, at) => {
      const [row, edge] = [Math.floor(at / width), at % width];
      const [least, low, high, most] = corners.subarray(4 * row, 4 * row + 4);
      if (edge === 0 || edge >= used[row]) return edge ? most : least;
      return low + ((high - low) * (edge - 1)) / (used[row] - 2 || 1);
    });
  },
};

export function decode(text) {
  return JSON.parse(text, (_, value) => {
    if (value?.constructor !== Object) return value;
    const [form] = Object.keys(value);
    if (Object.hasOwn(TYPED, form)) return TYPED[form](value, form);
    return Object.hasOwn(PACKED, form) ? PACKED[form](value) : value;
  });
}

export function bytesOf(base64) {
  if (Uint8Array.fromBase64) return Uint8Array.fromBase64(base64);
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
}
