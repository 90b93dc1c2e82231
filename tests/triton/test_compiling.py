"""What the interpreter cannot show: that the kernels compile, once, to code that suits a GPU."""

import json

import pytest

from tests.support.processes import python_processes

# The smallest limit of any GPU that Triton supports.
MOST_SHARED_BYTES = 64 << 10


@pytest.mark.parametrize(
    ("capability", "dtype", "size"),
    [
        (80, "float32", 1024),
        (80, "float16", 1021),
        (80, "float8_e4m3fn", 1024),
        (90, "bfloat16", 1024),
        (90, "float32", 1021),
        (90, "float64", 1024),
    ],
)
def test_the_kernels_compile_ahead_of_time(capability, dtype, size, tmp_path):
    environment = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = ["-m", "tests.triton.compile_ahead", capability, dtype, size]
    (output,) = python_processes(command, [environment])
    reports = json.loads(output.splitlines()[-1])
    assert [each["kernel"] for each in reports] == ["survey", "settle", "count"]
    for each in reports:
        assert each["target"] == f"sm_{capability}"
        assert each["compilations"] == 1, "other tensors of this dtype would compile it anew"
        assert each["shared"] <= MOST_SHARED_BYTES
        assert each["spilled"] <= 64
        assert each["loads_vectors"] or size % 8
        assert not {"setp", "min", "max", "mul"} & {*each["flushing"]}, "subnormals become zeros"
