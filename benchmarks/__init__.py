"""What layerboard costs. `python -m benchmarks` measures it."""
