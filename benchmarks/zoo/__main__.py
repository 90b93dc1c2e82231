"""Train the zoo and score the diagnosis on it.

A run that is already in `--logs` is read rather than trained again, so a changed rule is scored in
seconds. Each framework gets a process of its own, as they cannot all share one.
"""

import argparse
import importlib
import json
import os
import shutil
import subprocess
import sys
import warnings
import zlib
from dataclasses import asdict
from fnmatch import fnmatchcase
from pathlib import Path

from rich.console import Console
from rich.table import Table

import layerboard
from benchmarks.zoo.case import Fault, is_right

HALVES = {"tuning": "TUNING", "held-out": "HELD_OUT"}
FRAMEWORKS = {
    "torch": {},
    "keras": {"KERAS_BACKEND": os.environ.get("KERAS_BACKEND", "jax")},
    "tf1": {"TF_USE_LEGACY_KERAS": "1"},
}
_LABEL = "label.json"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.zoo", description=__doc__)
    parser.add_argument("--logs", type=Path, default=Path("logs/zoo"))
    parser.add_argument("--half", choices=HALVES, default="held-out")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="*", metavar="PATTERN", help="such as 'torch/lstm*'")
    parser.add_argument("--no-training", action="store_true", help="score what is in --logs")
    parser.add_argument("--train", choices=FRAMEWORKS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    folder = arguments.logs / f"{arguments.half}-{arguments.seed}"
    if arguments.train:
        return train(arguments.train, arguments.half, arguments.seed, arguments.only, folder)
    for framework, variables in FRAMEWORKS.items():
        if not arguments.no_training and fnmatchcase(framework, arguments.only.split("/")[0]):
            command = [sys.executable, "-m", "benchmarks.zoo", *sys.argv[1:], "--train", framework]
            quiet = {"TF_CPP_MIN_LOG_LEVEL": "2", "OMP_NUM_THREADS": "1"}
            subprocess.run(command, env=quiet | os.environ | variables, check=True)
    return score(folder, arguments.only)


def train(framework, half, seed, only, folder):
    warnings.simplefilter("ignore")
    cases = importlib.import_module(f"benchmarks.zoo.{framework}_cases")
    for name, recipe in getattr(cases, HALVES[half]).items():
        logdir = folder / framework / name
        if fnmatchcase(f"{framework}/{name}", only) and not (logdir / _LABEL).exists():
            shutil.rmtree(logdir, ignore_errors=True)  # what an interrupted run left
            live = recipe.train(
                zlib.crc32(f"{name} {seed}".encode()) >> 1, logdir=logdir, strict=True
            )
            if live != layerboard.read(logdir).findings:
                raise AssertionError(f"{name}: the live findings differ from those read back")
            (logdir / _LABEL).write_text(json.dumps(recipe.fault and asdict(recipe.fault)))


def score(folder, only):
    table = Table("Run", "Planted", "Found", "Loss", "Right", box=None)
    results = {"healthy": [], "broken": []}
    for label in sorted(folder.glob(f"*/*/{_LABEL}")):
        name = label.parent.relative_to(folder).as_posix()
        if not fnmatchcase(name, only):
            continue
        planted = json.loads(label.read_text())
        fault, run = planted and Fault(**planted), layerboard.read(label.parent)
        results["broken" if fault else "healthy"].append(right := is_right(fault, run.findings))
        found = (f"{f.rule} in {f.layer} at {f.step} ({f.severity})" for f in run.findings)
        losses = run.scalars["loss"].values
        trend = f"{losses[0]:.3g} to {losses[-1 - len(losses) // 15 :].mean():.3g}"
        verdict = "yes" if right else "[bold red]NO"
        table.add_row(name, fault.rule if fault else "", "\n".join(found), trend, verdict)
    console = Console(highlight=False)
    console.print(table)
    healthy, broken = results.values()
    console.print(f"Healthy runs with no warning: {sum(healthy)} of {len(healthy)}")
    console.print(f"Broken runs with the right first finding: {sum(broken)} of {len(broken)}")
    return 0 if broken + healthy and all(healthy) and sum(broken) >= 0.9 * len(broken) else 1


if __name__ == "__main__":
    sys.exit(main())
