"""Where a NaN is said to begin, and which steps are sampled in search of it."""

import math

import numpy as np
import pytest
import torch

import layerboard
from benchmarks.zoo.torch_models import filled, mlp
from layerboard.model.layers import Layer, Parameter
from layerboard.model.tables import Facts
from layerboard.session.options import Options
from layerboard.session.session import Session
from layerboard.tensors import Pending
from layerboard.viewer.views import Views
from tests.diagnosis.helpers import digits_loss, poisoned_at, recorded, seeded, train


def place_of(finding):
    return finding.layer, finding.step, finding.evidence["phase"]


def sampled_steps():
    return list(layerboard.read("run").stats["fc0/activations"].steps)


def started(**options):
    """A session with no adapter, for what a framework on a CPU never does."""
    session = Session(Options.parse({"logdir": "run", "strict": True} | options), "none")
    session.start(0)
    session.describe([Layer("fc0", "Dense", "dense", parameters=(Parameter("kernel", (2,), ""),))])
    return session


def sample(step, output=1.0, gradient=1.0, **facts):
    """A function that commits such a sample to a session."""

    def commit_to(session):
        made = session.sample(step)
        made.facts = Facts(**facts)
        made.add("activations", ("fc0", 0), np.full(2, output))
        made.add("gradients", ("fc0", "kernel"), np.full(2, gradient))
        made.commit()

    return commit_to


def verdict_on(*samples):
    def training():
        session = started(every=1)
        for each in samples:
            each(session)
        session.finish()
        return session.findings

    return recorded(training).findings


def test_in_the_forward_pass_it_is_the_first_layer():
    (finding,) = train(seeded(mlp, after={"fc1": torch.sqrt}), 2).findings
    assert place_of(finding) == ("after_fc1", 0, "forward")
    assert finding.evidence["nan"] == layerboard.read("run").stats["after_fc1/activations"].nan[0]


def test_in_the_backward_pass_it_is_the_last_layer():
    (finding,) = train(seeded(mlp, after={"fc1": lambda x: (0 * x).sqrt() + x}), 2).findings
    assert place_of(finding) == ("fc1", 0, "gradients")


def test_a_bad_weight_is_blamed_rather_than_its_output():
    (finding,) = train(filled(seeded(mlp), math.inf, "fc1.bias"), 2).findings
    assert place_of(finding) == ("fc1", 0, "weights")
    assert finding.evidence["tensor"] == "fc1/biases"


def test_an_optimizer_that_makes_a_nan_of_finite_gradients():
    model = seeded(mlp)
    (finding,) = train(model, 2, torch.optim.Adam(model.parameters(), eps=0)).findings
    assert finding.evidence["tensor"] == "fc0/weights/updates"
    assert "epsilon" in finding.advice


@pytest.mark.parametrize("trace_nan", [False, True])
def test_an_infinite_mask_is_neither_a_fault_nor_blamed_for_one(trace_nan):
    def mask(x):
        return x.masked_fill(torch.arange(64) < 2, -torch.inf)

    model = seeded(mlp, after={"fc0": mask})
    spoil = {8: lambda: model.head.bias.fill_(torch.nan)}
    (finding,) = train(model, 9, at=spoil, trace_nan=trace_nan).findings
    assert place_of(finding) == ("head", 8, "weights")
    assert sampled_steps() == [0, 1, 2, 4, 8]


def test_trace_nan_pins_it_and_keeps_only_that_step():
    (finding,) = train(seeded(mlp), 17, loss_of=poisoned_at(11), trace_nan=True).findings
    assert place_of(finding) == ("(data)", 11, "data")
    assert "trace_nan" not in finding.advice
    assert sampled_steps() == [0, 1, 2, 4, 8, 11, 16]


def test_a_non_finite_loss_sets_off_one_sample():
    (finding,) = train(seeded(mlp), 15, loss_of=poisoned_at(11)).findings
    assert place_of(finding) == ("(data)", 11, "data")
    assert sampled_steps() == [0, 1, 2, 4, 8, 12]


def test_with_no_loss_it_shows_in_the_weights_of_the_next_sample():
    (finding,) = verdict_on(holding(8), holding(15, weights=math.nan, output=math.nan))
    assert place_of(finding) == ("fc0", 15, "weights")
    assert "finite at step 8" in finding.message
    assert "trace_nan=True" in finding.advice


def test_a_loss_that_is_infinite_and_harms_no_tensor():
    def loss_of(model, step):
        return digits_loss(model, step) + (math.inf if step in (9, 11, 13) else 0)

    (finding,) = train(seeded(mlp), 33, loss_of=loss_of).findings
    assert (finding.layer, finding.step) == ("(root)", 9)
    assert (finding.severity, finding.cleared_step) == ("error", 16)
    assert sampled_steps() == [0, 1, 2, 4, 8, 10, 16, 32]


