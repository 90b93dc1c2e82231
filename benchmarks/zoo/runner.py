"""What the zoo's commands share: their options, a process per framework, and runs that are kept."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import zlib
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

import layerboard

# Without a budget, the sampled steps do not depend on the machine.
OPTIONS = {"strict": True, "budget": None}
_LABEL = "label.json"
_QUIET = {"TF_CPP_MIN_LOG_LEVEL": "2", "OMP_NUM_THREADS": "1"}


def parser_of(package: str, description: str, logs: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m {package}", description=description)
    parser.add_argument("--logs", type=Path, default=Path(logs))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="*", metavar="PATTERN", help="such as 'torch/lstm*'")
    parser.add_argument("--no-training", action="store_true", help="score what is in --logs")
    parser.add_argument("--train", help=argparse.SUPPRESS)
    return parser


def train_apart(package: str, frameworks: dict[str, dict[str, str]], only: str) -> None:
    """Repeat the command with `--train`, once for each framework and with its variables set."""
    for framework, variables in frameworks.items():
        if "/" not in only or fnmatchcase(framework, only.split("/")[0]):
            command = [sys.executable, "-m", package, *sys.argv[1:], "--train", framework]
            subprocess.run(command, env=_QUIET | os.environ | variables, check=True)


def seed_of(name: str, seed: int) -> int:
    return zlib.crc32(f"{name} {seed}".encode()) >> 1


def keep(logdir: Path, train: Callable[..., object], *arguments: object) -> None:
    """Unless the run is there already, call `train(logdir, *arguments)` and store its label."""
    if not (logdir / _LABEL).exists():
        shutil.rmtree(logdir, ignore_errors=True)  # what an interrupted run left
        label = train(logdir, *arguments)
        (logdir / _LABEL).write_text(json.dumps(label))


def kept(folder: Path, is_wanted: Callable[[str], bool]) -> Iterator[tuple]:
    """The name, label and log of each finished run."""
    for label in sorted(folder.rglob(_LABEL)):
        if is_wanted(name := label.parent.relative_to(folder).as_posix()):
            yield name, json.loads(label.read_text()), layerboard.read(label.parent)


def summary_of(finding: layerboard.Finding) -> str:
    state = finding.severity if finding.cleared_step is None else "cleared"
    return f"{finding.rule} in {finding.layer} at {finding.step} ({state})"
