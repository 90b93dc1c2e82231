"""The report of every run under a path."""

import os
from collections.abc import Iterable, Iterator, Sequence

from layerboard.diagnosis.engine import Diagnosis
from layerboard.notices import say
from layerboard.reading.history import History
from layerboard.storage import files
from layerboard.viewer.following import views_of
from layerboard.viewer.logdir import run_name
from layerboard.viewer.page import JudgedRun, page
from layerboard.viewer.summary import summary_of


def report(path: str, folders: Sequence[str], histories: Iterable[History]) -> str:
    """The runs are named from `path` on, so that sharing the file gives away no more of it."""
    root = files.normalized(path)
    title = os.path.basename(root if files.is_remote(root) else files.absolute(root))
    names = [run_name(folder, root) for folder in folders]
    if title not in names:
        names = [title if name == "." else name for name in names]
    return page(title, _judged(names, histories, root), len(names))


def _judged(names: Iterable[str], histories: Iterable[History], root: str) -> Iterator[JudgedRun]:
    """One at a time, as a large run takes much memory."""
    left_out, is_empty = [], True
    for name, history in zip(names, histories, strict=True):
        views = views_of(history)
        if damage := history.warnings:
            say(damage[0] + (f" (and {len(damage) - 1:,} more)" if damage[1:] else ""))
        if views.samples:
            is_empty = False
            diagnosis = Diagnosis()
            for table in views.samples:
                diagnosis.observe(history.model, table)
            summary = summary_of(history, views, diagnosis.findings)
            yield JudgedRun(name, views, diagnosis.findings, diagnosis.spikes, summary)
        else:
            left_out.append(name)
    if is_empty:
        raise ValueError(
            f"no run in {root} has layer statistics. They are logged by watch(model), Board() or "
            "BoardLogger(), from the first training step on."
        )
    if left_out:
        say(f"left out, for having no layer statistics: {', '.join(left_out)}")
