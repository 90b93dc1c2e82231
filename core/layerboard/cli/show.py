"""`layerboard show`: TensorBoard on localhost, with the address of the Layers tab."""

import argparse
import contextlib
import io
import os
import sys
import threading
import types
from typing import Any

from layerboard.notices import needs

_HIGHEST_PORT = 65535


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "show",
        help="open the runs in TensorBoard's Layers tab",
        description="Start TensorBoard on localhost, and print the address of the Layers tab.",
    )
    parser.add_argument(
        "path", nargs="?", default="logs", metavar="PATH", help="a folder of runs (default: logs)"
    )
    parser.add_argument("--port", type=_port, default=0, help="default: any free port")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from layerboard.viewer.assets import plotly_script

    logdir = _logdir(arguments.path)
    plotly_script()  # if it is missing, say so here rather than in the browser
    print(f"Layers tab: {_launch(logdir, arguments.port)}#layerboard (Ctrl+C to quit)", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        while not threading.Event().wait(1):  # on Windows, Ctrl+C does not end an endless wait
            pass
    return 0


def _launch(logdir: str, port: int) -> str:
    # TensorBoard's own switch for not loading TensorFlow, which would take seconds.
    sys.modules.setdefault("tensorboard.compat.notf", types.ModuleType("notf"))
    try:
        with needs("viewer", "tensorboard"):
            from tensorboard import program

            board = program.TensorBoard()
    except ModuleNotFoundError as error:
        if error.name != "pkg_resources":
            raise
        raise ModuleNotFoundError(
            "TensorBoard before 2.21 needs pkg_resources, which setuptools no longer has. Run "
            '`pip install "setuptools<82"`, or upgrade TensorBoard if TensorFlow allows it.'
        ) from error
    board.configure(["tensorboard", f"--logdir={logdir}", "--host=localhost", f"--port={port}"])
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # a long note about its fast reader
            return str(board.launch())
    except program.TensorBoardServerException as error:
        raise OSError(f"{error.msg}. Pass another --port, or none for any free one.") from None


def _logdir(path: str) -> str:
    from layerboard.storage import files

    path = files.normalized(path)
    if files.is_remote(path) or os.path.isdir(path):
        return path
    if files.run_files(path):
        return os.path.dirname(path) or os.curdir
    fault = "is not a folder" if os.path.exists(path) else "does not exist"
    raise FileNotFoundError(
        f"{path} {fault}. Pass a folder of runs: the logdir that was printed when training began."
    )


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > _HIGHEST_PORT:
        raise argparse.ArgumentTypeError(f"pass a number up to {_HIGHEST_PORT}, not {text!r}")
    return int(text)
