"""One HTML file that holds the front end, its charting script and every answer it may ask for."""

import base64
import gzip
import html
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from layerboard.diagnosis.finding import Finding
from layerboard.viewer import wire
from layerboard.viewer.assets import STATIC, plotly_script
from layerboard.viewer.measures import MEASURES
from layerboard.viewer.views import Views, catalogue

# For all runs together. A histogram takes about 200 bytes of the file.
_MOST_HISTOGRAMS = 100_000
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


def page(title: str, runs: Iterable[JudgedRun], count: int = 1, compact: bool = False) -> str:
    """`count` is about how many runs will come. A `compact` page has no layer's details."""
    script = _packed(plotly_script())
    answers = _answers(title, runs, 0 if compact else _MOST_HISTOGRAMS // count)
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
    title: str, runs: Iterable[JudgedRun], most_histograms: int
) -> Iterator[tuple[list[str], object]]:
    """Each answer, under the question's route, run and name."""
    is_sick = {}
    for run, views, findings in runs:
        is_sick[run] = any(finding.severity != "info" for finding in findings)
        yield ["overview", run], views.overview(findings)
        for name in MEASURES:
            yield ["measure", run, name], views.measure(name)
        if most_histograms:
            names = {layer.name for layer in views.layers}
            for name, details in views.details(names, findings, most_histograms).items():
                yield ["layer", run, name], details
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
