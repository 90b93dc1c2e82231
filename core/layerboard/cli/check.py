"""`layerboard check`: the findings of every run under a path, and an exit status for CI."""

import argparse
import errno
import json
import sys
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from layerboard.cli.verdict import Verdict
from layerboard.diagnosis.finding import RULES
from layerboard.diagnosis.ignoring import rule_of
from layerboard.notices import flush_or_discard
from layerboard.reading.status import NO_STATISTICS, SICK, UNREADABLE, status_of

if TYPE_CHECKING:
    from layerboard.reading.history import History


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "check",
        help="say which layer is sick and why",
        description="Diagnose every run under PATH, the likeliest cause first.",
        epilog="Exit status: 0 if clean, 1 on a warning or an error, 2 if a run cannot be read or "
        "none has layer statistics.",
    )
    parser.add_argument("path", metavar="PATH", help="a run, or a folder or URL with runs under it")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        type=_ignored,
        metavar="RULE[:LAYERS]",
        help="leave out this rule, or only in the layers that match a glob; may be repeated. "
        f"The rules are {', '.join(RULES)}",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from layerboard.cli.output import as_json
    from layerboard.cli.printing import print_verdicts
    from layerboard.cli.reading import Runs
    from layerboard.reading.hparams import differing

    verdicts = [_verdict(history, arguments.ignore) for history in Runs(arguments.path)]
    names = differing([each.hparams for each in verdicts])
    verdicts = [
        replace(each, hparams={name: each.hparams[name] for name in names if name in each.hparams})
        for each in verdicts
    ]
    try:
        if arguments.json:
            print(json.dumps(as_json({"runs": [asdict(each) for each in verdicts]}), indent=2))
        else:
            print_verdicts(verdicts)
        sys.stdout.flush()
    except OSError as error:  # with nobody to read it, the status is still the verdict
        if error.errno not in (errno.EPIPE, errno.EBADF):
            raise
        flush_or_discard(sys.stdout)
    statuses = {each.status for each in verdicts}
    if UNREADABLE in statuses or statuses == {NO_STATISTICS}:
        return 2
    return int(SICK in statuses)


def _ignored(entry: str) -> str:
    if rule_of(entry) not in RULES:
        raise argparse.ArgumentTypeError(f"{entry!r} is no rule. The rules are {', '.join(RULES)}")
    return entry


def _verdict(history: "History", ignore: list[str]) -> Verdict:
    from layerboard.reading.findings import findings_of

    findings, failures = findings_of(history, ignore)
    steps = [table.step for table in history.samples if not table.facts.final]
    layers, last_step = len(history.model.layers), max(steps, default=None)
    remarks = failures + history.skipped, history.notes
    return Verdict(
        history.path,
        status_of(history, findings),
        layers,
        len(steps),
        last_step,
        findings or [],
        *remarks,
        history.hparams,
    )
