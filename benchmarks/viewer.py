"""How quickly the Layers tab draws a large run and many runs: `python -m benchmarks.viewer`.

The runs are synthetic, but the real session writes them, `layerboard show` serves them and Chromium
draws them. At the default size they take about 2 GB of temporary disk space.
"""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path

import numpy as np

from layerboard import cli
from layerboard.model.layers import Call, Layer, Parameter
from layerboard.session.options import Options
from layerboard.session.session import Session
from layerboard.stats.host import measure
from tests.viewer.browser import PATIENCE_SECONDS, browsers, layerboard_show

EVERY, LAYERS_PER_BLOCK, WIDTH, VARIANTS = 100, 10, 32, 64
SWEEP_LAYERS, SWEEP_SAMPLES = 10, 20
IDLE = '.page[aria-busy="false"]'
# Notes when the map first reaches the screen, counted from when the tab began to load.
STOPWATCH = """
window.drawnAt = new Promise((resolve) => {
  new MutationObserver((_, observer) => {
    if (!document.querySelector(".heat-map image")) return;
    observer.disconnect();
    requestAnimationFrame(() => setTimeout(() => resolve(performance.now())));
  }).observe(document, { childList: true, subtree: true });
});
"""
# Runs an action in the page, and gives the milliseconds until all of its effects are on the screen.
TIMED = """async (action) => {
  const began = performance.now();
  new Function("$", action)((selector) => document.querySelector(selector));
  do await new Promise(requestAnimationFrame);
  while (document.querySelector(".page").ariaBusy === "true");
  await new Promise((resolve) => setTimeout(resolve));
  return performance.now() - began;
}"""
TYPE = """const box = $('[aria-label="{}"]');
box.value = "{}";
box.dispatchEvent(new Event("input"));"""
ACTIONS = {
    "another measure": "$('.segments [value=activations]').click()",
    "another step": "$('[title=\"Previous sample\"]').click()",
    "another layer": "document.dispatchEvent(new KeyboardEvent('keydown', {key: 'ArrowDown'}))",
    "unfold every layer": "$('[type=checkbox]').click()",
    "another step, unfolded": "$('[title=\"Previous sample\"]').click()",
    "filter": TYPE.format("Filter layers", "blocks.1*"),
}
TABLE_ACTIONS = {
    "sort the runs": "$('[data-key=loss] button').click()",
    "filter the runs": TYPE.format("Filter runs", "seed=7"),
    "show all again": TYPE.format("Filter runs", ""),
}


def write_run(logdir: Path, layer_count: int, samples: int, seed: int = 0) -> None:
    """Dense layers with seven tensors each, and a loss for every step."""
    random = np.random.default_rng(seed)

    def readings(size: float, units: bool = False) -> list:
        scales = size * random.lognormal(0, 0.3, VARIANTS)
        arrays = (random.normal(0, scale, (WIDTH, WIDTH)).astype(np.float32) for scale in scales)
        return [measure(array, unit_axis=-1 if units else None) for array in arrays]

    names = ["blocks.{}.dense{}".format(*divmod(at, LAYERS_PER_BLOCK)) for at in range(layer_count)]
    parameters = (
        Parameter("weight", (WIDTH, WIDTH), "float32"),
        Parameter("bias", (WIDTH,), "float32"),
    )
    owned = [(name, each.name) for name in names for each in parameters]
    pools = {"weights": readings(0.1), "gradients": readings(1e-2), "updates": readings(1e-4)}
    outputs = readings(1, units=True)

    def drawn(pool: list, count: int) -> list:
        return [pool[at] for at in random.integers(len(pool), size=count).tolist()]

    options = {"logdir": logdir, "every": EVERY, "strict": True, "hparams": {"seed": seed}}
    session = Session(Options.parse(options), "numpy")
    session.start(0)
    session.describe(
        [Layer(name, "Dense", "dense", "relu", parameters=parameters) for name in names],
        [Call(name, (at - 1 if at else "input",)) for at, name in enumerate(names)],
    )
    for step in range(samples * EVERY):
        session.log(step, {"loss": random.lognormal(0, 0.1) * (1 + step) ** -0.3})
        if session.is_due(step):
            sample = session.sample(step)
            for kind, pool in pools.items():
                for key, reading in zip(owned, drawn(pool, len(owned)), strict=True):
                    sample.add(kind, key, reading)
            for name, reading in zip(names, drawn(outputs, len(names)), strict=True):
                sample.add("activations", (name, 0), reading)
            sample.commit()
            session.flush()
    session.finish()


