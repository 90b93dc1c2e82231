import os

import pytest

os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")


@pytest.fixture(autouse=True)
def graph():
    """A graph of each test's own. Eager execution stays on for the Keras 2 tests."""
    from tests.tf1.graphs import new_graph

    with new_graph() as made:
        yield made
