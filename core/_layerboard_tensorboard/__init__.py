"""The entry point by which TensorBoard finds the Layers tab.

An error while an entry point is imported stops TensorBoard from starting. So this one stands
outside the `layerboard` package, and imports none of it until TensorBoard asks for the plugin.
"""

import sys
from typing import Any

from tensorboard.plugins.base_plugin import TBLoader


class Loader(TBLoader):  # type: ignore[misc]
    def load(self, context: Any) -> Any:
        try:
            from layerboard.viewer.plugin import LayersPlugin

            return LayersPlugin(context)
        except Exception as error:
            print(
                f"layerboard: TensorBoard starts without the Layers tab ({type(error).__name__}: "
                f"{error}). Reinstall layerboard with its `viewer` extra.",
                file=sys.stderr,
            )
            return None
