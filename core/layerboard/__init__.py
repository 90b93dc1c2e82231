"""Every layer's weights, activations, gradients and updates in TensorBoard.

The names in `__all__` are public, here and in the adapters `layerboard.keras`, `.torch`,
`.lightning` and `.tf1`. Every other module is private.
"""

import sys
from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING

# The adapters live under a second source root.
__path__ = extend_path(__path__, __name__)

__all__ = ["Finding", "LayerboardWarning", "Run", "Writer", "read"]
__version__ = "0.1.0"

# Each name loads on first use, so a job that only writes never pays for the reader.
_HOMES = {
    "Finding": "diagnosis.finding",
    "LayerboardWarning": "notices",
    "Run": "events.run",
    "Writer": "events.writer",
    "read": "events.reader",
}
# Loading an adapter loads its framework, so these are only pointed to.
_IN_ADAPTERS = {
    "Board": "keras",
    "watch": "torch",
    "BoardLogger": "lightning",
    "optimize_loss": "tf1",
    "create_train_op": "tf1",
    "summarize_layers": "tf1",
    "watcher_of": "tf1",
}

if TYPE_CHECKING:
    from layerboard.diagnosis.finding import Finding
    from layerboard.events.reader import read
    from layerboard.events.run import Run
    from layerboard.events.writer import Writer
    from layerboard.notices import LayerboardWarning
else:

    def __getattr__(name):
        if adapter := _IN_ADAPTERS.get(name):
            # `from … import` would replace the message of an AttributeError, which `hasattr` needs.
            importing = sys._getframe(1).f_code.co_name == "_handle_fromlist"
            error = ImportError if importing else AttributeError
            raise error(f"{name} is in an adapter: `from layerboard.{adapter} import {name}`")
        if name not in _HOMES:
            raise AttributeError(f"module 'layerboard' has no attribute {name!r}")
        return getattr(import_module(f"layerboard.{_HOMES[name]}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})
