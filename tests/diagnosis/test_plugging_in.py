"""Rules as separate parts: adding one, relating it to the others, and surviving its failure."""

import subprocess
import sys
from dataclasses import replace
from pkgutil import iter_modules

import numpy as np
import pytest

import layerboard
from benchmarks.zoo.torch_models import filled, mlp
from layerboard import LayerboardWarning
from layerboard.diagnosis import rules
from layerboard.diagnosis.engine import Diagnosis, diagnose
from layerboard.diagnosis.finding import RULES
from layerboard.diagnosis.rule import ANY_RULE, Check, Explanation, Group, Rule, Symptom
from layerboard.diagnosis.rules import BY_NAME, non_finite
from layerboard.diagnosis.snapshot import State
from layerboard.model.kinds import KINDS, Kind, Phase
from layerboard.model.layers import ROOT
from layerboard.model.tables import SIGNAL, Index, Key
from layerboard.reading.history import History
from layerboard.viewer.measures import MEASURES
from layerboard.viewer.training import SECTIONS
from tests.diagnosis.helpers import poisoned_at, seeded, train


def logged(model, **options):
    train(model, 12, every=1, **options)
    history = History("run")
    history.update()
    return history


@pytest.fixture
def healthy():
    return logged(seeded(mlp))


@pytest.fixture
def dead():
    return logged(filled(seeded(mlp), -5, "fc1.bias"))


def findings_with(rule, model, tables, **options):
    diagnosis = Diagnosis(rules=[*BY_NAME.values(), rule], **options)
    for table in tables:
        diagnosis.observe(model, table)
    return diagnosis.findings


def words(index):
    return Explanation("It is wrong.", "Fix it.", {})


def always(now, past):
    return Symptom(now.network.whole_model, words, samples=3)


def fail(*arguments):
    raise ZeroDivisionError("on purpose")


def test_every_module_is_a_listed_rule_with_an_example():
    modules = {each.name.replace("_", "-") for each in iter_modules(rules.__path__)}
    assert modules == set(RULES)
    labels = set().union(*(rule.labels for rule in BY_NAME.values()))
    for name, rule in BY_NAME.items():
        doc = getattr(rules, name.replace("-", "_")).__doc__
        assert rule.name == name
        assert rule.measure in MEASURES
        assert rule.section in (None, *SECTIONS)
        assert "Example:" in doc
        assert f"    {name} in " in doc
        assert all({*each.causes, *each.caused_by} <= labels for each in rule.checks)


