"""Every layer's weights, activations, gradients and updates in TensorBoard.

The names in `__all__` are public, here and in the adapters `layerboard.keras`, `.torch`,
`.lightning`, `.transformers`, `.tensorflow`, `.jax` and `.tf1`. Every other module is private.
"""

from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING

from layerboard.tapping import tap  # at once, since a compiler may be the first to ask for it

# The adapters live under a second source root.
__path__ = extend_path(__path__, __name__)

__all__ = ["Finding", "LayerboardWarning", "Run", "Writer", "dataframe", "read", "read_runs", "tap"]
__version__ = "0.1.0"

# Each name loads on first use, so a job that only writes never pays for the reader.
_HOMES = {
    "Finding": "diagnosis.finding",
    "LayerboardWarning": "notices",
    "Run": "run",
    "Writer": "writer",
    "dataframe": "run",
    "read": "run",
    "read_runs": "run",
}
# Loading an adapter loads its framework, so these are only pointed to.
_IN_ADAPTERS = {
    "Board": "keras",
    "watch": "torch",
    "BoardLogger": "lightning",
    "BoardCallback": "transformers",
    "optimize_loss": "tf1",
    "create_train_op": "tf1",
    "summarize_layers": "tf1",
    "watcher_of": "tf1",
}

if TYPE_CHECKING:
    from layerboard.diagnosis.finding import Finding
    from layerboard.notices import LayerboardWarning
    from layerboard.run import Run, dataframe, read, read_runs
    from layerboard.writer import Writer
else:

    def __getattr__(name):
        if adapter := _IN_ADAPTERS.get(name):
            remedy = f"`from layerboard.{adapter} import {name}`"
            raise AttributeError(f"{name} is in an adapter: {remedy}")
        if name not in _HOMES:
            raise AttributeError(f"module 'layerboard' has no attribute {name!r}")
        return getattr(import_module(f"layerboard.{_HOMES[name]}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})
