"""What layerboard costs. `python -m benchmarks` measures it."""

import sys
import types

# TensorBoard's switch for not using TensorFlow, with which the other writers are much slower.
sys.modules["tensorboard.compat.notf"] = types.ModuleType("notf")
