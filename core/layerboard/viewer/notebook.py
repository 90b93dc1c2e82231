"""How a `Run` shows itself in a notebook: its findings and its map."""

import html

from layerboard.diagnosis.finding import Finding
from layerboard.model.layers import Layer
from layerboard.model.tables import Table
from layerboard.reading.series import Scalars
from layerboard.viewer import training
from layerboard.viewer.page import JudgedRun, page
from layerboard.viewer.views import Views

_FRAME = (
    '<iframe title="Layers" sandbox="allow-scripts" srcdoc="{page}" '
    'style="width: 100%; height: {height}px; border: 0"></iframe>'
)
_HEIGHT, _FINDING_HEIGHT, _MOST_FINDINGS_IN_VIEW = 560, 60, 2


def views_of(
    layers: list[Layer], tables: list[Table], scalars: dict[str, Scalars], skipped: list[str]
) -> Views:
    loss, _ = training.split(scalars)
    return Views(layers, tables, loss, skipped)


def display_html(path: str, summary: str, views: Views, findings: list[Finding]) -> str:
    # The caption remains where a notebook strips scripts, as one that is not trusted does.
    caption = f"<p><code>{html.escape(summary)}</code></p>"
    try:
        document = page(path, [JudgedRun(path, views, findings, {})], compact=True)
    except ModuleNotFoundError as error:
        listed = "".join(f"<li>{html.escape(str(each))}</li>" for each in findings)
        return f"{caption}<ul>{listed}</ul><p>{html.escape(str(error))}</p>"
    height = _HEIGHT + _FINDING_HEIGHT * min(len(findings), _MOST_FINDINGS_IN_VIEW)
    return caption + _FRAME.format(page=html.escape(document), height=height)