def test_the_command_line_and_the_writer_load_no_rule():
    script = """
import sys, layerboard.cli
assert "numpy" not in sys.modules
layerboard.Writer
assert "layerboard.diagnosis.rules" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


class LowestLoss(State):
    value = np.inf

    def add(self, now):
        self.value = now.signal("loss")["value"].min(initial=self.value)


def loss_jumped(now, past):
    loss = now.signal("loss")
    steps = loss["step"][loss["value"] > 10 * past.state(LowestLoss).value].tolist()
    if not steps:
        return None
    return Symptom(now.network.whole_model, lambda _: Explanation("Up.", "", {"steps": steps}))


@pytest.mark.parametrize("skipped", [False, True])
def test_a_new_rule_reads_signals_even_those_of_a_skipped_step(healthy, skipped):
    rule = Rule("loss-jump", [Check(loss_jumped, priority=5)], state=LowestLoss)
    tables = [
        replace(each, signals={"loss": np.array([(each.step, 1 + 99 * (each.step == 4))], SIGNAL)})
        for each in healthy.samples
    ]
    tables[0].signals = {}
    tables[4].facts = replace(tables[4].facts, skipped=skipped)
    (finding,) = findings_with(rule, healthy.model, tables)
    assert (finding.rule, finding.layer, finding.step) == ("loss-jump", ROOT, 4 + skipped)
    assert finding.evidence["steps"] == [4]
    assert finding.cleared_step == 5 + skipped


@pytest.mark.parametrize("cause", ["dead-units", Group.UNIT_FAULTS, ANY_RULE])
def test_a_new_rule_can_say_what_causes_it(dead, cause):
    rule = Rule("new", [Check(always, priority=200, caused_by=[cause])])
    (finding,) = findings_with(rule, dead.model, dead.samples)
    assert finding.rule == "dead-units"
    assert "new" in finding.evidence["consequences"]


def test_a_new_rule_gets_the_causes_of_its_group(dead):
    rule = Rule("new", [Check(always, priority=200)], group=Group.WEAK_SIGNAL)
    (finding,) = findings_with(rule, dead.model, dead.samples)
    assert "new" in finding.evidence["consequences"]


def test_a_new_rule_can_say_what_it_causes(dead):
    rule = Rule("new", [Check(always, priority=5, causes=["dead-units", Group.WEAK_SIGNAL])])
    (finding,) = findings_with(rule, dead.model, dead.samples)
    assert finding.rule == "new"
    assert "dead-units" in finding.evidence["consequences"]


def test_an_unrelated_rule_has_its_own_finding_and_severity(dead):
    rule = Rule("new", [Check(always, priority=5)], severity="info")
    found = [(each.rule, each.severity) for each in findings_with(rule, dead.model, dead.samples)]
    assert found == [("dead-units", "warning"), ("new", "info")]


def failing(judge=always, **state):
    """A rule that would take the blame for everything, if it worked."""
    check = Check(judge, priority=0, causes=[ANY_RULE], damages_weights=True)
    return Rule("faulty", [check], state=type("Faulty", (State,), state))


@pytest.mark.parametrize(
    "rule",
    [
        pytest.param(failing(fail), id="judging"),
        pytest.param(failing(__init__=fail), id="making its state"),
        pytest.param(failing(add=fail), id="updating its state"),
        pytest.param(failing(lambda *_: Symptom(np.array([0]), fail)), id="explaining"),
        pytest.param(failing(lambda *_: Symptom(np.array([99]), words)), id="no such layer"),
    ],
)
def test_a_rule_that_raises_costs_only_its_own_findings(dead, rule):
    names = []
    found = findings_with(rule, dead.model, dead.samples, on_error=lambda n, _: names.append(n))
    assert found == diagnose(dead.model, dead.samples) != []
    assert names == ["faulty"]


def test_a_state_that_cannot_follow_a_change_of_layers_fails_alone(dead):
    shorter, names = replace(dead.model, layers=dead.model.layers[:-1]), []
    tables = [replace(dead.samples[0], model=shorter), *dead.samples[1:]]
    found = findings_with(
        failing(move_to=fail), dead.model, tables, on_error=lambda name, _: names.append(name)
    )
    assert found == diagnose(dead.model, tables) != []
    assert names == ["faulty"]


def test_a_failed_rule_keeps_its_finding_but_no_longer_hides_others(dead):
    rule = failing(lambda now, past: always(now, past) if now.step < 5 else fail())
    with pytest.warns(LayerboardWarning, match="rule faulty: ZeroDivisionError") as caught:
        found = findings_with(rule, dead.model, dead.samples)
    assert len(caught) == 1
    assert [(each.rule, each.step) for each in found] == [("faulty", 2), ("dead-units", 5)]
    assert found[0].cleared_step is None


def test_what_on_error_raises_propagates(dead):
    def strict(name, error):
        raise error

    with pytest.raises(ZeroDivisionError):
        findings_with(failing(fail), dead.model, dead.samples, on_error=strict)


def test_reading_lists_a_failed_rule_and_keeps_the_other_findings(dead, monkeypatch):
    monkeypatch.setattr(BY_NAME["saturation"].checks[0], "judge", fail)
    with pytest.warns(LayerboardWarning, match="skipped the rule saturation") as caught:
        run = layerboard.read("run")
    assert len(caught) == len(run.skipped) == 1
    assert run.skipped[0].endswith("skipped the rule saturation: ZeroDivisionError: on purpose")
    assert [each.rule for each in run.findings] == ["dead-units"]


def test_non_finite_can_fail_alone_too(monkeypatch):
    history, names = logged(filled(seeded(mlp), -5, "fc1.bias"), loss_of=poisoned_at(8)), []
    monkeypatch.setattr(non_finite.OriginSearch, "finding", fail)
    found = diagnose(history.model, history.samples, on_error=lambda name, _: names.append(name))
    assert [(each.rule, each.cleared_step) for each in found] == [("dead-units", None)]
    assert names == ["non-finite"]


def test_a_new_kind_of_tensor_is_searched_for_nan_in_its_phase(dead, monkeypatch):
    monkeypatch.setitem(KINDS, "scores", Kind("/scores", Phase.FORWARD))
    tables = [
        replace(
            each,
            index=Index([*each.index.keys, Key("fc0/scores", "fc0", "scores", "scores")]),
            rows=np.concatenate([each.rows, each.rows[:1]]),
        )
        for each in dead.samples
    ]
    assert diagnose(dead.model, tables) == diagnose(dead.model, dead.samples)
    tables[8].rows["nan"][[-1, *tables[8].index.rows_of["gradients"]]] = 1
    evidence = diagnose(dead.model, tables)[0].evidence
    assert (evidence["tensor"], evidence["phase"]) == ("fc0/scores", "forward")
