"""Runs that begin, grow and vanish under an open tab, and servers that go away."""

import shutil
import urllib.request
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from layerboard import Writer
from tests.faults import s3
from tests.viewer.browser import layerboard_show, tensorboard
from tests.viewer.tab import Tab
from tests.viewer.training import Training, poison, shallow

# Hands the page's timer to the test, so that only what the test does can bring news.
HELD_TIMER = "if (window !== top) window.setInterval = (tick) => (window.tick = tick);"


def poll_until(tab, selector, text):
    shown = "([where, text]) => (tick(), document.querySelector(where).textContent.includes(text))"
    tab.frame.wait_for_function(shown, arg=[selector, text], polling=200)


@pytest.mark.one_browser
def test_the_tab_follows_a_live_run(browser, tmp_path):
    """It begins after TensorBoard, which has its Python reader and a path prefix."""
    logs = tmp_path / "logs"
    with tensorboard(f"--logdir_spec=mine:{logs}", "--path_prefix=/some/where") as server:
        assert server.root.endswith("/some/where/")
        tab = Tab(browser)
        tab.page.add_init_script(HELD_TIMER)
        tab.page.goto(f"{server.root}#layerboard")
        notice = tab.enter_frame().find(".notice")
        expect(notice).to_contain_text(f"There is no run under {logs}")
        expect(notice).to_contain_text("callbacks=[Board()]")

        # The page does not stay on a run with no layers, if that is merely the first to appear.
        with Writer(logs / "a-strangers") as writer:
            writer.add_scalar("loss", 1.0, 0)
        poll_until(tab, ".notice", "mine/a-strangers has no sampled step")

        model = shallow()
        training = Training(model, logs / "live", before_step=poison(model.dense2, 32)).until(4)
        tab.page.locator("app-header-reload button").click()
        expect(tab.find(".stepper output")).to_have_text("step 4")
        assert tab.settle().map().shape == (5, 4)
        assert tab.texts('[aria-label="Run"] option') == ["mine/a-strangers", "mine/live"]

        # Until the user chooses a step, the page stays on the latest.
        tab.click(".label", "dense4")
        tab.find(".label", "dense1").focus()
        training.until(16)
        poll_until(tab, ".stepper output", "step 16")
        assert tab.settle().texts(":focus .name") == ["dense1"]

        tab.settle().click_cell(3, 2)
        training.until(32)
        poll_until(tab, ".findings", "NaN or infinity in dense2 (")
        assert tab.settle().map().shape == (5, 7)
        assert tab.choice == ("Gradient size", "dense4", "step 2")

        tab.find(".finding").focus()
        training.until(64).watcher.close()
        poll_until(tab, ".loss", "64")
        assert tab.settle().find(".finding:focus").count() == 1
        assert tab.choice[2] == "step 2"
        assert tab.click(".latest").choice[2] == "step 64"
        # TensorBoard itself asks for its fonts without the prefix.
        tab.errors[:] = [each for each in tab.errors if "/font-roboto/" not in each]
        tab.check_console()

    tab.close()


def held(browser, server, address=""):
    tab = Tab(browser)
    tab.page.add_init_script(HELD_TIMER)
    tab.page.goto(server.address + address)
    return tab.enter_frame()


@pytest.mark.one_browser
def test_the_training_panel_grows_between_samples(browser, tmp_path):
    training = Training(shallow(), tmp_path / "logs" / "live", every=100).until(4)
    with layerboard_show() as server:
        tab, chart = held(browser, server), "[data-key=loss] .scalars"
        tab.settle().click(".tabs button", "Training")
        assert len(tab.traces(chart)[0]["y"]) == 5
        asked = []
        tab.page.on("request", lambda request: asked.append(urlsplit(request.url).path))
        training.until(9)
        grown = "(where) => (tick(), document.querySelector(where).data[0].y.length === 10)"
        tab.frame.wait_for_function(grown, arg=chart, polling=200)
        # The map and the layers, which cost far more, are as they were.
        assert {each.rpartition("/")[2] for each in asked} == {"catalogue", "overview", "training"}
        tab.check_console()
        tab.close()
    training.watcher.close()


def test_a_sweep_is_followed_through_a_warning_a_deletion_and_a_restart(browser, logs, tmp_path):
    for name in ("healthy", "doomed"):
        shutil.copytree(logs / "healthy", tmp_path / "logs" / name)
    training = Training(shallow(dead=True), tmp_path / "logs" / "live").until(0)
    with layerboard_show() as server:
        tab = held(browser, server)
        poll_until(tab, ".sweep header", "3 runs: 3 healthy")
        training.until(8)
        poll_until(tab, ".sweep header", "3 runs: 1 sick, 2 healthy")

        # It opens on its finding, and is followed once it is seen to grow.
        assert tab.open("live").choice == ("Dead share", "dense3", "step 2")
        training.until(16)
        poll_until(tab, ".stepper output", "step 16")
        assert tab.settle().click_cell(0, 3).press("End").choice[1:] == ("dense1", "step 16")
        training.until(32).watcher.close()
        poll_until(tab, ".stepper output", "step 32")
        assert "lb.step=latest" in tab.address

        tab.open("doomed")
        shutil.rmtree(tmp_path / "logs" / "doomed")
        poll_until(tab, ".notice", "doomed is not under logs")
        assert tab.settle().find("main").is_hidden()
        assert tab.open("healthy").find(".remark").is_visible()

    # Neither a new drawing nor another poll may take the banner away.
    poll_until(tab, ".trouble", "TensorBoard is not answering")
    for act in (lambda: tab.resize(1300), lambda: tab.press("ArrowLeft")):
        act()
        assert tab.find(".trouble").is_visible()
        assert tab.find(".remark", "No findings").is_hidden()
        assert tab.find(".heat-map").first.is_visible()
        tab.frame.evaluate("tick()")

    with layerboard_show("--port", urlsplit(server.root).port):
        tab.frame.wait_for_function(
            "tick(), document.querySelector('.trouble').hidden", polling=200
        )
        assert tab.find(".remark", "No findings").is_visible()
    tab.close()


@pytest.mark.one_browser
def test_the_tab_reads_an_s3_folder(browser, logs):
    store = s3.Server()
    local = {"healthy": logs / "healthy", "sweep/dead": logs / "dead"}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for name, folder in local.items():
        (file,) = folder.iterdir()
        url = f"{store.environment['AWS_ENDPOINT_URL']}/bucket/logs/{name}/{file.name}"
        headers = {"Content-Type": "application/octet-stream"}
        opener.open(urllib.request.Request(url, file.read_bytes(), headers, method="PUT")).close()

    with layerboard_show("s3://bucket/logs", environment=store.environment) as server:
        tab = held(browser, server)
        poll_until(tab, ".sweep header", "2 runs: 1 sick, 1 healthy")
        assert tab.click(".sweep a", "sweep/dead").choice == ("Dead share", "dense3", "step 2")
        assert (tab.map()[2] >= 30 / 32).all()
        tab.scroll_to_tensor(0)
        tab.check_console()
        tab.close()
    store.stop()
