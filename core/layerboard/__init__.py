"""Every layer's weights, activations, gradients and updates in TensorBoard.

The names in `__all__` are public, here and in the adapters `layerboard.keras`, `.torch`,
`.lightning` and `.tf1`. Every other module is private.
"""

from pkgutil import extend_path

# The adapters live under a second source root.
__path__ = extend_path(__path__, __name__)

from layerboard.diagnosis.finding import Finding
from layerboard.events.reader import read
from layerboard.events.run import Run
from layerboard.events.writer import Writer
from layerboard.notices import LayerboardWarning

__all__ = ["Finding", "LayerboardWarning", "Run", "Writer", "read"]
__version__ = "0.1.0"
