"""The Layers tab in a real TensorBoard. Every test also fails on any error in the console."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

import layerboard
from tests.viewer.training import HOSTILE, LONG_NAME

DENSE = ["dense1", "dense2", "dense3", "dense4", "output"]
STEPS = [0, 1, 2, 4, 8, 16, 32, 64, 100, 200, 300]


# How many labels the charts have, and those that overlap another or leave their chart.
LABEL_FAULTS = """() => {
  const boxOf = (node) => node.getBoundingClientRect();
  const labels = [...document.querySelectorAll(".xtick text, .ytick text")];
  const faults = labels.flatMap((label, at) => {
    const [box, chart] = [boxOf(label), boxOf(label.closest("svg"))];
    const touches = (other) =>
      label.closest(".card") === other.closest(".card") &&
      Math.max(box.left, boxOf(other).left) < Math.min(box.right, boxOf(other).right) + 3 &&
      Math.max(box.top, boxOf(other).top) < Math.min(box.bottom, boxOf(other).bottom) - 3;
    const isCut = box.left < chart.left - 1 || box.right > chart.right + 1;
    const met = labels.slice(0, at).filter(touches).map((other) => other.textContent);
    return isCut || met.length ? [[label.textContent, ...met]] : [];
  });
  return [labels.length, faults];
}"""


def gradient_size(run, layer):
    parts = [run.stats[f"{layer}/{tensor}/gradients"] for tensor in ("weights", "biases")]
    return np.sqrt(sum(part.norm**2 for part in parts) / sum(part.count for part in parts))


def test_the_tab_turns_itself_on_and_is_called_layers(tab):
    expect(tab.page.get_by_role("tab", name="Layers")).to_be_visible()


def test_the_map_has_the_layers_in_forward_order_by_the_sampled_steps(tab, logs):
    tab.open("healthy")
    run = layerboard.read(logs / "healthy")

    assert tab.labels == DENSE
    expected = np.log10([gradient_size(run, layer) for layer in DENSE])
    np.testing.assert_allclose(tab.map(), expected, atol=1e-5)
    assert tab.texts(".findings") == ["No findings in 11 samples of 9 layers."]
    assert len(tab.texts(".legend-bar .xtick text")) >= 3


def test_every_measure_is_drawn(tab):
    tab.open("healthy")
    shapes = {title: tab.measure(title).map().shape for title in tab.texts(".segments button")}
    assert shapes == {
        "Gradient size": (5, 11),
        "Update ratio": (5, 11),
        "Activation size": (9, 11),
        "Weight size": (5, 12),
        "Dead share": (4, 11),
        "Non-finite count": (10, 12),  # with the batch
    }


def test_hovering_gives_the_value(tab, logs):
    tab.open("healthy").point_at(1, STEPS.index(100))
    text = tab.find(".tooltip").inner_text()
    value = re.fullmatch(r"dense2\nGradient size (\S+) at step 100", text)[1]
    expected = gradient_size(layerboard.read(logs / "healthy"), "dense2")[STEPS.index(100)]
    assert float(value) == pytest.approx(expected, rel=0.01)


def test_the_loss_shares_the_step_axis_of_the_map(tab, logs):
    loss = tab.open("healthy").traces(".loss")[0]
    values = layerboard.read(logs / "healthy").scalars["loss"].values

    assert [loss["x"][step] for step in STEPS] == list(range(len(STEPS)))
    assert loss["text"][100] == f"{values[100]:.4g} at step 100"
    assert tab.range(".loss", "x") == tab.range(".heat-map", "x")
    plot, cells = (tab.find(each).first.bounding_box() for each in (".loss .nsewdrag", ".cells"))
    assert (plot["x"], plot["width"]) == pytest.approx((cells["x"], cells["width"]), abs=1)


def test_dragging_across_the_loss_zooms(tab):
    tab.open("healthy")
    (start, _), (end, _) = tab.point_at(0, 4), tab.point_at(0, 7)
    height = tab.find(".loss").first.bounding_box()["y"] + 30
    tab.page.mouse.move(start, height)
    tab.page.mouse.down()
    tab.page.mouse.move(end, height, steps=3)
    tab.page.mouse.up()

    expect(tab.find(".loss").first.locator(".xtick text")).to_have_text(["8", "16", "32", "64"])
    assert tab.settle().map().shape == (5, 4)
    assert tab.click("button", "Show all steps").map().shape == (5, 11)


def test_a_broken_run_opens_on_its_finding_and_a_click_leads_back_there(tab, logs):
    finding = layerboard.read(logs / "dead").findings[0]
    sick = ("Dead share", "dense3", f"step {finding.step}")
    assert tab.open("dead").choice == sick
    text = tab.find(".finding").first.inner_text()
    assert text.startswith("Dead units in dense3")
    assert f"{finding.label} at step {finding.step}, first seen at step 0." in text
    assert finding.message in text
    assert finding.advice in text

    tab.measure("Weight size").click_cell(0, 9).filter("output")
    assert tab.choice == ("Weight size", "dense1", "step 200")

    assert tab.click(".finding").choice == sick
    assert tab.texts(".label:has(.badge) .name") == ["dense3"]
    assert (tab.map()[2] >= 30 / 32).all()


def test_each_layer_with_no_gradient_has_a_row_that_says_so(tab):
    assert tab.open("cut-off").choice[:2] == ("Gradient size", "dense2")
    assert tab.labels == DENSE
    assert np.isnan(tab.map()).all(axis=1).tolist() == [True, True, False, False, False]
    assert tab.texts(".gap:visible") == ["no gradient"] * 2


def test_vanishing_gradients_are_a_slope_in_the_depth_profile(tab, logs):
    profile = tab.open("vanishing").click_cell(0, 5).traces(".profile")[0]
    run = layerboard.read(logs / "vanishing")

    expected = np.log10([gradient_size(run, layer)[5] for layer in tab.labels])
    np.testing.assert_allclose(profile["x"], expected, atol=1e-5)
    assert (np.diff(profile["x"]) > 0).all()


def test_a_layer_shows_its_kind_shapes_curves_and_distributions(tab, logs):
    tab.open("healthy").click_cell(4, STEPS.index(64))

    assert tab.choice == ("Gradient size", "output", "step 64")
    assert tab.texts(".details .chip") == ["Linear", "dense", "330 parameters"]
    assert tab.texts(".details dd") == ["10 × 32float32", "10float32", "? × 10"]  # noqa: RUF001
    assert len(tab.texts(".curves figure")) == 4
    tensors = tab.texts(".tensor b")
    assert tensors == [
        "weights",
        "biases",
        "activations",
        *(f"{name}/{kind}" for kind in ("gradients", "updates") for name in ("weights", "biases")),
    ]

    tab.scroll_to_tensor(len(tensors) - 1)
    stored = layerboard.read(logs / "healthy").stats["output/biases/updates"]
    whole_range = [y for y in tab.traces(".bands", len(tensors) - 1)[0]["y"] if y is not None]
    np.testing.assert_allclose(whole_range, [*stored.max, *stored.min[::-1]], rtol=1e-5)
    tab.scroll_to_tensor(0)
    weights = layerboard.read(logs / "healthy").histograms["output/weights"]
    buckets = weights.buckets[STEPS.index(64)]
    middles = buckets[buckets[:, 2] > 0, :2].mean(axis=1)
    np.testing.assert_allclose(tab.traces(".histogram")[0]["x"], middles, atol=1e-6)


def test_arrow_keys_move_through_layers_and_steps(tab):
    tab.open("healthy").click_cell(1, 3)
    for key in ("ArrowDown", "ArrowRight"):
        tab.page.keyboard.press(key)
        tab.settle()
    assert tab.choice == ("Gradient size", "dense3", "step 8")


def test_arrow_keys_work_after_a_click_on_a_finding_but_not_in_the_filter(tab):
    tab.open("dead").click(".finding").press("ArrowRight").press("ArrowUp")
    assert tab.choice == ("Dead share", "dense2", "step 4")
    tab.filter("dense").press("ArrowLeft")
    assert tab.choice == ("Dead share", "dense2", "step 4")


def test_the_keyboards_focus_on_the_map_can_be_seen(tab):
    tab.open("dead").find(".finding").last.focus()
    tab.page.keyboard.press("Tab")
    expect(tab.find(".board")).to_be_focused()
    assert tab.find(".map").evaluate("card => getComputedStyle(card).outlineStyle") == "solid"


def test_one_exploding_step_does_not_flatten_the_others(tab, logs):
    tab.open("group/jolted").measure("Activation size").click_cell(2, 77)
    stored = layerboard.read(logs / "group/jolted").stats["dense2/activations"]
    usual = np.delete(stored.max, 77).max()
    assert tab.choice[1:] == ("dense2", "step 77")
    assert stored.max[77] > 1e6 * usual

    tab.scroll_to_tensor(2)
    assert usual < tab.range(".bands", "y", 2)[1] < 2 * usual
    marked = [each["x"] for each in tab.traces(".bands", 2) if each["mode"] == "markers"]
    assert marked == [[77], [77]]
    assert tab.range(".curve", "y", 2)[1] < usual
    assert tab.range(".loss", "y")[1] < 10
    assert tab.traces(".heat-map")[0]["zmax"] < 3
    assert re.fullmatch(r"▸ up to \de8", tab.texts(".beyond")[1])
    # The step itself is still there to see.
    assert tab.range(".histogram", "x", 2)[1] > 1e5 * usual


def test_tensorboards_sampling_hides_no_step(tab):
    assert tab.open("group/jolted").measure("Gradient size").map().shape == (5, 130)
    assert tab.click_cell(0, 0).choice[2] == "step 0"


def test_nan_is_hatched_and_named(tab):
    assert tab.open("deep").choice == ("Weight size", "blocks.20.expand", "step 16")
    row, column = tab.labels.index("blocks.20.expand"), STEPS.index(16)
    assert np.flatnonzero(np.isnan(tab.map()[:, column])).tolist() == [row]
    hatched = next(each for each in tab.traces(".heat-map") if each.get("name") == "non-finite")
    assert hatched["fillpattern"]["shape"] == "/"
    assert min(x for x in hatched["x"] if x is not None) == column - 0.5

    tab.point_at(row, column)
    expect(tab.find(".tooltip")).to_contain_text("NaN or ∞ at step 16")
    tab.scroll_to_tensor(0)
    assert tab.texts(".tensor strong")[0] == "1 NaN"


def test_a_deep_model_folds_by_block_but_for_the_sick_one(tab):
    def blocks(*opened):
        parts = ("norm", "expand", "project")
        rows = (
            [f"blocks.{at}.{part}" for part in parts] if at in opened else [f"blocks.{at}"]
            for at in range(33)
        )
        return ["stem", *(name for names in rows for name in names), "head"]

    assert tab.open("deep").labels == blocks(20)
    assert tab.click(".label", "blocks.3").labels == blocks(3, 20)
    assert tab.click('[title="Fold blocks.20"]').labels == blocks(3)
    # Folding does not hide the NaN.
    assert np.isnan(tab.map()[blocks(3).index("blocks.20"), STEPS.index(16)])
    assert tab.click("[type=checkbox]").map().shape[0] == 101


def test_the_filter_narrows_by_name_or_type(tab):
    tab.open("deep")
    assert tab.filter("blocks.3*.expand, head").labels == [
        *(f"blocks.{at}.expand" for at in (3, 30, 31, 32)),
        "head",
    ]
    assert tab.filter("layernorm").map().shape[0] == 33
    assert tab.filter("17 Linear").labels == ["blocks.17.expand", "blocks.17.project"]
    assert tab.filter("blocks.1 norm").labels == ["blocks.1.norm"]
    tab.filter("(no such")
    expect(tab.find(".blank")).to_contain_text("matches “(no such”")


def test_every_row_has_its_name_and_type_in_a_low_window(tab):
    tab.open("deep").resize(1280, 620)
    assert len(tab.labels) == tab.map().shape[0] == 37
    types = dict(zip(tab.labels, tab.texts(".label .type"), strict=True))
    assert [types[each] for each in ("stem", "blocks.3", "blocks.20.norm")] == [
        "Linear",
        "Block",
        "LayerNorm",
    ]
    expect(tab.find('.label[aria-current="true"]')).to_be_in_viewport()

    tab.find(".tensor").last.scroll_into_view_if_needed()
    expect(tab.find(".details h2")).to_be_in_viewport()


def test_the_chosen_layer_outlasts_a_change_of_run_or_measure(tab):
    tab.open("healthy").measure("Update ratio").click_cell(3, 5)
    chosen = ("Update ratio", "dense4", "step 16")
    assert tab.open("dead").choice == chosen
    assert tab.compare("healthy").open("healthy").choice == chosen
    assert tab.texts(".run-title b") == ["healthy", "dead"]
    # A run that lacks the layer does not make the page forget it.
    assert tab.compare("").open("deep").choice[1] == "blocks.20.expand"
    assert tab.open("healthy").choice == chosen


def test_the_chosen_layer_keeps_a_row_of_its_own_in_every_measure(tab):
    tab.open("deep").measure("Activation size")
    tab.click(".label", "blocks.31").click(".label", "blocks.31.relu")
    for title in tab.texts(".segments button"):
        current = tab.measure(title).find('.label[aria-current="true"]')
        assert current.locator(".name").text_content() == "blocks.31.relu", title
        expect(current).to_be_in_viewport()


def test_a_long_name_keeps_its_ending(tab):
    tab.open(LONG_NAME).compare("healthy").resize(900)
    for place in (".menu .name", ".run-title .name", ".chip .name"):
        name = tab.find(place).first
        frame, text = name.bounding_box(), name.locator("bdi").bounding_box()
        assert name.text_content() == LONG_NAME
        assert text["width"] > frame["width"] > 100, place
        assert text["x"] + text["width"] == pytest.approx(frame["x"] + frame["width"], abs=1)


def test_a_run_with_no_statistics_does_not_hide_the_one_it_is_compared_with(tab):
    alone = tab.open("healthy").map()
    for choose in (tab.compare, tab.open):
        choose("scalars-only")
        assert tab.find(".heat-map").first.is_visible()
        np.testing.assert_array_equal(tab.map(), alone)
        assert tab.texts(".remark")[0].startswith("scalars-only has no layer statistics")


@pytest.mark.parametrize("size", [(1280, 800), (390, 780)], ids=["laptop", "phone"])
def test_no_label_of_an_axis_touches_another_or_is_cut_off(tab, size):
    tab.open("healthy").compare("vanishing").resize(*size).click_cell(1, 5)
    for figure in tab.find(".tensor").all():
        figure.scroll_into_view_if_needed()
        tab.frame.evaluate("new Promise(requestAnimationFrame)")
    expect(tab.find(".histogram .point").last).to_be_attached()
    labels, faults = tab.frame.evaluate(LABEL_FAULTS)
    assert labels > 100
    assert faults == []


def test_a_loss_that_is_never_finite_gets_no_axis(tab):
    tab.open(LONG_NAME).measure("Gradient size")
    assert tab.texts(".loss .ytick text, .legend-bar .xtick text, .profile-axis .xtick text") == []
    assert tab.find(".no-loss").first.inner_text() == "The loss is NaN or infinite at every step."


def test_two_runs_stand_side_by_side_on_one_scale(tab, logs):
    tab.open("dead").compare("healthy").measure("Gradient size")

    for number, name in enumerate(("dead", "healthy")):
        run = layerboard.read(logs / name)
        expected = np.log10([gradient_size(run, layer) for layer in DENSE])
        np.testing.assert_allclose(tab.map(number), expected, atol=1e-5)
    left, right = (tab.find(".cells").nth(each).bounding_box() for each in (0, 1))
    assert left["y"] == right["y"]
    assert left["x"] + left["width"] < right["x"]
    assert tab.traces(".heat-map", 0)[0]["zmin"] == tab.traces(".heat-map", 1)[0]["zmin"]
    assert sum(each["mode"] == "lines+markers" for each in tab.traces(".profile")) == 2
    assert tab.texts(".tensor b")[:2] == ["weights", "weights"]


def test_a_run_that_lacks_the_chosen_step_says_which_it_shows(tab, logs):
    tab.open("dead").compare("healthy").measure("Gradient size").click_cell(0, 9)
    assert (tab.choice[2], tab.texts(".stepper small")) == ("step 200", [""])

    tab.click('[title="Next sample"]')
    assert (tab.choice[2], tab.texts(".stepper small")) == ("step 300", ["at step 200"])
    sizes = (
        gradient_size(layerboard.read(logs / run), "dense1")[-1] for run in ("dead", "healthy")
    )
    assert tab.texts(".curves .reading")[0] == "{:.3g} at 200{:.3g}".format(*sizes)


def test_unlike_models_can_be_compared(tab):
    tab.open("healthy").compare("deep").filter("dense1, stem").click(".label", "stem")
    assert np.isnan(tab.map(0)[tab.labels.index("stem")]).all()
    assert np.isnan(tab.map(1)[tab.labels.index("dense1")]).all()


def test_logged_text_stays_text(tab):
    tab.open("<b>markup").compare("healthy").point_at(tab.labels.index(HOSTILE), 0)
    for place in (".finding code", ".details h2", ".tooltip code"):
        assert tab.texts(place)[0] == HOSTILE
    assert tab.texts(".run-title b")[0] == "<b>markup"
    assert tab.find("img").count() == 0


def test_a_run_that_lacks_something_says_what_to_do(tab):
    assert tab.open("weights-only").choice[0] == "Weight size"
    expect(tab.measure("Gradient size").find(".blank")).to_contain_text("kinds=")
    tab.compare("healthy").compare("")
    expect(tab.open("scalars-only").find(".notice")).to_contain_text("watch(model)")


def test_a_run_that_cannot_be_read_does_not_leave_another_on_show(tab):
    tab.open("dead")
    tab.page.route("**/overview?run=unreadable*", lambda route: route.fulfill(status=500, body="X"))
    assert tab.open("unreadable").find(".trouble").inner_text().endswith("drawn. X")
    assert tab.find("main").is_hidden()
    assert tab.texts(".finding") == []

    with tab.page.expect_response("**/overview?run=unreadable*"):
        tab.page.locator("app-header-reload button").click()
    assert tab.open("dead").choice[:2] == ("Dead share", "dense3")
    assert tab.find(".trouble").is_hidden()
    tab.page.unroute_all()
    tab.errors[:] = [each for each in tab.errors if "run=unreadable" not in each]


def test_a_run_with_no_training_step_is_not_called_healthy(tab):
    assert tab.open("untrained").choice[0] == "Weight size"
    assert tab.texts(".findings")[0].startswith("No training step was sampled")


def test_a_phone_has_room_for_the_controls_and_the_map(tab):
    tab.open("<b>markup").resize(400)
    controls = tab.find(".toolbar :is(select, button, input)")
    right = max(controls.evaluate_all("all => all.map((c) => c.getBoundingClientRect().right)"))
    cells = tab.find(".cells").first.bounding_box()
    assert right <= 400
    assert cells["width"] > 120


def test_on_a_phone_the_panel_opens_in_sight_and_leaves_the_chosen_row_in_sight(tab):
    tab.open("deep").resize(390, 780)
    if tab.find(".expanded").count():
        tab.click(".handle")
    assert tab.find(".curve").first.is_hidden()

    tab.click(".label .name", "head")
    expect(tab.find(".details h2")).to_have_text("head")
    expect(tab.find(".curve .scatterlayer").first).to_be_in_viewport()
    row, sheet = (tab.find(each).bounding_box() for each in (".selected", ".details"))
    assert 0 < row["y"] < sheet["y"] - row["height"]


def test_the_page_follows_tensorboards_theme(tab):
    def looks():
        tab.settle()
        text = tab.find(".loss .xtick text").first.evaluate("node => node.style.fill")
        return text, tab.frame.evaluate("getComputedStyle(document.body).backgroundColor")

    def choose(theme):
        tab.page.locator("app-header-dark-mode-toggle button").click()
        tab.page.get_by_role("menuitem", name=theme).click()
        expect(tab.find("html")).to_have_attribute("data-theme", theme.lower())
        expect(tab.page.get_by_role("menu")).to_have_count(0)

    tab.open("healthy")
    light = looks()
    choose("Dark")
    dark = looks()
    choose("Light")
    assert dark == ("rgb(163, 170, 181)", "rgb(30, 31, 34)")
    assert looks() == light != dark


def test_nothing_is_fetched_from_elsewhere(tab, server):
    assert any("plotly.js" in url for url in tab.requests)
    assert all(url.startswith((server.root, "data:", "blob:")) for url in tab.requests)
