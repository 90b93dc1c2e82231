// The filters of layers and of runs.

/**
 * A test of an item's texts, such as a layer's name and type. Every word must be in one of them,
 * and commas separate alternatives. `*` matches anything, and a number only the whole number.
 */
export function matcher(filter) {
  const alternatives = filter
    .split(",")
    .map((part) => part.split(/\s+/).filter(Boolean).map(expressionOf))
    .filter((words) => words.length);
  if (!alternatives.length) return () => true;
  const isIn = (texts) => (word) => texts.some((text) => word.test(text));
  return (...texts) => alternatives.some((words) => words.every(isIn(texts)));
}

function expressionOf(word) {
  const literal = (text) => text.replace(/[^\w]/g, "\\$&");
  // `17` matches `blocks.17.0`, but `dropout=0` must not match `dropout=0.1`, nor `lr=1` `lr=1e-05`.
  const end = word.includes("=") ? "(?!\\.?\\d|e[-+]\\d)" : "(?!\\d)";
  // `seed=3` matches `data/seed=3` and a run called `lr=1_seed=3`, but not `data_seed=3`.
  const wholeName = "(?:(?<!\\w)|(?<==[^=_]*_))";
  const before = /^\w.*=/.test(word) ? wholeName : /^\d/.test(word) ? "(?<!\\d)" : "";
  const after = /\d$/.test(word) ? end : "";
  return new RegExp(before + word.split(/\*+/).map(literal).join(".*") + after, "i");
}
