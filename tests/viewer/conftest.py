import warnings

import pytest

from layerboard import LayerboardWarning, Writer
from tests.viewer import training
from tests.viewer.browser import chromium, tensorboard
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


@pytest.fixture(scope="session")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def server(logs):
    """Plain `tensorboard --logdir logs`, with the Rust reader."""
    with tensorboard(f"--logdir={logs}", "--load_fast=true") as server:
        yield server


@pytest.fixture(scope="session")
def _shared_tab(browser, server):
    tab = Tab.in_tensorboard(browser, server.root)
    yield tab
    tab.close()


@pytest.fixture
def tab(_shared_tab):
    """One page for many tests, as TensorBoard's own takes seconds to load."""
    _shared_tab.reset()
    yield _shared_tab
    _shared_tab.check_console()
