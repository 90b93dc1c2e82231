"""The writer, the reader and the import."""

import itertools
import subprocess
import sys
import time

import numpy as np
import tensorboardX
from torch.utils.tensorboard import SummaryWriter

import layerboard
from benchmarks.measure import best, report
from layerboard.layers import Call, Layer, Parameter
from layerboard.recorder.options import Options
from layerboard.recorder.recorder import Recorder
from layerboard.recorder.sample import Sample
from layerboard.stats import host

RANDOM = np.random.default_rng(0)
FOLDERS = (f"run_{number}" for number in itertools.count())


def histogram_time(writer, values, repeat=7):
    return best(lambda: (writer.add_histogram("x", values, 0), writer.flush()), repeat)


def histograms():
    values = RANDOM.standard_normal(1 << 24, np.float32)
    read, ours = best(values.max), histogram_time(layerboard.Writer("ours"), values)
    stock = histogram_time(SummaryWriter("stock"), values, 3)
    other = histogram_time(tensorboardX.SummaryWriter("other"), values, 3)
    times = {
        "one read": read,
        host.kernel_name(): ours,
        "SummaryWriter": stock,
        "tensorboardX": other,
    }
    for name, seconds in times.items():
        report(f"16 M float32: {name}", f"{seconds / values.size * 1e9:.2f} ns a value")
    report("against SummaryWriter", f"{stock / ours:.0f}x faster", "12x", stock / ours >= 12)
    report("against one read", f"{ours / read:.1f}x slower", "5x", ours / read <= 5)


def imports():
    def seconds(statement):
        timed = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
        return float(subprocess.check_output([sys.executable, "-c", timed]))

    needed = "import numpy; from google.protobuf import descriptor_pb2, message_factory"
    statements = (needed, "import layerboard", "from layerboard import Writer")
    floor, *ours = np.min([[seconds(each) for each in statements] for _ in range(15)], axis=0)
    for statement, taken in zip(statements[1:], ours, strict=True):
        figure = f"{taken * 1e3:.0f} ms, {taken / floor:.2f}x NumPy and protobuf"
        report(statement, figure, "1.5x", taken / floor <= 1.5)


def write_and_read(layers=100, values=4096, steps=20):
    weights = RANDOM.standard_normal((values // 64, 64), np.float32) * 0.1
    gradients, outputs, names = weights / 100, weights * 10, [f"layer_{n}" for n in range(layers)]
    folder, start = next(FOLDERS), time.process_time()
    recorder = Recorder(Options.parse({"logdir": folder, "every": 1, "strict": True}), "none")
    recorder.start(0)
    parameters = (Parameter("weight", weights.shape, "float32"),)
    calls = [Call(name, (number - 1 if number else "input",)) for number, name in enumerate(names)]
    recorder.describe(
        [Layer(name, "Dense", "dense", parameters=parameters) for name in names], calls
    )
    for step in range(steps):
        sample = Sample(step)
        for name in names:
            sample.activations[name, 0] = [host.measure(outputs, -1)]
            sample.weights[name, "weight"] = host.measure(weights)
            sample.gradients[name, "weight"] = host.measure(gradients)
        recorder.commit(sample)
    recorder.finish()
    return time.process_time() - start, best(lambda: layerboard.read(folder), 1)


def scaling():
    def times(**size):
        return np.min([write_and_read(**size) for _ in range(7)], axis=0)

    base = times()
    for name, size in {"layers": 1000, "values": 40960, "steps": 200}.items():
        writing, reading = times(**{name: size}) / base
        figure = f"writing {writing:.1f}x, reading {reading:.1f}x"
        report(f"ten times the {name}", figure, "10x", max(writing, reading) <= 10)


histograms()
imports()
scaling()