@pytest.mark.parametrize(
    ("name", "is_due"),
    [("loss", True), ("g_loss", True), ("interval_loss", True), ("accuracy", False)]
    + [(name, False) for name in ("val_loss", "test/loss", "epoch/loss", "loss_scale")],
)
def test_only_a_training_loss_sets_off_a_sample(name, is_due):
    session = started()
    session.log(9, {name: math.nan})
    assert session.is_due(10) == is_due


def test_a_loss_on_a_device_sets_off_a_sample_once_it_has_arrived():
    session, arrived = started(), []
    session.log(9, {"loss": Pending(lambda: bool(arrived), lambda: math.nan)})
    assert not session.is_due(10)
    arrived.append(True)
    assert session.is_due(11)


def test_a_loss_scaler_finding_its_scale_is_no_fault():
    overflow = sample(0, gradient=math.inf, skipped=True, loss_scale=2.0**16)
    assert verdict_on(overflow, sample(1, loss_scale=2.0**15)) == []


@pytest.mark.parametrize(
    ("skipped", "phase"),
    [
        ({"output": math.nan, "gradient": math.nan, "loss_scale": 2.0**16}, "forward"),
        ({"gradient": math.nan, "loss_scale": 0.5}, "gradients"),
    ],
)
def test_a_loss_scaler_does_not_hide_a_real_fault(skipped, phase):
    (finding,) = verdict_on(sample(0), sample(1, skipped=True, **skipped))
    assert place_of(finding) == ("fc0", 1, phase)


def test_an_overflow_in_the_output_is_blamed_for_the_loss_that_it_spoils():
    def training():
        session = started()
        session.log(9, {"loss": math.nan})
        sample(10, math.inf, math.nan, skipped=True, loss_scale=2.0**16)(session)
        session.finish()
        return session.findings

    (finding,) = recorded(training).findings
    assert place_of(finding) == ("fc0", 9, "forward")


def holding(step, **values):
    """Like `sample`, with a batch, weights and a buffer. All but `values` is 1."""
    keys = {
        "inputs": ("data", ("(data)", "inputs")),
        "targets": ("data", ("(data)", "targets")),
        "weights": ("weights", ("fc0", "kernel")),
        "output": ("activations", ("fc0", 0)),
        "buffer": ("buffers", ("norm", "running_var")),
        "normalized": ("activations", ("norm", 0)),
        "gradient": ("gradients", ("fc0", "kernel")),
    }

    def commit_to(session):
        kernel = Parameter("kernel", (2,), "")
        session.describe([Layer("fc0", "Dense", parameters=(kernel,)), Layer("norm", "BatchNorm")])
        made = session.sample(step)
        for name, (kind, key) in keys.items():
            made.add(kind, key, np.ones(2) * values.get(name, 1))
        made.commit()

    return commit_to


@pytest.mark.parametrize(
    ("spoiled", "tensor", "phase"),
    [
        ("inputs output buffer normalized gradient", "(data)/inputs", "data"),
        ("targets gradient", "(data)/targets", "data"),
        ("targets weights output normalized gradient", "(data)/targets", "data"),
        ("targets output normalized gradient", "fc0/activations", "forward"),
        ("buffer", "norm/running_var", "buffers"),
        ("buffer normalized gradient", "norm/running_var", "buffers"),
        ("output buffer normalized gradient", "fc0/activations", "forward"),
        ("gradient", "fc0/weights/gradients", "gradients"),
    ],
)
def test_it_is_traced_to_the_batch_a_buffer_or_a_pass(spoiled, tensor, phase):
    (finding,) = verdict_on(holding(0), holding(1, **dict.fromkeys(spoiled.split(), math.nan)))
    assert place_of(finding) == (tensor.partition("/")[0], 1, phase)
    assert finding.message.startswith(f"{tensor} has 2 NaN of 2 values")


def test_missing_values_that_the_model_handles_are_neither_a_fault_nor_blamed_for_one():
    missing = {"inputs": [1, math.nan], "targets": [1, math.nan]}
    (finding,) = verdict_on(holding(0, **missing), holding(1, **missing, gradient=math.nan))
    assert place_of(finding) == ("fc0", 1, "gradients")


@pytest.mark.parametrize(("inputs", "layer"), [([0, -math.inf], "fc0"), ([3, math.inf], "(data)")])
def test_an_infinite_input_is_blamed_unless_it_is_a_mask(inputs, layer):
    (finding,) = verdict_on(holding(0, inputs=inputs, buffer=math.inf, gradient=math.nan))
    assert finding.layer == layer


def test_the_layers_tab_has_a_measure_for_a_nan_in_the_batch():
    findings = verdict_on(holding(0, inputs=math.nan, output=math.nan))
    views = Views([], layerboard.read("run")._tables, None, [])
    (shown,) = views.overview(findings)["findings"]
    assert (shown["layer"], shown["measure"]) == ("(data)", "non-finite")
