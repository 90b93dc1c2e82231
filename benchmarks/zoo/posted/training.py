"""Trains a set's programs for one framework, and labels each run."""

import ast
import importlib
import importlib.util
import traceback
import warnings
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import layerboard
from benchmarks.zoo import runner
from benchmarks.zoo.case import alarms

FAILURE = "traceback.txt"


@dataclass(frozen=True)
class Label:
    """What is stored beside a run's log."""

    # "buggy", "fixed" or "sound".
    kind: str
    # What the program does, by heading.
    notes: dict[str, str]
    rules: list[str] = field(default_factory=list)
    least_score: float | None = None
    score: float | None = None
    live_agrees: bool = True


def is_chosen(name: str, only: str) -> bool:
    """A pattern may match `keras/raw-pixels/buggy`, `keras/raw-pixels` or `raw-pixels`."""
    framework, program, *_ = name.split("/")
    return any(fnmatchcase(each, only) for each in (name, f"{framework}/{program}", program))


def frameworks_of(set_name: str) -> dict[str, dict[str, str]]:
    """The frameworks in which the set has programs, each with the variables for its process."""
    found = {}
    for framework in ("torch", "keras"):
        if spec := importlib.util.find_spec(_module_name(set_name, framework)):
            is_keras = framework == "keras"
            found[framework] = {"KERAS_BACKEND": _backend_in(spec.origin)} if is_keras else {}
    return found


def train(set_name: str, framework: str, seed: int, only: str, folder: Path) -> None:
    """A program that raises does not stop the others. It is noted, and tried again next time."""
    warnings.simplefilter("ignore")
    module = importlib.import_module(_module_name(set_name, framework))
    for name, program, label in _programs_in(module):
        if is_chosen(f"{framework}/{name}", only):
            twins_seed = runner.seed_of(name.split("/")[0], seed)
            logdir = folder / framework / name
            try:
                runner.keep(logdir, _train_one, partial(program, twins_seed), label)
            except Exception:
                logdir.mkdir(parents=True, exist_ok=True)
                (logdir / FAILURE).write_text(traceback.format_exc())


def _module_name(set_name, framework):
    return f"{__package__}.{set_name}_{framework}"


def _backend_in(path):
    """Read without importing the module, since Keras takes its backend when it is imported."""
    for statement in ast.parse(Path(path).read_text()).body:
        match statement:
            case ast.Assign(targets=[ast.Name("BACKEND")], value=ast.Constant(backend)):
                return backend
    raise ValueError(f'{path} needs a line such as BACKEND = "jax"')


def _programs_in(module):
    for name, bug in getattr(module, "BUGS", {}).items():
        notes = {"Source": bug.source, "Mistake": bug.mistake, "Fix": bug.fix}
        yield f"{name}/buggy", partial(bug.train, False), Label("buggy", notes, list(bug.rules))
        yield f"{name}/fixed", partial(bug.train, True), Label("fixed", {"Fix": bug.fix})
    for name, run in getattr(module, "RUNS", {}).items():
        notes = {"Program": run.description, "Resembles": ", ".join(run.resembles)}
        yield name, run.train, Label("sound", notes, least_score=run.least_score)


def _train_one(logdir, program, label):
    announced = []
    score = program(runner.OPTIONS | {"logdir": logdir, "on_finding": announced.append})
    agrees = _agree(announced, layerboard.read(logdir).findings)
    return asdict(replace(label, score=float(score), live_agrees=agrees))


def _agree(announced, read):
    """A program hides its handle, so the live findings are those that it announced."""

    def keys(findings):
        return {(each.rule, each.layer, each.step) for each in findings}

    return keys(alarms(read)) <= keys(announced) <= keys(read)
