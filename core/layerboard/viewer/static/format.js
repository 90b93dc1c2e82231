// Numbers as words. In a measure, NaN stands for "not measured" and Infinity for "not finite".

export function number(value, digits = 3) {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "∞" : "−∞";
  const rounded = Number(value.toPrecision(digits));
  const plain = rounded === 0 || (Math.abs(rounded) >= 1e-3 && Math.abs(rounded) < 1e4);
  const text = plain ? String(rounded) : rounded.toExponential().replace("+", "");
  return text.replaceAll("-", "−");
}

export function whole(value) {
  return value.toLocaleString("en-US");
}

export function counted(count, noun) {
  return `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function shortStep(step) {
  if (step >= 1e6 && step % 1e4 === 0) return `${step / 1e6}M`;
  return step >= 1e3 && step % 100 === 0 ? `${step / 1e3}k` : String(step);
}

export function measured(value, scale) {
  if (Number.isNaN(value)) return "not measured";
  if (value === Infinity) return "NaN or ∞";
  if (scale === "share") return `${number(100 * value)}%`;
  return scale === "count" ? whole(value) : number(value);
}

export function shape(sizes) {
  return sizes.length ? sizes.map((size) => size ?? "?").join(" × ") : "scalar";
}
