"""What lies inside and around the layers, and the way from a finding to its evidence."""

import numpy as np
import pytest

import layerboard
from tests.viewer.training import SPIKES


def test_the_menu_offers_the_measures_that_this_run_has(tab):
    assert tab.open("healthy").frame.get_by_label("More measures").is_hidden()
    tab.open("inside")
    offered = tab.texts('[aria-label="More measures"] option')
    tab.click(".label", "mixture")
    rows = {title: set(tab.more(title).labels) - {"mixture"} for title in offered}
    assert list(rows) == [
        *("Activation gradient", "Attention logits", "Attention entropy", "Idle experts"),
        *("Tap: gate", "Optimizer: exp_avg", "Optimizer: exp_avg_sq"),
    ]
    assert rows["Attention entropy"] == rows["Attention logits"] == {"attention"}
    assert {"embed", "head"} <= rows["Activation gradient"] & rows["Optimizer: exp_avg"]

    # The panel begins with the tensors of that measure.
    assert (
        tab.click(".label .name", "head").texts(".tensor b")[0] == "weights/exp_avgoptimizer state"
    )
    assert tab.open("healthy").choice[0] == "Gradient size"
    assert tab.open("inside").choice[0] == "Optimizer: exp_avg_sq"


def test_idle_experts_lead_to_each_experts_share(tab, logs):
    run = layerboard.read(logs / "inside")
    assert tab.open("inside").choice == ("Idle experts", "mixture", "step 32")
    shares = tab.traces(".experts")[0]["y"]
    stored = run.stats["mixture/expert_shares"]
    assert shares[2:] == [0, 0]
    assert sum(shares) == pytest.approx(100)
    assert max(shares) == pytest.approx(100 * stored.max[stored.steps == 32].item())
    assert "experts 4" in tab.texts(".evidence li")


def test_the_training_panel_has_the_batch_the_loss_function_and_the_loop(tab, logs):
    run = layerboard.read(logs / "healthy")
    tab.open("healthy").click(".tabs button", "Training")
    assert tab.texts(".details h3") == [
        *("Loss", "Learning rate", "Gradient norm", "Weight norm"),
        *("Inputs and targets", "Loss function", "Optimizer and loop"),
    ]
    assert tab.texts(".tensor b") == ["inputs", "targets"]
    tab.scroll_to_tensor(1)
    targets = run.stats["(data)/targets"]
    assert tab.texts(".tensor .reading")[1].startswith(f"{targets.mean[-1]:.2g} ± ")

    tab.find("[data-key=loop]").scroll_into_view_if_needed()
    tab.frame.wait_for_selector("[data-key=loop] dd")
    assert tab.texts("[data-key=loss_function] dd")[:2] == [
        "cross_entropy, which expects logits",
        "output",
    ]
    assert tab.texts("[data-key=loop] dd") == ["SGD, rate 0.03", "cleared", "train"]
    assert tab.click_cell(1, 1).choice[1] == "dense2"


def test_a_fault_of_the_loop_leads_to_its_evidence_and_says_what_it_led_to(tab, logs):
    finding = layerboard.read(logs / "stale").findings[0]
    led_to = ", ".join(finding.evidence["consequences"]).replace("-", " ")
    assert tab.open("stale").choice[1:] == ("Training", "step 2")
    assert tab.texts(".finding")[0].startswith("Stale gradients at step 2")
    assert tab.texts(".finding .led-to")[0] == f"It led to: {led_to}."
    assert tab.texts(".details h3")[0] == "Gradient norm"
    assert "(root)" not in tab.labels


def test_a_spike_after_a_wrong_rate_leads_to_the_rate(tab):
    tab.open("wrong-rate").click(".finding", "Loss spike")
    assert tab.choice[1] == "Training"
    assert 141 <= int(tab.choice[2].removeprefix("step ")) <= 143
    assert {"learning rate 3", "rate step 140"} <= set(tab.texts(".evidence li"))
    assert tab.texts(".details h3")[0] == "Learning rate"
    rates = 10 ** np.array(tab.traces(".scalars")[0]["y"])
    assert (rates.min(), rates.max()) == pytest.approx((0.03, 3))


def test_every_spike_is_marked_on_the_loss_though_only_some_get_a_finding(tab):
    loss, *others = tab.open("spikes").traces(".loss")
    (marks,) = (each for each in others if each.get("name") == "spikes")
    assert marks["x"] == [loss["x"][step] for step in SPIKES]
    assert all(loss["text"][step].startswith("Spike: ") for step in SPIKES)
    assert tab.find(".finding").count() < len(SPIKES)
    assert tab.open("healthy").find(".spikes").count() == 0
