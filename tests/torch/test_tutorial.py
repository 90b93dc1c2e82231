"""Follows the tutorial as a reader does: saves the script, edits it and runs the commands."""

import re
import shlex
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from tests.support.processes import ROOT

SCRIPT = Path("train.py")


def blocks_of(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def edit(diff):
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(each[1:] for each in lines if each[0] != sign) for sign in "+-")
    assert SCRIPT.read_text().count(old) == 1
    SCRIPT.write_text(SCRIPT.read_text().replace(old, new))


def run(line):
    program, *arguments = shlex.split(line)
    command = [sys.executable, *([] if program == "python" else ["-m", program]), *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    if arguments[0] != "show":
        result = subprocess.run(command, timeout=300, **pipes)
        assert result.returncode == 0, result.stdout
        return result.stdout
    with subprocess.Popen(command, **pipes) as server:
        try:
            found = (re.search(r"http://localhost:\d+/", each) for each in server.stdout)
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            assert b"TensorBoard" in opener.open(next(filter(None, found))[0], timeout=60).read()
        finally:
            server.terminate()
    return ""


def verdicts(output):
    # The number of samples is left out, as the budget thins them on a busy machine.
    return re.findall(r"LayerboardWarning: \S+ in \S+|no warnings \(\d+ layers", output)


def accuracies(output):
    return [int(each) for each in re.findall(r"accuracy: (\d+)%", output)]


def test_the_tutorial_leads_from_a_broken_model_to_a_fixed_one():
    printed = ""
    for language, text in blocks_of("docs/tutorial.md"):
        if language == "python":
            SCRIPT.write_text(text)
        elif language == "diff":
            edit(text)
        else:
            line, _, shown = text.partition("\n")
            printed += (output := run(line.removeprefix("$ ")))
            assert verdicts(output) == verdicts(shown)
    # A diverging run's accuracy depends on the processor.
    *broken, fixed = accuracies(printed)
    assert max(broken) < 70
    assert fixed == pytest.approx(93, abs=5)
    assert "second" in Path("digits.html").read_text()
    in_readme = next(text for language, text in blocks_of("README.md") if language == "text")
    assert " ".join(in_readme.split()) in " ".join(printed.split())
