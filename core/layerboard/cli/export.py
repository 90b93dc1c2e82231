"""`layerboard export`: scalars or layer statistics as CSV or JSON Lines, one row per value."""

import argparse
import csv
import json
import pickle
import re
import tempfile
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, TextIO

from layerboard.notices import one_line, say

if TYPE_CHECKING:
    from layerboard.reading.rows import Row

_DATA = ("scalars", "statistics")
_MOST_BYTES_IN_MEMORY = 32 << 20
# What a spreadsheet would run as a formula, or turn into another number or a date (1.10, 1/2, 007).
_NOT_LEFT_AS_TEXT = re.compile(r"\s*[=+\-@]|(?!(0|[1-9]\d{0,14})$)\.?\d[\d.,:/eE+\- ]*$")


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "export",
        help="write scalars or layer statistics as CSV or JSON Lines",
        description="Write the numbers of every run under PATH, one row per tag and step.",
    )
    parser.add_argument("path", metavar="PATH", help="a run, or a folder or URL with runs under it")
    parser.add_argument(
        "--data", choices=_DATA, default="scalars", help="what to write (default: scalars)"
    )
    parser.add_argument(
        "--format",
        choices=["csv", "jsonl"],
        help="default: jsonl if FILE ends in .jsonl, .ndjson or .json, and otherwise csv",
    )
    parser.add_argument(
        "--tag",
        action="append",
        metavar="PATTERN",
        help="only the tags that match this glob pattern; may be repeated",
    )
    parser.add_argument(
        "-o", "--output", default="-", metavar="FILE", help="default: standard output"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from layerboard.cli.output import checked_output, opened
    from layerboard.cli.reading import Runs
    from layerboard.reading.hparams import differing
    from layerboard.reading.rows import COLUMNS, HPARAMS_PREFIX, rows_of

    def is_wanted(tag: str) -> bool:
        patterns = arguments.tag
        return not patterns or any(tag == each or fnmatchcase(tag, each) for each in patterns)

    output = checked_output(arguments.output)
    is_json = (output or "").lower().endswith((".jsonl", ".ndjson", ".json"))
    write = _write_jsonl if (arguments.format or (is_json and "jsonl")) == "jsonl" else _write_csv
    # The columns are known only after the last run, so the rows wait in a temporary file.
    with tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY) as waiting:
        hparams = []
        for history in Runs(arguments.path):
            for note in history.warnings:
                say(note)
            if rows := list(rows_of(history, arguments.data, is_wanted)):
                hparams.append(history.hparams)
                pickle.dump(rows, waiting)
        if not hparams:
            matching = f" that match {' or '.join(arguments.tag)}" if arguments.tag else ""
            raise ValueError(
                f"{arguments.path} holds no {arguments.data}{matching}. --data chooses between "
                f"{' and '.join(_DATA)}."
            )
        waiting.seek(0)
        names = differing(hparams)
        columns = [*COLUMNS[arguments.data], *(HPARAMS_PREFIX + name for name in names)]
        ends = (tuple(map(each.get, names)) for each in hparams)
        # The file is opened only now, so that a mistake leaves an earlier export as it is.
        with opened(output) as file:
            write(file, columns, (row + end for end in ends for row in pickle.load(waiting)))
    return 0


def _write_csv(file: TextIO, columns: Sequence[str], rows: "Iterable[Row]") -> None:
    writer = csv.writer(file)
    writer.writerow(map(_as_cell, columns))
    writer.writerows(
        [_as_cell(each) if isinstance(each, str) else each for each in r] for r in rows
    )


def _write_jsonl(file: TextIO, columns: Sequence[str], rows: "Iterable[Row]") -> None:
    from layerboard.cli.output import as_json

    for row in rows:
        file.write(json.dumps(dict(zip(columns, map(as_json, row), strict=True))) + "\n")


def _as_cell(name: str) -> str:
    name = one_line(name)
    return f"'{name}" if _NOT_LEFT_AS_TEXT.match(name) else name
