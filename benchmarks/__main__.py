"""Runs each part in a process of its own, on one thread. Name some parts to run only those."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

PARTS = {
    "core": ("core", {}),
    "torch": ("torch_costs", {}),
    "budget": ("budget", {}),
    "lightning": ("lightning_costs", {}),
    "keras-tensorflow": ("keras_costs", {"KERAS_BACKEND": "tensorflow"}),
    "keras-jax": ("keras_costs", {"KERAS_BACKEND": "jax"}),
    "keras-torch": ("keras_costs", {"KERAS_BACKEND": "torch"}),
    "tensorflow": ("tensorflow_costs", {"STEP": "function"}),
    "tensorflow-eager": ("tensorflow_costs", {"STEP": "eager"}),
    "tensorflow-xla": ("tensorflow_costs", {"STEP": "xla"}),
    "jax": ("jax_costs", {}),
    "tf1": ("tf1_costs", {"TF_USE_LEGACY_KERAS": "1"}),
    "viewer": ("viewer", {}),
    "gpu-counts": ("gpu_counts", {}),
    "gpu": ("gpu", {}),
}
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(
        filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    ),
    "PYTHONDONTWRITEBYTECODE": "",
    "OMP_NUM_THREADS": "1",
    "TF_NUM_INTRAOP_THREADS": "1",
    "TF_NUM_INTEROP_THREADS": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "True",
}


def main(names):
    if unknown := set(names) - set(PARTS):
        sys.exit(f"No part is named {', '.join(unknown)}. The parts are {', '.join(PARTS)}.")
    for name in names or [each for each in PARTS if each != "gpu"]:  # which fails without one
        module, environment = PARTS[name]
        print(f"\n## {name}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            result = subprocess.run(
                [sys.executable, "-m", f"benchmarks.{module}"],
                cwd=folder,
                env=os.environ | ENVIRONMENT | environment,
                stderr=subprocess.PIPE,
                text=True,
            )
        if result.returncode:
            sys.exit(result.stderr)


main(sys.argv[1:])
