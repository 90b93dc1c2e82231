import functools
import warnings

import pytest

from layerboard import LayerboardWarning, Writer
from tests.viewer import training
from tests.viewer.browser import browsers, tensorboard
from tests.viewer.tab import Tab


@pytest.fixture(autouse=True)
def _findings_are_expected():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* at step ", LayerboardWarning)
        yield


@pytest.fixture(scope="session")
def logs(tmp_path_factory):
    """A folder of trained runs, which no test changes."""
    logs = tmp_path_factory.mktemp("shared") / "logs"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* at step ", LayerboardWarning)
        training.train_all(logs)
    for name in ("scalars-only", "unreadable"):  # one test has the second's requests fail
        with Writer(logs / name) as writer:
            writer.add_scalar("loss", 1.0, 0)
    return logs


def pytest_generate_tests(metafunc):
    if "browser_name" in metafunc.fixturenames:
        is_single = metafunc.definition.get_closest_marker("one_browser")
        metafunc.parametrize("browser_name", ["chromium"] if is_single else ["chromium", "firefox"])


@pytest.fixture(scope="session")
def _started():
    with browsers() as started:
        yield started


@pytest.fixture
def browser(_started, browser_name):
    return _started(browser_name)


@pytest.fixture(scope="session")
def server(logs):
    """Plain `tensorboard --logdir logs`, with the Rust reader."""
    with tensorboard(f"--logdir={logs}", "--load_fast=true") as server:
        yield server


@pytest.fixture(scope="session")
def _shared_tab(_started, server):
    return functools.cache(lambda name: Tab.in_tensorboard(_started(name), server.root))


@pytest.fixture
def tab(_shared_tab, browser_name):
    """One page for many tests, as TensorBoard's own takes seconds to load. It shows all runs."""
    tab = _shared_tab(browser_name).reset()
    yield tab
    tab.check_console()
