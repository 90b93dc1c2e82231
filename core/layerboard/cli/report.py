"""`layerboard report`: the Layers tab as one HTML file, which needs no server and no network."""

import argparse
from pathlib import Path
from typing import Any

from layerboard.notices import say


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "report",
        help="write the Layers tab as one HTML file, to share",
        description="Write every run under PATH into one HTML file that opens with no network.",
    )
    parser.add_argument("path", metavar="PATH", help="a run, or a folder of runs")
    parser.add_argument(
        "-o", "--output", default="report.html", metavar="FILE", help="default: report.html"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from layerboard.cli.reading import Runs
    from layerboard.viewer.report import report

    output = Path(arguments.output).expanduser()
    if output.is_dir() or "tfevents" in output.name:
        what = "a folder" if output.is_dir() else "named like an event file"
        raise ValueError(f"{output} is {what}. Pass -o a file's name, such as report.html.")
    runs = Runs(arguments.path)
    document = report(arguments.path, runs, len(runs.paths)).encode(errors="backslashreplace")
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_bytes(document)
    say(f"wrote {output} ({len(document) / 1e6:.1f} MB)")
    return 0
