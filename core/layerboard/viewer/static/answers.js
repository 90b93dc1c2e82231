// What the page knows about the runs. An answer stays the same object until it is out of date.

const TYPED = { float32: Float32Array, float64: Float64Array };
const MOST_KEPT = 32;

export class Answers {
  #ask;
  #kept = new Map();

  /** `ask(route, run, name)` resolves to JSON text. */
  constructor(ask) {
    this.#ask = ask;
  }

  catalogue() {
    return this.#get(["catalogue"]);
  }

  overview(run) {
    return this.#get(["overview", run]);
  }

  /** A `measure` or a `layer` of a run, as of its overview. */
  async about(route, run, name) {
    const { version } = await this.overview(run);
    return this.#get([route, run, name], version);
  }

  /**
   * Ask for the catalogue and these runs' overviews again. Returns whether any has changed.
   * Naming the run to stay `on` spares the search for the one to open.
   */
  async refresh(runs, on) {
    let changed = await this.#renew(["catalogue"], [on]);
    const { runs: listed } = await this.catalogue();
    for (const run of listed) {
      if (runs.includes(run)) changed = (await this.#renew(["overview", run])) || changed;
      else this.#kept.delete(keyOf(["overview", run]));
    }
    return changed;
  }

  async #renew(question, hints = []) {
    const text = await this.#ask(...question, ...hints);
    const key = keyOf(question);
    if ((await this.#kept.get(key)?.text) === text) return false;
    this.#keep(key, Promise.resolve(text));
    return true;
  }

  #get(question, version) {
    const key = keyOf(question, version);
    const kept = this.#kept.get(key);
    return this.#keep(key, kept?.text ?? this.#ask(...question), kept?.answer);
  }

  #keep(key, text, answer = text.then(decode)) {
    answer.catch(() => this.#kept.delete(key));
    // A Map keeps its order, so the first key is the one used least recently.
    this.#kept.delete(key);
    this.#kept.set(key, { text, answer });
    if (this.#kept.size > MOST_KEPT) this.#kept.delete(this.#kept.keys().next().value);
    return answer;
  }
}

export function bytesOf(base64) {
  if (Uint8Array.fromBase64) return Uint8Array.fromBase64(base64);
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
}

function keyOf(question, version = "") {
  return JSON.stringify([...question, version]);
}

function decode(text) {
  return JSON.parse(text, (_, value) => {
    const type = Object.keys(TYPED).find((name) => typeof value?.[name] === "string");
    return type ? new TYPED[type](bytesOf(value[type]).buffer) : value;
  });
}
