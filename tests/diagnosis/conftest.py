import shutil

import pytest
import torch
from torch import nn

import layerboard
from benchmarks.zoo.torch_models import filled, mlp
from layerboard.cli import main
from tests.diagnosis.helpers import MARKUP, kill, poisoned_at, revive, seeded, train


@pytest.fixture(scope="session")
def _trained(tmp_path_factory):
    logs = tmp_path_factory.mktemp("trained")
    train(seeded(mlp), 5, logdir=logs / "healthy")
    dead = filled(seeded(mlp), -5, "fc1.bias")
    train(dead, 9, loss_of=poisoned_at(8), logdir=logs / "nested" / "sick")
    model = seeded(mlp)
    train(model, 9, at={0: kill(model.fc1), 4: revive(model.fc1)}, every=1, logdir=logs / "cleared")
    odd = nn.Sequential()
    odd.add_module(MARKUP, filled(nn.Linear(64, 10), torch.nan))
    train(odd, 1, logdir=logs / "[red]odd")
    with layerboard.Writer(logs / "plain") as writer:
        writer.add_scalar("loss", 0.5, 0)
    return logs


@pytest.fixture
def cli(_trained, capsys):
    """Runs the command beside a folder `logs` of runs. Returns its status, stdout and stderr."""
    shutil.copytree(_trained, "logs")

    def run(*arguments):
        capsys.readouterr()
        return main(arguments), *capsys.readouterr()

    return run
