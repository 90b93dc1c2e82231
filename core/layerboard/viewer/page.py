"""One HTML file that holds the front end, its charting script and every answer it may ask for."""

import base64
import gzip
import html
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from layerboard.diagnosis.finding import Finding
from layerboard.viewer import wire
from layerboard.viewer.assets import STATIC, plotly_script
from layerboard.viewer.fitting import Fit
from layerboard.viewer.summary import Summary, table_of
from layerboard.viewer.views import Views, catalogue

# For all runs together. With the charting script, the file is then small enough to mail.
_MOST_BYTES = 8_000_000
# The browser itself then refuses any request to the network.
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' data: blob:; style-src 'unsafe-inline'; "
    "img-src data: blob:"
)
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<link rel="icon" href="data:,">
<title>{title} · layerboard</title>
<style>{style}</style>
<script type="importmap">{modules}</script>
<script type="application/json" id="contents">{contents}</script>
<script type="module">import "layerboard/report.js";</script>
<body><noscript>This report needs JavaScript. It uses no network.</noscript></body>
</html>
"""


class JudgedRun(NamedTuple):
    name: str
    views: Views
    findings: Sequence[Finding]
    # The first and last step of each spike in the loss.
    spikes: Mapping[int, int]
    summary: Summary | None = None


def page(title: str, runs: Iterable[JudgedRun], count: int = 1, compact: bool = False) -> str:
    """`count` is about how many runs will come. A `compact` page has no layer's details."""
    script = _packed(plotly_script())
    answers = _answers(title, runs, _MOST_BYTES // count, compact)
    packed = [[question, _packed(wire.encode(answer))] for question, answer in answers]
    contents = json.dumps({"compact": compact, "plotly": script, "answers": packed})
    return _PAGE.format(
        policy=_POLICY,
        title=html.escape(title),
        style=(STATIC / "style.css").read_text("utf-8"),
        modules=json.dumps({"imports": _modules()}),
        # With no "<" in it, no logged text can end the script element.
        contents=contents.replace("<", "\\u003c"),
    )


def _answers(
    title: str, runs: Iterable[JudgedRun], most_bytes: int, compact: bool
) -> Iterator[tuple[list[str], object]]:
    """Each answer, under the question's route, run and name."""
    summaries, is_sick = {}, {}
    for run, views, findings, spikes, summary in runs:
        is_sick[run] = any(finding.severity != "info" for finding in findings)
        summaries[run] = summary
        fit = Fit.of(views, most_bytes)
        yield ["overview", run], fit.overview(views.overview(findings, spikes=spikes), views)
        for name, measure in views.measures.items():
            yield ["measure", run, name], fit.map(views.measure(name), measure.scale)
        yield ["measure", run], views.measure("")  # for one that only a compared run has
        if not compact:
            yield ["training", run], views.training(findings, fit.histograms, fit.points)
            # The page takes a layer's curves from the maps.
            names = {layer.name for layer in views.layers}
            for name, details in views.details(names, findings, fit.histograms, False).items():
                yield ["layer", run, name], fit.details(details)
    yield ["runs"], table_of(summaries)
    yield ["catalogue"], catalogue(list(is_sick), max(is_sick, key=is_sick.__getitem__), title)


def _modules() -> dict[str, str]:
    """The modules as data URLs. These have no folder, so they import each other by full name."""
    modules = {}
    for path in sorted(STATIC.glob("*.js")):
        source = re.sub(rb'(?<=from ")\./', b"layerboard/", path.read_bytes())
        encoded = base64.b64encode(source).decode()
        modules[f"layerboard/{path.name}"] = f"data:text/javascript;charset=utf-8;base64,{encoded}"
    return modules


def _packed(data: bytes) -> str:
    return base64.b64encode(gzip.compress(data, 6, mtime=0)).decode()
