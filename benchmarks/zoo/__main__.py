"""Train the zoo and score the diagnosis on it.

A run that is already in `--logs` is read rather than trained again, so a changed rule is scored in
seconds. Each framework gets a process of its own, as they cannot all share one.
"""

import importlib
import os
import sys
import warnings
from dataclasses import asdict
from fnmatch import fnmatchcase

from rich.console import Console
from rich.table import Table

import layerboard
from benchmarks.zoo import runner
from benchmarks.zoo.case import Fault, is_right

HALVES = {"tuning": "TUNING", "held-out": "HELD_OUT"}
FRAMEWORKS = {
    "torch": {},
    "keras": {"KERAS_BACKEND": os.environ.get("KERAS_BACKEND", "jax")},
    "tf1": {"TF_USE_LEGACY_KERAS": "1"},
}


def main():
    parser = runner.parser_of(__package__, __doc__, "logs/zoo")
    parser.add_argument("--half", choices=HALVES, default="held-out")
    arguments = parser.parse_args()
    folder = arguments.logs / f"{arguments.half}-{arguments.seed}"
    if arguments.train:
        return train(arguments.train, arguments.half, arguments.seed, arguments.only, folder)
    if not arguments.no_training:
        runner.train_apart(__package__, FRAMEWORKS, arguments.only)
    return score(folder, arguments.only)


def train(framework, half, seed, only, folder):
    warnings.simplefilter("ignore")
    cases = importlib.import_module(f"benchmarks.zoo.{framework}_cases")
    for name, recipe in getattr(cases, HALVES[half]).items():
        if fnmatchcase(f"{framework}/{name}", only):
            runner.keep(folder / framework / name, _train_one, recipe, runner.seed_of(name, seed))


def _train_one(logdir, recipe, seed):
    live = recipe.train(seed, logdir=logdir, **runner.OPTIONS)
    if live != layerboard.read(logdir).findings:
        raise AssertionError(f"{logdir}: the live findings differ from those read back")
    return recipe.fault and asdict(recipe.fault)


def score(folder, only):
    table = Table("Run", "Planted", "Found", "Loss", "Right", box=None)
    results = {"healthy": [], "broken": []}
    for name, planted, run in runner.kept(folder, lambda name: fnmatchcase(name, only)):
        fault = planted and Fault(**planted)
        results["broken" if fault else "healthy"].append(right := is_right(fault, run.findings))
        found = map(runner.summary_of, run.findings)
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
