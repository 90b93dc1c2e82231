"""The report of every run under a path."""

import os
from collections.abc import Iterator, Sequence

from layerboard.events import files
from layerboard.events.reader import find_runs
from layerboard.notices import say
from layerboard.viewer.following import FollowedRun
from layerboard.viewer.logdir import run_name
from layerboard.viewer.page import JudgedRun, page


def report(path: str) -> str:
    """The runs are named from `path` on, so that sharing the file gives away no more of it."""
    folders, root = find_runs(path), files.normalized(path)
    title = os.path.basename(root if files.is_remote(root) else os.path.abspath(root))
    names = [run_name(folder, root) for folder in folders]
    runs = _judged([title if name == "." else name for name in names], folders, title)
    return page(title, runs, len(folders))


def _judged(names: Sequence[str], folders: Sequence[str], title: str) -> Iterator[JudgedRun]:
    """One at a time, as a large run takes much memory."""
    left_out = []
    for name, folder in zip(names, folders, strict=True):
        run = FollowedRun(folder)
        if (views := run.views()).samples:
            run.judge(views)
            yield JudgedRun(name, views, run.findings)
        else:
            left_out.append(name)
    if len(left_out) == len(names):
        raise ValueError(
            f"no run in {title} has layer statistics. They are logged by watch(model), Board() or "
            "BoardLogger(), from the first training step on."
        )
    if left_out:
        say(f"left out, for having no layer statistics: {', '.join(left_out)}")