def opened(browser, address: str):
    """In a new browser profile."""
    page = browser.new_context(viewport={"width": 1440, "height": 900}).new_page()
    page.set_default_timeout(1000 * PATIENCE_SECONDS)
    page.add_init_script(STOPWATCH)
    page.goto(address)
    is_report = address.startswith("file:")
    return page.main_frame if is_report else page.wait_for_selector("iframe").content_frame()


def visit(browser, address: str, label: str):
    """Open a run, and wait until the page has nothing left to do."""
    tab = opened(browser, address)
    tab.wait_for_selector(".heat-map image", state="attached")
    report(f"map drawn, {label}", tab.evaluate("window.drawnAt") / 1000)
    tab.wait_for_selector(".findings:not(:has-text('Diagnosing'))")
    tab.wait_for_selector(IDLE)
    report("  and every sample diagnosed", tab.evaluate("performance.now()") / 1000)
    return tab


def report(what: str, seconds: float, note: str = "") -> None:
    print(f"{what:<32}{seconds:6.2f} s  {note}".rstrip(), flush=True)


def act(tab, actions: dict[str, str]) -> None:
    for name, action in actions.items():
        report(name, tab.evaluate(TIMED, action) / 1000)
    assert tab.locator(".trouble").is_hidden(), tab.locator(".trouble").inner_text()
    tab.page.context.close()


def write_report(logs: Path) -> Path:
    path, began = logs.with_suffix(".html"), time.perf_counter()
    assert cli.main(["report", str(logs), "-o", str(path)]) == 0
    report("report written", time.perf_counter() - began, f"{path.stat().st_size / 1e6:.1f} MB")
    return path


def time_large_run(browser, logs: Path) -> None:
    began = time.perf_counter()
    with layerboard_show(logs) as server:
        report("layerboard show starts", time.perf_counter() - began)
        # The first visit reads the files, while TensorBoard's own reader does so too.
        visit(browser, server.address, "first visit").page.context.close()
        act(visit(browser, server.address, "second visit"), ACTIONS)
    act(visit(browser, write_report(logs).as_uri(), "in the report"), {})


def time_sweep(browser, logs: Path) -> None:
    with layerboard_show(logs) as server:
        for label, actions in (("first visit", {}), ("second visit", TABLE_ACTIONS)):
            tab = opened(browser, server.address)
            tab.wait_for_selector(".sweep td")
            report(f"table drawn, {label}", tab.evaluate("performance.now()") / 1000)
            tab.wait_for_selector(".sweep header p:not(:has-text('to read'))")
            report("  and every run diagnosed", tab.evaluate("performance.now()") / 1000)
            act(tab, actions)
    write_report(logs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=1000)
    parser.add_argument("--samples", type=int, default=500)
    parser.add_argument("--runs", type=int, default=200)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, browsers() as started:
        large, sweep = Path(folder, "large"), Path(folder, "sweep")
        write_run(large, arguments.layers, arguments.samples)
        size = sum(path.stat().st_size for path in large.iterdir())
        print(f"{arguments.layers:,} layers by {arguments.samples:,} samples: {size / 1e9:.2f} GB")
        time_large_run(started("chromium"), large)

        with contextlib.redirect_stderr(io.StringIO()):  # each run says where it logs
            for seed in range(arguments.runs):
                write_run(sweep / f"seed-{seed}", SWEEP_LAYERS, SWEEP_SAMPLES, seed)
        print(f"{arguments.runs:,} runs of {SWEEP_LAYERS} layers by {SWEEP_SAMPLES} samples")
        time_sweep(started("chromium"), sweep)


if __name__ == "__main__":
    main()
