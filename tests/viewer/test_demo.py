import json
import os
import subprocess
import sys
from pathlib import Path

from layerboard.cli import main

DEMO = Path(__file__).parents[2] / "examples" / "keras_mistakes.py"


def test_each_mistake_of_the_demo_gets_its_own_finding(capsys):
    subprocess.run([sys.executable, DEMO], env=os.environ | {"KERAS_BACKEND": "jax"}, check=True)
    assert main(["check", "logs/mistakes", "--json"]) == 1
    runs = json.loads(capsys.readouterr().out)["runs"]
    assert {Path(run["path"]).name: [f["rule"] for f in run["findings"][:1]] for run in runs} == {
        "healthy": [],
        "negative-bias": ["dead-units"],
        "raw-pixels": ["data-scale"],
        "schedule-typo": ["loss-spike"],
        "softmax-twice": ["output-mismatch"],
    }
