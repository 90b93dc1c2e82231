"""`layerboard report`: the Layers tab as one HTML file, which needs no server and no network."""

import argparse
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
        "-o",
        "--output",
        default="report.html",
        metavar="FILE",
        help="default: report.html; - is standard output",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from layerboard.cli.output import checked_output, opened
    from layerboard.cli.reading import Runs
    from layerboard.viewer.report import report

    output = checked_output(arguments.output)
    runs = Runs(arguments.path)
    document = report(arguments.path, runs.paths, runs)
    with opened(output) as file:
        file.write(document)
    if output:
        say(f"wrote {output} ({len(document) / 1e6:.1f} MB)")
    return 0
