// What the page knows about the runs. An answer stays the same object until it is out of date.

import { decode } from "./packed.js";

const MOST_KEPT = 80;

export class Answers {
  #ask;
  #kept = new Map();

  /** `ask(route, run, name)` resolves to JSON text. */
  constructor(ask) {
    this.#ask = ask;
  }

  catalogue() {
    return this.#get(["catalogue", "", "any"]);
  }

  /** The table of all runs. */
  runs() {
    return this.#get(["runs"]);
  }

  overview(run) {
    return this.#get(["overview", run]);
  }

  /** A `measure`, a `layer` or the `training` of a run, as of its overview. */
  async about(route, run, ...name) {
    const { version, curves_version: curves } = await this.overview(run);
    const current = route === "training" ? `${version} ${curves}` : version;
    return this.#get([route, run, ...name], current);
  }

  /** A report leaves out a layer's curves, since they are rows of the maps of these `measures`. */
  async layer(run, name, measures) {
    const details = await this.about("layer", run, name);
    if (!details || details.curves) return details;
    const maps = await Promise.all(measures.map(({ key }) => this.about("measure", run, key)));
    const curves = maps.flatMap(({ layers, steps, values }, at) => {
      const start = layers.indexOf(name) * steps.length;
      const curve = { steps, values: values.subarray(start, start + steps.length) };
      return start < 0 ? [] : [[measures[at].key, curve]];
    });
    return { ...details, curves: Object.fromEntries(curves) };
  }

  /**
   * Ask for the catalogue and these runs' overviews again. Returns whether any has changed.
   * Unless it is to `seekNewest`, the catalogue's `first` is any run.
   */
  async refresh(runs, seekNewest) {
    let changed = await this.#renew(["catalogue", "", "any"], seekNewest && ["catalogue"]);
    const { runs: listed } = await this.catalogue();
    for (const run of listed) {
      if (runs.includes(run)) changed = (await this.#renew(["overview", run])) || changed;
      else this.#kept.delete(JSON.stringify(["overview", run]));
    }
    return changed;
  }

  refreshRuns() {
    return this.#renew(["runs"]);
  }

  async #renew(question, asked) {
    const text = await this.#ask(...(asked || question));
    const key = JSON.stringify(question);
    if ((await this.#kept.get(key)?.text) === text) return false;
    this.#keep(key, { text: Promise.resolve(text) });
    return true;
  }

  #get(question, version) {
    const key = JSON.stringify(question);
    const kept = this.#kept.get(key);
    const isCurrent = kept && kept.version === version;
    return this.#keep(key, isCurrent ? kept : { text: this.#ask(...question), version });
  }

  #keep(key, entry) {
    if (!entry.answer) {
      entry.answer = entry.text.then(decode);
      entry.answer.catch(() => this.#kept.get(key) === entry && this.#kept.delete(key));
    }
    // A Map keeps its order, so the first key is the one used least recently.
    this.#kept.delete(key);
    this.#kept.set(key, entry);
    if (this.#kept.size > MOST_KEPT) this.#kept.delete(this.#kept.keys().next().value);
    return entry.answer;
  }
}
