"""Folding, clearing, ignoring and resuming, and where a user meets the findings."""

import json
import pickle
import re
from dataclasses import asdict, replace
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from tensorboard import plugin_util
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from torch import nn

import layerboard
from benchmarks.zoo.torch_models import deep, filled, mlp
from layerboard.diagnosis import engine
from layerboard.diagnosis.engine import Diagnosis, diagnose
from layerboard.reading.history import History
from layerboard.torch import watch
from tests.diagnosis.helpers import digits_loss, kill, poisoned_at, revive, seeded, train


class Towers(nn.Module):
    def __init__(self, count=2):
        super().__init__()
        self.towers = nn.ModuleList(mlp(64, 16, 10) for _ in range(count))

    def forward(self, x):
        return sum(tower(x) for tower in self.towers)


class Rendered(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts += [data] if data.strip() else []


def text_entries():
    """The Text tab's entries by step, as TensorBoard renders them."""
    events = EventAccumulator("run").Reload().Tensors("layerboard/findings")
    rendered = (
        plugin_util.markdown_to_safe_html(each.tensor_proto.string_val[0]) for each in events
    )
    return [(event.step, Rendered(html)) for event, html in zip(events, rendered, strict=True)]


def dead_model():
    return filled(seeded(deep, 5, std=0.25), -50, "fc2.bias")


def test_one_dead_layer_is_one_finding():
    (finding,) = train(dead_model(), 101).findings
    assert (finding.rule, finding.layer) == ("dead-units", "fc2")
    assert finding.evidence["also_in"] == ["fc3", "fc4"]
    assert "no-gradient" in finding.evidence["consequences"]


def test_faults_in_separate_branches_are_separate_findings():
    model = filled(seeded(Towers), -5, "towers.0.fc0.bias", "towers.1.fc0.bias")
    outcome = train(model, 17)
    assert [each.layer for each in outcome.findings] == ["towers.0.fc0", "towers.1.fc0"]
    assert len(outcome.warnings) == 2


def test_a_dead_branch_does_not_hide_a_cut_in_another():
    model = filled(seeded(Towers, 3), -5, "towers.0.fc0.bias")
    model.towers[1].register_forward_hook(lambda *call: call[2].detach())
    assert train(model, 17).summary == [
        ("dead-units", "towers.0.fc0", "warning"),
        ("no-gradient", "towers.1.head", "warning"),
    ]


def test_what_led_to_a_nan_comes_before_it():
    model = seeded(deep, 8, std=0.7)
    outcome = train(model, 9, torch.optim.SGD(model.parameters(), 0.1))
    assert [each.rule for each in outcome.findings] == ["exploding", "non-finite"]


def test_a_nan_comes_before_an_earlier_fault_that_cannot_cause_one():
    outcome = train(dead_model(), 17, loss_of=poisoned_at(8))
    assert [each.rule for each in outcome.findings] == ["non-finite", "dead-units"]


def test_a_warning_that_has_cleared_becomes_info():
    model = seeded(mlp)
    outcome = train(model, 20, at={3: kill(model.fc1), 12: revive(model.fc1)}, every=1)
    (finding,) = outcome.findings
    assert (finding.severity, finding.step, finding.cleared_step) == ("info", 5, 12)
    assert finding.evidence["since_step"] == 3
    assert len(outcome.warnings) == 1


def test_a_symptom_that_passes_at_once_is_no_finding():
    model = seeded(mlp)
    assert train(model, 9, at={3: kill(model.fc1), 5: revive(model.fc1)}, every=1).findings == []


def test_a_fault_that_keeps_returning_gives_few_findings_and_bounded_state():
    model = seeded(mlp)
    turns = {step: (revive if step % 10 else kill)(model.fc1) for step in range(0, 200, 5)}
    outcome = train(model, 196, at=turns, every=1)
    assert len(outcome.findings) == len(outcome.warnings) == engine.MOST_PER_RULE
    assert [each.severity for each in outcome.findings] == ["warning"] + ["info"] * 4

    history, diagnosis, sizes = History("run"), Diagnosis(), []
    history.update()
    for table in history.samples:
        diagnosis.observe(history.model, table)
        sizes.append(len(pickle.dumps([each.finding for each in diagnosis._records])))
    assert sizes[-1] == sizes[100]


def test_a_cause_stands_for_as_long_as_its_damage():
    model = seeded(mlp)
    optimizer = torch.optim.Adam(model.parameters(), 0.5)
    calm = {8: lambda: optimizer.param_groups[0].update(lr=1e-3)}
    (finding,) = train(model, 301, optimizer, at=calm).findings
    assert (finding.rule, finding.severity) == ("updates-too-large", "warning")


def test_an_ignored_rule_is_silent_with_its_consequences():
    delivered = []
    outcome = train(dead_model(), 17, ignore="dead-units", on_finding=delivered.append)
    assert outcome.findings == outcome.warnings == delivered == []


def test_ignoring_large_updates_does_not_hide_their_damage():
    model = seeded(mlp)
    outcome = train(model, 101, torch.optim.Adam(model.parameters(), 1), ignore="updates-too-large")
    assert outcome.findings
    assert "updates-too-large" not in [each.rule for each in outcome.findings]


def test_on_finding_gets_each_finding_once_and_can_read_it_back():
    seen = []

    def on_finding(finding):
        seen.append((finding, layerboard.read("run").findings))

    train(dead_model(), 33, on_finding=on_finding)
    ((finding, stored),) = seen
    assert stored == [finding]


def test_the_text_tab_has_all_findings_so_far_at_each_change():
    model = seeded(mlp)
    at = {0: kill(model.fc1), 5: revive(model.fc1)}
    train(model, 10, loss_of=poisoned_at(8), at=at, every=1)
    entries = dict(text_entries())
    assert list(entries) == [2, 6, 8]
    assert "".join(entries[2].texts).startswith(
        "warning: dead-units in fc1 (Linear 64→64) at step 2, first seen at step 0\n"
    )
    last = "".join(entries[8].texts)
    assert re.match(r"error: non-finite in .* at step 8\n", last)
    assert re.search("info: dead-units in fc1 .* at step 0, cleared at step 5", last)


def test_the_text_tab_gets_no_entry_that_reads_like_the_one_before():
    (finding,) = train(dead_model(), 17).findings
    assert "no-gradient" in finding.evidence["consequences"]
    entries = [(step, "It led to" in "".join(each.texts)) for step, each in text_entries()]
    assert entries == [(finding.step, False), (8, True)]


def test_one_huge_spike_is_worth_knowing_after_it_has_passed():
    model = seeded(mlp)

    def loss_of(model, step):
        return digits_loss(model, step) * (1e9 if step == 8 else 1)

    (finding,) = train(model, 33, loss_of=loss_of).findings
    assert (finding.rule, finding.severity) == ("exploding", "info")
    assert (finding.step, finding.cleared_step) == (8, 16)


def test_names_stay_text_in_the_text_tab():
    name = "<b>__x__|[a](http://b)`c`*d*&amp;"
    model = nn.Sequential()
    model.add_module(name, filled(nn.Linear(64, 10), torch.nan))
    train(model, 1)
    ((_, entry),) = text_entries()
    assert entry.texts[2] == f"{name} (Linear 64→10)"
    assert f"{name}/weights has" in entry.texts[4]
    assert entry.tags == {"p", "strong", "br", "em"}


def test_a_resumed_run_keeps_its_findings_and_does_not_warn_again():
    model = dead_model()
    first = train(model, 20)
    resumed = train(model, 30, start_step=20)
    assert resumed.findings == first.findings != []
    assert resumed.warnings == []


def test_a_resume_forgets_what_it_abandons():
    train(seeded(mlp), 10, loss_of=poisoned_at(6), every=1)
    assert train(seeded(mlp), 10, start_step=4, every=1).findings == []


def test_a_symptom_is_followed_across_a_resume():
    model = dead_model()
    assert train(model, 2).findings == []
    (finding,) = train(model, 3, start_step=2).findings
    assert (finding.step, finding.evidence["since_step"]) == (2, 0)


def test_the_later_verdict_agrees_when_the_layers_change():
    model = filled(seeded(mlp), 0.02)
    at = {10: lambda: model.fc0.requires_grad_(False), 12: lambda: model.append(nn.Linear(10, 10))}
    outcome = train(model, 30, at=at, every=1)
    assert ("identical-units", "fc0") in [each[:2] for each in outcome.summary]
    assert layerboard.read("run").layers[-1].name == "5"


@pytest.mark.parametrize("rule", ["dead-units", "non-finite"])
def test_a_rule_ignored_on_resuming_is_left_out_of_the_whole_run(rule):
    model = dead_model()
    train(model, 9, loss_of=poisoned_at(8))
    assert rule not in [each.rule for each in train(model, 10, start_step=9, ignore=rule).findings]


def test_any_numbers_at_all_give_findings_that_are_valid_json():
    train(seeded(mlp, 64, 16, 16, 10, act=iter([nn.ReLU(), nn.Tanh()]).__next__), 1)
    history, random = History("run"), np.random.default_rng(0)
    history.update()
    floats = [0, 1e-320, 1e-12, 1e-3, 1, -1, 3e4, 1e308, np.inf, -np.inf, np.nan]

    def scrambled(array):
        array = array.copy()
        for name in random.choice(array.dtype.names, 3):
            choices = floats if array[name].dtype.kind == "f" else [0, 0, 1, 3, 4, 200]
            array[name] = random.choice(choices, array[name].shape)
        return array

    table, seen = history.samples[0], set()
    for _ in range(150):
        odd = replace(table, rows=scrambled(table.rows), units=scrambled(table.units))
        tables = [
            replace(table if random.random() < 0.1 else odd, step=s) for s in range(0, 100, 20)
        ]
        findings = diagnose(history.model, tables)
        json.dumps([asdict(each) for each in findings], allow_nan=False)
        seen |= {each.rule for each in findings}
    assert len(seen) > 5


@pytest.mark.parametrize("option", ["include", "exclude"])
def test_a_pattern_that_matches_no_layer_is_reported_at_the_first_sample(option):
    model = seeded(mlp)
    optimizer = torch.optim.Adam(model.parameters())
    with watch(model, optimizer, logdir="run", strict=True, **{option: ["fc0", "typo"]}):
        digits_loss(model, 0).backward()
        with pytest.warns(layerboard.LayerboardWarning, match="'typo' matches no layer"):
            optimizer.step()


def test_a_brief_large_update_is_not_blamed_for_damage_that_comes_much_later():
    model = filled(seeded(Towers), -50, "towers.0.fc0.bias")
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    at = {
        1: lambda: optimizer.param_groups[0].update(lr=1e-3),
        8: lambda: model.towers[1].fc0.bias.fill_(-50),
    }
    assert train(model, 12, optimizer, at=at, every=1).summary == [
        ("dead-units", "towers.0.fc0", "warning"),
        ("dead-units", "towers.1.fc0", "warning"),
    ]


@pytest.mark.parametrize("glob", ["towers.0", "towers.0.*", "*0.fc0"])
def test_a_rule_may_be_ignored_in_some_layers_with_its_consequences(glob):
    model = filled(seeded(Towers), -5, "towers.0.fc0.bias", "towers.1.fc0.bias")
    outcome = train(model, 17, ignore=f"dead-units:{glob}")
    assert outcome.summary == [("dead-units", "towers.1.fc0", "warning")]
    assert len(outcome.warnings) == 1


def test_an_ignored_layer_does_not_take_in_the_same_fault_elsewhere():
    model = seeded(Towers, 3)
    for tower in model.towers[1:]:
        tower.register_forward_hook(lambda *call: call[2].detach())
    (finding,) = train(model, 17, ignore="no-gradient:towers.2").findings
    assert (finding.layer, finding.evidence["also_in"]) == ("towers.1.head", ["towers.1.fc0"])


@pytest.mark.parametrize("entry", ["dead:fc0", "dead-units:", 3])
def test_an_entry_of_ignore_must_name_a_rule(entry):
    with pytest.raises(ValueError, match="ignore cannot be"):
        watch(seeded(mlp), ignore=entry)
