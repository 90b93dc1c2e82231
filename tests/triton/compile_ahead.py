"""Compiles the kernels for GPUs that are not there, from the arguments of a real launch.

It runs in a process of its own, since Triton chooses its interpreter when it is imported.
"""

import json
import re
import subprocess
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from layerboard.backends.device.reduction import Given
from layerboard.backends.torch.fused import kernels, launcher

KERNELS = kernels.survey, kernels.settle, kernels.count


def arguments_for(tensors):
    seen = []
    launcher.run_kernels = lambda programs, arguments, *_: seen.extend(arguments)
    group = [launcher.job_for(each, None, Given(), "") for each in tensors]
    launcher.launch(group, group[0].variant)
    return *seen, *launcher.constants(kernels, group[0].variant)


def specialized(kernel, arguments, target):
    """What Triton's own launcher would compile for these arguments."""
    backend, options = make_backend(target), {"num_warps": kernels.WARPS}
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialization, options = bind(*arguments, **options)
    _, *source = kernel._pack_args(backend, options, bound, specialization, options)
    return ASTSource(kernel, *source), str(specialization)


def report(capability, dtype, size):
    target, tensor = GPUTarget("cuda", capability, 32), torch.zeros(size, dtype=dtype)
    for kernel in KERNELS:
        source, key = specialized(kernel, arguments_for([tensor]), target)
        compiled = triton.compile(source, target, {"num_warps": kernels.WARPS})
        others = (arguments_for([tensor.repeat(9)] * count) for count in (1, 2, 16))
        keys = {key, *(specialized(kernel, each, target)[1] for each in others)}
        with open(cubin := f"{kernel.__name__}.cubin", "wb") as file:
            file.write(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin])
        used = {name: int(n) for name, n in re.findall(r"(\w+):(\d+)", usage.decode())}
        ptx = compiled.asm["ptx"]
        yield {
            "kernel": kernel.__name__,
            "target": re.search(r"\.target (sm_\d+)", ptx)[1],
            "compilations": len(keys),
            "registers": used["REG"],
            "spilled": used["STACK"] + used["LOCAL"],
            "shared": compiled.metadata.shared,
            "loads_vectors": bool(re.search(r"ld\.global\.v\d|cp\.async\.c", ptx)),
            "flushing": sorted(set(re.findall(r"(\w+)[.\w]*\.ftz", ptx))),
        }


if __name__ == "__main__":
    capability, dtype, size = sys.argv[1:]
    print(json.dumps(list(report(int(capability), getattr(torch, dtype), int(size)))))
