"""Where one of torch's private names or frames is missing: one warning, and no wrong number."""

import re
from pathlib import Path

import pytest
import torch

import layerboard
from layerboard import LayerboardWarning
from layerboard.backends.torch import internals
from tests.support.problem import Problem, gradient_norm
from tests.support.processes import python_processes
from tests.torch.helpers import (
    assert_solves_problem,
    problem_loss,
    problem_model,
    problem_optimizer,
    watching,
)

TRUE_NORMS = [gradient_norm(each) for each in Problem().expected(3)[:3]]


def test_each_private_name_costs_one_warning_and_only_what_needs_it():
    source = Path(internals.__file__).read_text().replace("{CALL_SLOT}", internals.CALL_SLOT)
    found = re.findall(r'_find\(\s*f?"(.+?)",\s*(\w+)', source)
    lost = {path.replace(":", "."): what for path, what in found}
    assert len(lost) == source.count("_find(") - 1
    python_processes(["-m", "tests.torch.without_name", *lost])
    for path, what in lost.items():
        (warning,) = Path(f"{path}.txt").read_text().splitlines()
        assert f"lacks {path}, so" in warning
        run = layerboard.read(path)
        assert ("hidden/activations" in run.stats) == (what != "_ACTIVATIONS"), path
        assert_solves_problem(run, 3, skip="activations" if what == "_ACTIVATIONS" else ())
        norms = run.scalars["layerboard/gradient_norm"].values
        assert list(norms) == pytest.approx(TRUE_NORMS, rel=1e-4), path
        if "queue_callback" in path:
            assert not run._tables[0].facts.norm_before_clipping


@pytest.mark.parametrize("is_old", [False, True])
def test_a_release_that_hides_the_losss_inputs_gets_one_notice(is_old, monkeypatch, capsys):
    if is_old:
        monkeypatch.setattr(internals, "can_read_saved_tensors", False)
    optimizer = problem_optimizer(model := problem_model())
    for _ in range(2):
        with watching(model):
            problem_loss(model, 0).backward()
            optimizer.step()
    assert capsys.readouterr().err.count("the targets are not logged") == is_old


@pytest.mark.parametrize("scale", [2.0**16, 8.0, 1000.0])
def test_a_loss_scaler_that_is_not_on_the_stack_does_not_inflate_the_norm(scale):
    optimizer = problem_optimizer(model := problem_model())
    scaler = torch.amp.GradScaler("cpu", scale)

    def train():
        with watching(model):
            for step in range(3):
                optimizer.zero_grad()
                scaler.scale(problem_loss(model, step)).backward()
                scaler.unscale_(optimizer)
                optimizer.step()
                scaler.update()

    with pytest.warns(LayerboardWarning, match="as under a loss scaler") as caught:
        train()
    assert len(caught) == 1
    run = layerboard.read("run")
    assert_solves_problem(run, 3)
    assert list(run.scalars["layerboard/gradient_norm"].values) == pytest.approx(TRUE_NORMS, 1e-4)
