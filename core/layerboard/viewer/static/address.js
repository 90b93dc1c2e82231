// The part of the address after `#`, as `name=value` pairs. Those without our prefix are left alone.

const RETRY_MILLISECONDS = 2000;

export class Address {
  #host;
  #prefix;
  #known;
  #retry;

  /** `host` is the window whose address the user sees. */
  constructor(host, prefix = "") {
    [this.#host, this.#prefix] = [host, prefix];
  }

  read() {
    const ours = this.#parts(true).map((part) => part.slice(this.#prefix.length));
    const pairs = Object.fromEntries(new URLSearchParams(ours.join("&")));
    this.#known = canonical(pairs);
    return pairs;
  }

  linkTo(pairs) {
    const part = ([name, text]) => `${this.#prefix}${name}=${escaped(text)}`;
    const hash = [...this.#parts(false), ...Object.entries(pairs).map(part)].join("&");
    return Object.assign(new URL(this.#host.location.href), { hash }).href;
  }

  /** If it `isNewPage`, the browser's Back button returns to the one before. */
  write(pairs, isNewPage) {
    clearTimeout(this.#retry);
    if (canonical(pairs) === this.#known) return;
    const { history } = this.#host;
    try {
      history[isNewPage ? "pushState" : "replaceState"](history.state, "", this.linkTo(pairs));
      this.#known = canonical(pairs);
    } catch {
      // Browsers limit how often it may change, and a key that is held down goes over the limit.
      this.#retry = setTimeout(() => this.write(pairs, isNewPage), RETRY_MILLISECONDS);
    }
  }

  /** Calls `listener(pairs)` when the user edits the address, or goes back or forward. */
  listen(listener) {
    this.#host.addEventListener("hashchange", () => {
      const [before, pairs] = [this.#known, this.read()];
      if (this.#known !== before) listener(pairs);
    });
  }

  #parts(areOurs) {
    const parts = this.#host.location.hash.slice(1).split("&").filter(Boolean);
    return parts.filter(
      (part) => (part.startsWith(this.#prefix) && part.includes("=")) === areOurs,
    );
  }
}

function canonical(pairs) {
  return JSON.stringify(Object.entries(pairs).sort());
}

/** Brackets too, which mail and chat programs take for the end of a link. */
function escaped(text) {
  return new URLSearchParams({ "": text }).toString().slice(1).replaceAll("+", "%20");
}
