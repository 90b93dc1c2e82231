"""Finding the run that a resume continues.

Joining a run hides its steps from the resumed one on, so in any doubt no run is joined.
"""

import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from layerboard.format import stretches
from layerboard.format.hparams import HParam
from layerboard.format.stretches import Stretch
from layerboard.reading.history import History
from layerboard.storage import files

# What a resume of the same experiment may well change: its length, and where it starts from.
_MAY_CHANGE = re.compile(
    r"(.*/)?((max|num|n|total|train|start|initial)_)*(epochs?|steps|iters|iterations)"
    r"|(.*/)?(.*resume.*|(ckpt|checkpoint)(_path|_dir|_file)?)",
    re.IGNORECASE,
)
# From one process to the next, an object's address differs, and so does the order of a set.
_ADDRESS, _BRACES = re.compile(r" at 0x[0-9a-fA-F]+"), re.compile(r"\{([^{}]*)\}")
# A killed job went on past its last sample. This is how far, if its samples do not suggest more.
_LONGEST_GAP = 1_000


def digest_of(structure: Iterable[object]) -> str:
    listed = sorted(map(str, structure))
    return f"{zlib.crc32(str(listed).encode()):08x}" if listed else ""


class StoredRun:
    """Reads no more of a run than the questions need."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def stretches(self) -> Iterator[Stretch]:
        for path in files.event_files(self.folder):
            with files.open_file(path) as file:
                yield from stretches.read(file)

    @cached_property
    def history(self) -> History:
        history = History(self.folder, with_histograms=False)
        history.update()
        return history

    @cached_property
    def first(self) -> Stretch:
        """The first stretch. For a log that has none, one is made from its hyperparameters."""
        return next(self.stretches(), None) or Stretch("", self.history.hparams, 0)

    @property
    def end(self) -> int | None:
        """The step of the final weights, unless the job was killed or is still running."""
        samples = self.history.samples
        return samples[-1].step if samples and samples[-1].facts.final else None

    def may_have_reached(self, step: int) -> bool:
        if self.end is not None:
            return step <= self.end
        steps = [table.step for table in self.history.samples[-2:]]
        return len(steps) < 2 or step <= steps[1] + max(_LONGEST_GAP, 2 * (steps[1] - steps[0]))

    def differences(self, new: Stretch) -> list[str]:
        """Between this run's experiment and a new stretch's, leaving out what may change."""
        if self.first.model and new.model and self.first.model != new.model:
            return ["the model"]
        changed = _changed(self.first.hparams, new.hparams)
        return [name for name in changed if not _MAY_CHANGE.fullmatch(name)]


class Choice(NamedTuple):
    run: StoredRun | None
    # Why no run is joined, if the folder holds any.
    reason: str = ""


def runs_of_experiment(runs: Sequence[StoredRun], new: Stretch) -> list[StoredRun]:
    same = [run for run in runs if not run.differences(new)]
    return [run for run in same if _is_exactly(run.first.hparams, new.hparams)] or same


def choose(runs: Sequence[StoredRun], new: Stretch, own_folder: str | None) -> Choice:
    """The run that `new` continues. That in `own_folder` is known to be of the same job."""
    step = new.first_step
    if not (same := runs_of_experiment(runs, new)):
        names = min((run.differences(new) for run in runs), key=len, default=None)
        return Choice(None, f"which differs in {', '.join(names[:3])}" if names else "")
    earlier = [run for run in same if run.first.first_step <= step]
    candidates = (
        [run for run in earlier if run.folder == own_folder]
        or [run for run in earlier if run.end == step]
        or [run for run in earlier if run.may_have_reached(step)]
        or earlier
    )
    if not earlier:
        return Choice(None, f"which began after step {step:,}")
    if any(_has_finished_from(run, step) for run in candidates):
        return Choice(None, f"which has already trained on from step {step:,} to its end")
    if len(candidates) > 1:
        return Choice(None, f"but this may be a resume of any of {len(candidates)} runs there")
    return Choice(candidates[0])


def _has_finished_from(run: StoredRun, step: int) -> bool:
    """If so, this is a second experiment from one checkpoint, and not a retry after a crash."""
    return run.end != step and any(
        each.first_step == step and each.is_finished for each in run.stretches()
    )


def _changed(old: Mapping[str, HParam], new: Mapping[str, HParam]) -> list[str]:
    """A start that gives no hyperparameters differs in none."""
    names = sorted(old.keys() | new.keys()) if old and new else []
    return [name for name in names if _text(old.get(name)) != _text(new.get(name))]


def _is_exactly(old: Mapping[str, HParam], new: Mapping[str, HParam]) -> bool:
    return old.keys() == new.keys() and not _changed(old, new)


def _text(value: HParam | None) -> str:
    return _BRACES.sub(
        lambda found: str(sorted(found[1].split(", "))), _ADDRESS.sub("", str(value))
    )
