"""What a logger and its callback share."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import fsspec
from lightning_utilities.core.rank_zero import rank_zero_only

from layerboard.format.hparams import flatten_hparams
from layerboard.lightning.layout import Layout
from layerboard.lightning.namespaces import pl
from layerboard.session.options import Options
from layerboard.session.ranks import Ranks
from layerboard.session.session import Session
from layerboard.storage import files, stalls

HPARAMS_FILE = "hparams.yaml"


class LoggerRun:
    def __init__(self, layout: Layout, options: Options, hparams: dict[str, Any]) -> None:
        self.layout = layout
        self.hparams, self.has_new_hparams = hparams, True
        # Added to Lightning's steps, which a new trainer counts from 0 again.
        self.offset = 0
        self._options = replace(options, hparams={})

    @cached_property
    def session(self) -> Session:
        """Made late, as asking for the folder settles its version."""
        folder = files.checked_folder(self.layout.log_dir)
        return Session(replace(self._options, logdir=folder), "lightning", _LaunchedRanks())

    def __getstate__(self) -> dict[str, Any]:
        """A spawned process must get the same folder, and tell this one what it did there."""
        return {**vars(self), "session": self.session}

    def expect(self, module: Any, is_fit: bool) -> None:
        """Another module has another run, unless it may be a checkpoint that is only evaluated."""
        if module is None or self.session.is_same_model(module):
            return
        own, known = flatten_hparams(dict(module.hparams)), flatten_hparams(self.hparams)
        if is_fit or not own.items() <= known.items():
            self.session.expect(module)
            self.offset, self.has_new_hparams = 0, True

    def flush(self) -> None:
        if not self.hparams and "session" not in vars(self):
            return
        output = self.session.output
        if output.is_open or (self.hparams and not output.holds_a_run()):
            self.write_hparams()
        output.flush()

    def write_hparams(self) -> None:
        """Late and all together, since TensorBoard shows only a run's first set."""
        if not (self.has_new_hparams and self.session.enabled and self.session.ranks.is_first):
            return
        session, self.has_new_hparams = self.session, False
        session.open()
        if self.hparams:
            session.writer.add_hparams(self.hparams)
        with session.notices.guard(f"save {HPARAMS_FILE}"):
            path = files.join(session.logdir, HPARAMS_FILE)
            # Saving has no time limit, as YAML takes minutes over a module.
            if stalls.ask(session.logdir, lambda: _has_place_for(path)):
                pl.core.saving.save_hparams_to_yaml(path, self.hparams)


class _LaunchedRanks(Ranks):
    """Outside a fit, when the process group may not exist."""

    @property
    def is_first(self) -> bool:
        return not getattr(rank_zero_only, "rank", 0)


def _has_place_for(path: str) -> bool:
    system, folder = fsspec.core.url_to_fs(files.split(path)[0])
    return bool(system.isdir(folder) and not system.exists(path))
