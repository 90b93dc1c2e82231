"""The layout of TensorBoard's Custom Scalars tab."""

import re
from collections.abc import Iterable

from layerboard.format import summaries
from layerboard.writer.entries import Entries


class Charts:
    """TensorBoard shows only a run's latest layout, so each one that is written has all charts."""

    def __init__(self, entries: Entries) -> None:
        self._entries = entries
        self._layout: summaries.Charts = {}
        # The tags that share each chart of `add_scalars`.
        self.groups: dict[str, list[str]] = {}

    def add(self, layout: summaries.Charts) -> None:
        merged = {name: {**self._layout.get(name, {}), **each} for name, each in layout.items()}
        if (whole := {**self._layout, **merged}) != self._layout:
            self._entries.add_essential("charts", summaries.custom_scalars(whole))
            self._layout = whole

    def group(self, title: str, tags: Iterable[str]) -> None:
        group = self.groups.setdefault(title, [])
        if new := [tag for tag in tags if tag not in group]:
            group += new
            self.add({"Groups": {title: ["Multiline", [f"{re.escape(tag)}$" for tag in group]]}})
