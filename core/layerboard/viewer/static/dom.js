// Small helpers. Logged text reaches the page only through these, and so only ever as text.

/** `element("button.chip.small", { onclick }, "text", child)`. Empty children are left out. */
export function element(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const { style, dataset, ...plain } = properties;
  const made = Object.assign(document.createElement(tag || "div"), plain);
  made.classList.add(...classes);
  Object.assign(made.style, style);
  Object.assign(made.dataset, dataset);
  return fill(made, ...children);
}

export function fill(parent, ...children) {
  parent.replaceChildren(...children.flat().filter(Boolean));
  return parent;
}

/** As `fill`, but if nothing has changed the old elements stay, and keep the keyboard's focus. */
export function refill(parent, ...children) {
  const fresh = fill(parent.cloneNode(), ...children);
  if (!fresh.isEqualNode(parent)) parent.replaceChildren(...fresh.childNodes);
}

/** A name that loses its beginning, and never its end, where there is too little room. */
export function ending(name) {
  return element("span.name", { title: name }, element("bdi", {}, name));
}

/** Rows of a term and its description. */
export function facts(rows) {
  const row = ([term, ...words]) => [element("dt", {}, term), element("dd", {}, ...words)];
  return element("dl", {}, rows.flatMap(row));
}

export function loadScript(src) {
  return new Promise((onload, onerror) => {
    document.head.append(element("script", { src, onload, onerror }));
  });
}

/** A function that runs again only when an argument is another object than the last time. */
export function memo(compute) {
  let last, result;
  return (...args) => {
    if (last?.length !== args.length || args.some((each, at) => each !== last[at])) {
      result = compute(...args);
      last = args;
    }
    return result;
  };
}

/** How far along a box the pointer is, from 0 to just under 1. */
export function pointerShare(event, node) {
  const box = node.getBoundingClientRect();
  const share = (offset, size) => Math.min(Math.max(offset / size, 0), 0.999999);
  return {
    x: share(event.clientX - box.left, box.width),
    y: share(event.clientY - box.top, box.height),
  };
}

const tooltip = element(".tooltip", { role: "tooltip", hidden: true });

export function showTooltip(event, ...children) {
  document.body.append(fill(tooltip, ...children));
  tooltip.hidden = false;
  const beside = (at, size, room) => (at + 16 + size > room ? at - 12 - size : at + 16);
  tooltip.style.left = `${beside(event.clientX, tooltip.offsetWidth, innerWidth)}px`;
  tooltip.style.top = `${beside(event.clientY, tooltip.offsetHeight, innerHeight)}px`;
}

export function hideTooltip() {
  tooltip.hidden = true;
}
