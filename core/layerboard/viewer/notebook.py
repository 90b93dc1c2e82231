"""How a `Run` shows itself in a notebook: its findings and its map."""

import html

from layerboard.events.run import Run
from layerboard.viewer.loss import Loss, loss_tag
from layerboard.viewer.page import JudgedRun, page
from layerboard.viewer.views import Views

_FRAME = (
    '<iframe title="Layers" sandbox="allow-scripts" srcdoc="{page}" '
    'style="width: 100%; height: {height}px; border: 0"></iframe>'
)
_HEIGHT, _FINDING_HEIGHT, _MOST_FINDINGS_IN_VIEW = 560, 60, 2


def display_html(run: Run) -> str | None:
    """None if the run has no layer statistics, which makes a notebook show its `repr`."""
    if not run._tables:
        return None
    tag = loss_tag(run.scalars)
    loss = Loss(tag, run.scalars[tag].steps, run.scalars[tag].values) if tag else None
    judged = JudgedRun(run.path, Views(run.layers, run._tables, loss, run.skipped), run.findings)
    # The caption remains where a notebook strips scripts, as one that is not trusted does.
    caption = f"<p><code>{html.escape(repr(run))}</code></p>"
    try:
        document = page(run.path, [judged], compact=True)
    except ModuleNotFoundError as error:
        findings = "".join(f"<li>{html.escape(str(each))}</li>" for each in run.findings)
        return f"{caption}<ul>{findings}</ul><p>{html.escape(str(error))}</p>"
    height = _HEIGHT + _FINDING_HEIGHT * min(len(run.findings), _MOST_FINDINGS_IN_VIEW)
    return caption + _FRAME.format(page=html.escape(document), height=height)
