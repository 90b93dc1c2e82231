// Numbers as words. In a measure, NaN stands for "not measured" and Infinity for "not finite".

const WHOLE = new Intl.NumberFormat("en-US");

export function number(value, digits = 3, plain = isPlain(value)) {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "∞" : "−∞";
  const rounded = Number(value.toPrecision(digits));
  const text =
    plain || rounded === 0 || rounded === 1
      ? String(rounded)
      : rounded.toExponential().replace("+", "");
  return text.replaceAll("-", "−");
}

/** Several numbers, all with an exponent or all without. */
export function alike(values, digits) {
  return values.map((value) => number(value, digits, values.every(isPlain)));
}

/** The mean gets the digits that it needs beside a small deviation: 1.014 ± 0.018. */
export function spread(mean, std) {
  const decade = (value) => Math.floor(Math.log10(Math.abs(value)));
  const more = Math.min(Math.max(decade(mean) - decade(std) || 0, 0), 5);
  return `${number(mean, 2 + more)} ± ${number(std, 2)}`;
}

export function whole(value) {
  return WHOLE.format(value);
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

function isPlain(value) {
  return value === 0 || (Math.abs(value) >= 0.99e-3 && Math.abs(value) < 1e4);
}
