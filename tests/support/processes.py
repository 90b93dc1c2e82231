"""Running a test's other processes."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYTHONPATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        bound = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in bound]


def python_processes(arguments, environments=({},), timeout=300):
    """Run Python once in each environment, all at the same time. Returns each one's output."""
    shared = os.environ | {"PYTHONPATH": PYTHONPATH, "GLOO_SOCKET_IFNAME": "lo"}
    logs = [Path(f"process_{number}.log") for number in range(len(environments))]
    processes = []
    try:
        for log, environment in zip(logs, environments, strict=True):
            with log.open("w") as output:
                command = [sys.executable, *map(str, arguments)]
                processes.append(
                    subprocess.Popen(
                        command, env=shared | environment, stdout=output, stderr=output
                    )
                )
        codes = [process.wait(timeout) for process in processes]
    finally:
        for process in processes:
            process.kill()
    outputs = [log.read_text() for log in logs]
    assert not any(codes), "\n".join(outputs)
    return outputs
