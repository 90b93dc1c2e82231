import logging

import pytest


def pytest_collection_modifyitems(items):
    # Lightning's advice on workers, intervals and the like.
    for item in items:
        if item.path.parent.name == "lightning":
            for module in ("lightning", "pytorch_lightning"):
                item.add_marker(pytest.mark.filterwarnings(f"ignore:::{module}"))
                logging.getLogger(module).setLevel(logging.ERROR)
