// From layers to the rows of the map. A deep model is folded by block, going by its layers' names.

const ROOMY_ROWS = 48;
const FEWEST_ROWS = 8;
const MOST_SIBLINGS = 128;
// A block's name ends at a dot or slash, or after a numbered word, as in `conv2_block1_bn`.
const BOUNDARY = /(?=[./])|(?<=\d[a-z]?)(?=_)/;

/**
 * `rows` each have a `label` and their `layers`, and a `key` if they are a folded block.
 * `opened` has the blocks that could be folded again, with the rows that they span.
 * `toggled` says by key which blocks the user opened or closed; `pinned` layers keep their own row,
 * and the `revealed` one does so even in a block that the user has closed.
 */
export function fold(names, { toggled, pinned, revealed }) {
  const top = branches(names.map((name) => ({ name, parts: name.split(BOUNDARY) })));
  const levels = openLevels(top);
  const [rows, opened] = [[], []];
  const visit = (node, level, nesting) => {
    const holdsPinned = () => node.layers.some((name) => pinned.has(name));
    const isOpen = () => node.layers.includes(revealed) || (toggled.get(node.key) ?? holdsPinned());
    if (!node.children || !(level < levels || isOpen())) return rows.push(node);
    const first = rows.length;
    node.children.forEach((child) => visit(child, level + 1, nesting + (level >= levels)));
    if (level >= levels) opened.push({ ...node, first, last: rows.length - 1, nesting });
  };
  top.forEach((node) => visit(node, 0, 0));
  return { rows, opened };
}

export function unfolded(names) {
  return { rows: names.map(leaf), opened: [] };
}

export function isDeep(names) {
  return names.length > ROOMY_ROWS;
}

/** The names of several lists, each in its own order, with shared names once. */
export function merged(lists) {
  return lists.reduce((names, others) => {
    const position = new Map(names.map((name, at) => [name, at]));
    const after = new Map();
    let anchor = others.some((name) => position.has(name)) ? -1 : names.length - 1;
    for (const name of others) {
      if (position.has(name)) anchor = position.get(name);
      else if (after.has(anchor)) after.get(anchor).push(name);
      else after.set(anchor, [name]);
    }
    return [after.get(-1) ?? [], names.map((name, at) => [name, after.get(at) ?? []])].flat(3);
  });
}

function leaf(name) {
  return { label: name, layers: [name] };
}

function block(label, children) {
  const layers = children.flatMap((child) => child.layers);
  return { key: label, label, layers, children };
}

/** Neighbours whose names go on alike form a block. Forward order is never changed. */
function branches(entries, depth = 0) {
  const groups = [];
  for (const entry of entries) {
    const [part, previous] = [entry.parts[depth], groups.at(-1)];
    if (part !== undefined && previous?.[0].parts[depth] === part) previous.push(entry);
    else groups.push([entry]);
  }
  const nodes = groups.map((group) => {
    if (group.length === 1) return leaf(group[0].name);
    const children = branches(group, depth + 1);
    const label = group[0].parts.slice(0, depth + 1).join("");
    return children.length === 1 ? children[0] : block(label, children);
  });
  return nodes.length > MOST_SIBLINGS ? stretches(nodes) : nodes;
}

/** A long list with no blocks of its own is cut into even stretches. */
function stretches(nodes) {
  const size = 5 * Math.ceil(nodes.length / (5 * ROOMY_ROWS));
  return Array.from({ length: Math.ceil(nodes.length / size) }, (_, at) => {
    const some = nodes.slice(at * size, (at + 1) * size);
    return some.length > 1 ? block(`${some[0].label} … ${some.at(-1).label}`, some) : some[0];
  });
}

/** How many levels of blocks fit when open. */
function openLevels(nodes) {
  const next = nodes.flatMap((node) => node.children ?? [node]);
  const fits = next.length <= ROOMY_ROWS || nodes.length < FEWEST_ROWS;
  return fits && next.length > nodes.length ? 1 + openLevels(next) : 0;
}
