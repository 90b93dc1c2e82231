"""The tab's address holds the view."""

import pytest
from playwright.sync_api import expect

from tests.viewer.tab import Tab
from tests.viewer.training import HOSTILE


def view(tab):
    filter_text = tab.frame.get_by_label("Filter layers").input_value()
    return tab.choice, tab.labels, tab.texts(".run-title b"), filter_text


def test_a_copied_address_opens_the_same_view(tab, browser):
    tab.open("<b>markup").compare("healthy").measure("Update ratio").filter("img, dense4 & 100%, 2")
    tab.click_cell(tab.labels.index(HOSTILE), 6)
    assert tab.choice == ("Update ratio", HOSTILE, "step 32")
    assert tab.address.startswith("#layerboard&lb.run=%3Cb%3Emarkup&lb.compare=healthy&")

    other = Tab(browser)
    other.page.goto(tab.page.evaluate("location.href"))
    assert view(other.enter_frame()) == view(tab)
    assert view(other.reload()) == view(tab)
    other.check_console()
    other.close()


@pytest.mark.one_browser
def test_the_address_holds_a_place_that_came_from_another_runs_finding(tab):
    assert tab.open("dead").address == "#layerboard&lb.run=dead"
    place = ("Dead share", "dense3", "step 300")
    assert tab.open("healthy").choice == place
    address = tab.address
    assert tab.reset().go(address).choice == place


def test_a_link_opens_the_block_of_its_layer_its_zoom_and_its_panel(tab):
    place = "lb.run=deep&lb.measure=activations&lb.layer=blocks.30.relu&lb.step=4&lb.zoom=1_8"
    assert tab.go(f"#layerboard&{place}").choice == ("Activation size", "blocks.30.relu", "step 4")
    expect(tab.find(".label", "blocks.30.relu")).to_be_in_viewport()
    assert tab.map().shape[1] == 4
    assert tab.go(f"#layerboard&{place}&lb.panel=data").texts(".details h3")[0].startswith("Inputs")


@pytest.mark.one_browser
def test_back_returns_to_the_run_before_and_then_to_all_runs(tab):
    tab.open("dead").click_cell(0, 3).press("ArrowDown").open("healthy").press("ArrowDown")
    tab.page.evaluate("history.back()")
    expect(tab.find(".menu .name").first).to_have_text("dead")
    assert tab.settle().choice == ("Dead share", "dense2", "step 4")
    tab.page.evaluate("history.back()")
    expect(tab.find(".sweep")).to_be_visible()


@pytest.mark.one_browser
def test_the_view_outlasts_a_visit_to_another_tab(tab):
    tab.open("healthy").click_cell(2, 3)
    for name in ("Text", "Layers"):
        tab.page.get_by_role("tab", name=name).click()
    expect(tab.find(".board")).to_be_visible()
    assert tab.settle().choice == ("Gradient size", "dense3", "step 4")
    assert tab.address.startswith("#layerboard&lb.run=healthy&lb.measure=gradients&lb.layer=dense3")


@pytest.mark.one_browser
def test_a_link_that_makes_no_sense_shows_what_it_can(tab):
    tab.go("#layerboard&lb.run=healthy&lb.measure=x&lb.layer=z&lb.step=soon&lb.zoom=9&lb.compare=y")
    assert tab.choice == ("Gradient size", "dense1", "step 300")
    assert tab.texts(".remark")[0].startswith("y is not there")
    assert "never-was is not under" in tab.go("#layerboard&lb.run=never-was").texts(".notice")[0]
    assert tab.click(".notice button").find(".sweep").is_visible()
