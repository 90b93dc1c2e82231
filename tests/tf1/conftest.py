import os

import pytest

os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")


@pytest.fixture(autouse=True)
def graph():
    """A graph of each test's own. Eager execution stays on for the Keras 2 tests."""
    from tests.tf1.graphs import new_graph

    with new_graph() as made:
        yield made


@pytest.fixture
def control_flow(request):
    import tensorflow.compat.v1 as tf

    was_on = tf.control_flow_v2_enabled()
    switch = {True: tf.enable_control_flow_v2, False: tf.disable_control_flow_v2}
    switch[request.param == "v2"]()
    yield
    switch[was_on]()
