"""Builds the host kernel. Without a compiler the install goes on, and NumPy does its work."""

import sys

from setuptools import Extension, setup

# No fused multiply-add: a value must fall in the same bucket as under NumPy.
GCC_FLAGS = [
    *("-O3", "-g0", "-fopenmp-simd"),
    *("-fno-trapping-math", "-fno-math-errno", "-ffp-contract=off"),
]
# Without it, MSVC knows neither `restrict` nor the rest of C11.
MSVC_FLAGS = ["/std:c11"]

setup(
    ext_modules=[
        Extension(
            "layerboard.stats._kernel",
            sources=["core/layerboard/stats/_kernel.c"],
            depends=["core/layerboard/stats/_passes.h", "core/layerboard/stats/_row.h"],
            extra_compile_args=MSVC_FLAGS if sys.platform == "win32" else GCC_FLAGS,
            libraries=[] if sys.platform == "win32" else ["m"],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
