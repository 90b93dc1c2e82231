import json
import zipfile
from pathlib import Path

import pytest

import layerboard

FRAMEWORKS = {"jax", "keras", "lightning", "pytorch_lightning", "tensorflow", "tf_keras", "torch"}
HEAVY = FRAMEWORKS | {"fsspec", "matplotlib", "plotly", "rich", "tensorboard"}

MAIN_JOB = """
import sys
import keras
from sklearn.datasets import load_digits
from layerboard.keras import Board

keras.utils.set_random_seed(0)
x, y = load_digits(return_X_y=True)
model = keras.Sequential([
    keras.Input((8, 8, 1)),
    keras.layers.Conv2D(4, 3, activation="relu", name="conv"),
    keras.layers.Flatten(name="flat"),
    keras.layers.Dense(10, activation="softmax", name="head"),
])
model.compile("adam", "sparse_categorical_crossentropy")
board = Board(strict=True)
model.fit(x[:96].reshape(-1, 8, 8, 1) / 16, y[:96], callbacks=[board], verbose=0)
ours = [each for name, each in sys.modules.items() if name.partition(".")[0] == "layerboard"]
assert all(each.__file__.startswith(sys.prefix) for each in ours)
"""


@pytest.mark.parametrize(
    ("install", "backend", "kernel"),
    [("from_wheel", "tensorflow", "C kernel"), ("from_git_without_a_compiler", "torch", "NumPy")],
)
def test_the_main_job_runs_outside_the_checkout(install, backend, kernel, request):
    environment = request.getfixturevalue(install)
    assert kernel in environment.layerboard("--version")
    environment.python(MAIN_JOB, KERAS_BACKEND=backend)
    tensors = ["activations"] + [
        role + suffix for role in ("weights", "biases") for suffix in ("", "/gradients", "/updates")
    ]
    expected = {f"{layer}/{tensor}" for layer in ("conv", "head") for tensor in tensors}
    assert set(layerboard.read("logs").histograms) >= expected
    environment.layerboard("report", "logs", "-o", "report.html")
    assert "conv" in Path("report.html").read_text()


def test_the_wheel_has_every_source_file_and_the_stable_abi(wheel, repository):
    assert "-cp310-abi3-" in wheel.name
    sources = {
        file.relative_to(root).as_posix()
        for root in (repository / "core", repository / "integrations")
        for file in root.rglob("*")
        if file.suffix in (".py", ".pyi", ".typed", ".js", ".css", ".html")
    }
    with zipfile.ZipFile(wheel) as archive:
        assert "layerboard/py.typed" in sources
        assert sources <= set(archive.namelist())


def test_the_required_dependencies_are_enough_to_write_and_read(bare):
    output = bare.python("""
import importlib.util, layerboard
assert not any(map(importlib.util.find_spec, ["tensorboard", "torch", "fsspec", "PIL"]))
with layerboard.Writer("run", strict=True) as writer:
    writer.add_scalar("loss", 0.5, 1)
    writer.add_histogram("h", [1, 2, 6], 1)
    writer.add_image("i", [[0.0]], 1)
    writer.add_text("t", "x", 1)
    writer.add_hparams({"lr": 2})
run = layerboard.read("run")
print(run.scalars["loss"].values, run.stats["h"].mean, run.hparams)
""")
    assert output == "[0.5] [3.] {'lr': 2.0}\n"
    assert "loss" in bare.layerboard("export", "run")


@pytest.mark.parametrize(
    ("adapter", "package"),
    [(each, each) for each in ("keras", "torch", "lightning", "transformers", "tensorflow", "jax")]
    + [("tf1", "tensorflow")],
)
def test_a_missing_framework_gives_its_install_command(bare, adapter, package):
    code = f"try:\n import layerboard.{adapter}\nexcept ImportError as error:\n print(error)"
    message = bare.python(code)
    assert f'pip install ".[{adapter}]"' in message
    assert f"pip install {package}" in message


def loaded_by(environment, statement, before="pass"):
    output = environment.python(f"""
import json, sys
{before}
known = set(sys.modules)
{statement}
print(json.dumps([name for name in sys.modules if name not in known]))
""")
    return set(json.loads(output.splitlines()[-1]))


def test_the_core_loads_nothing_heavy(from_wheel):
    statement = "from layerboard import *\nWriter('run').close()\nread('run')"
    loaded = loaded_by(from_wheel, statement)
    assert {"layerboard", "numpy"} <= loaded
    assert not loaded & HEAVY


@pytest.mark.parametrize(
    ("adapter", "framework"),
    [
        ("torch", "torch"),
        ("lightning", "lightning, pytorch_lightning"),
        ("transformers", "transformers.trainer"),
        ("keras", "keras"),
        ("tf1", "tensorflow"),
        ("tensorflow", "tensorflow"),
        ("jax", "jax"),
    ],
)
def test_an_adapter_loads_no_more_than_its_framework_does(from_wheel, adapter, framework):
    loaded = loaded_by(from_wheel, f"import layerboard.{adapter}", before=f"import {framework}")
    assert f"layerboard.{adapter}" in loaded
    assert not loaded & HEAVY
