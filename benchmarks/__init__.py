"""What layerboard costs. `python -m benchmarks` measures it."""

import os
import sys
import types

# TensorBoard's switch for not using TensorFlow, with which the other writers are much slower.
# Keras's own callback does need it.
if "KERAS_BACKEND" not in os.environ:
    sys.modules["tensorboard.compat.notf"] = types.ModuleType("notf")
