"""Full, read-only, removed and stalled disks."""

import errno
import fcntl
import os
import re
import shutil
import time
import tracemalloc
import types
from pathlib import Path

import pytest

import layerboard
from layerboard import LayerboardWarning, Writer
from layerboard.storage import sink, worker
from tests.core import logs
from tests.faults import disks, processes
from tests.support.tensorboard_readers import READERS


def number_in(warning):
    return int(re.search(r"([\d,]+) entr", str(warning))[1].replace(",", ""))


@pytest.mark.parametrize("fault", ["full()", "read_only('run')"])
def test_a_failing_disk_warns_once_counts_its_losses_and_recovers(fault):
    _, (failure, count) = processes.run(f"""
        from tests.faults import disks
        writer = Writer("run")
        def log(steps):
            for step in steps:
                writer.add_scalar("x", step, step)
                writer.flush()
        log(range(3))
        with disks.{fault}:
            log(range(3, 23))
        log(range(23, 25))
    """)
    assert re.search("could not write to .*run .*Error.*Free some space", failure)
    assert number_in(count) == 20
    run = layerboard.read("run")
    assert (list(run.scalars["x"].steps), run.skipped) == ([0, 1, 2, 23, 24], [])


def test_a_disk_that_fills_inside_a_record_leaves_no_torn_file():
    _, (_, count) = processes.run("""
        from tests.faults import disks
        writer = Writer("run")
        with disks.full(at=1000):
            for step in range(100):
                writer.add_scalar("x", step, step)
            writer.flush()
        writer.add_scalar("x", 100, 100)
    """)
    files = sorted(Path("run").iterdir())
    assert all(logs.payloads_in(file.read_bytes()) for file in files)
    steps = list(layerboard.read("run").scalars["x"].steps)
    assert (len(files) > 1, steps[0], steps[-1]) == (True, 0, 100)
    assert len(steps) + number_in(count) == 101
    for reader in READERS:
        assert reader("run").steps("x") == steps


def test_a_disk_that_stays_full_gets_no_heap_of_files():
    processes.run("""
        from tests.faults import disks
        writer = Writer("run")
        with disks.full(at=1000):
            for step in range(20):
                writer.add_text("long", "x" * 2000, step)
                writer.flush()
    """)
    assert len(logs.payloads_in(logs.only_file("run").read_bytes())) == 1


def test_what_a_run_needs_once_is_written_when_the_disk_recovers():
    processes.run("""
        from tests.core import logs
        from tests.faults import disks
        logs.record(range(6))
        with disks.full():
            session = logs.started(2, "c", every=1, strict=False, hparams={"lr": 1})
            logs.sample(session, 2, "c").commit()
            session.flush()
        logs.sample(session, 3, "c").commit()
    """)
    run = layerboard.read("run")
    assert ([layer.name for layer in run.layers], run.hparams) == (["c"], {"lr": 1})
    assert list(run.stats["a/weights"].steps) == [0, 1]
    assert list(run.stats["c/weights"].steps) == [3]


def test_the_losses_of_a_dropped_writer_are_still_reported():
    _, (_, count) = processes.run("""
        import gc, threading
        open("file", "w").close()
        Writer("file/run").add_scalar("x", 0, 0)
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join()
        thread = None
        gc.collect()
    """)
    assert number_in(count) == 1


def test_strict_raises_the_disks_error():
    Path("file").touch()
    with pytest.raises(NotADirectoryError):
        Writer("file/run", strict=True)


def test_a_removed_folder_warns_once_and_gets_a_new_file_that_stands_alone():
    session = logs.started(every=1, hparams={"lr": 1})

    def lose_the_folder_twice():
        for step in range(3):
            logs.sample(session, step).commit()
            session.flush()
            if step < 2:
                shutil.rmtree("run")

    with pytest.warns(LayerboardWarning, match="was removed during the run") as caught:
        lose_the_folder_twice()
    assert len(caught) == 1
    run = layerboard.read("run")
    assert (len(run.layers), run.hparams) == (2, {"lr": 1})
    for reader in READERS:
        loaded = reader("run")
        assert (loaded.steps("a/weights"), len(loaded.graph.node)) == ([2], 3)


def test_a_stalled_disk_holds_nothing_up_and_memory_stays_bounded(monkeypatch):
    monkeypatch.setattr(sink, "MOST_QUEUED_BYTES", 1 << 20)
    writer = Writer("run")
    with pytest.warns(LayerboardWarning) as caught:  # noqa: PT031 (one run, several warnings)
        with disks.stalled("run", monkeypatch):
            writer.add_scalar("held up", 0, 0)
            writer.flush()
            tracemalloc.start()
            for step in range(20_000):
                writer.add_scalar("x", step, step)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            writer.close()
        writer.add_scalar("x", 0, 20_000)
        writer.close()
    stall, waiting, dropped = (each.message for each in caught)
    assert "has stalled" in str(stall)
    assert peak < 1.5 * sink.MOST_QUEUED_BYTES
    steps = layerboard.read("run").scalars["x"].steps
    assert steps[-1] == 20_000
    assert number_in(waiting) == len(steps)
    assert number_in(dropped) + len(steps) == 20_001


@pytest.mark.parametrize(
    ("logdir", "root", "name"),
    [("run", "run", r"run/run_[-_0-9a-f]+"), (None, "logs", r"logs/[-_0-9a-f]+")],
)
def test_a_disk_that_has_already_stalled_does_not_hold_up_the_start(
    logdir, root, name, monkeypatch
):
    earlier = logs.record(range(2), logdir=logdir)
    with disks.unanswering(root, monkeypatch) as disk:
        with pytest.warns(LayerboardWarning, match="has stalled"):
            session = logs.started(logdir=logdir, every=1)
        logs.sample(session, 0).commit()
        session.flush()
        # The first question, which is not asked again, and the writing thread.
        assert len(set(disk.callers)) == 2
    logs.sample(session, 1).commit()
    session.finish()
    assert re.fullmatch(name, os.path.relpath(session.logdir))
    assert list(layerboard.read(session.logdir).stats["a/weights"].steps) == [0, 1]
    assert list(layerboard.read(earlier).stats["a/weights"].steps) == [0, 1, 2]
    # The late answer has left no lock behind.
    descriptor = os.open(root, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(descriptor)


def test_a_disk_that_has_already_stalled_does_not_hold_up_a_resume(monkeypatch):
    with disks.unanswering("run", monkeypatch), pytest.warns(LayerboardWarning) as caught:
        session = logs.started(5, strict=False)
    assert "has stalled" in str(caught[-1].message)
    assert re.search(r"run/run_\d{4}-", session.logdir)  # it joins no run that it cannot see
    session.log(5, {"x": 1.0})
    session.flush()
    assert list(layerboard.read(session.logdir).scalars["x"].steps) == [5]


def test_a_writer_that_starts_on_a_stalled_disk_counts_what_it_drops(monkeypatch):
    monkeypatch.setattr(sink, "MOST_QUEUED_BYTES", 10_000)
    with disks.unanswering("run", monkeypatch):
        with pytest.warns(LayerboardWarning, match="has stalled"):
            writer = Writer("run")
        for step in range(100):
            writer.add_scalar("x", step, step)
    with pytest.warns(LayerboardWarning, match="could not be written") as caught:
        writer.close()
    assert len(layerboard.read("run").scalars["x"].steps) + number_in(caught[0].message) == 100


def test_a_run_that_cannot_see_the_others_stays_out_of_them_and_can_be_resumed(monkeypatch):
    def refuse(path):
        raise PermissionError(errno.EACCES, "Permission denied", path)

    logs.record(range(6))
    logs.only_file("run").rename("run/events.out.tfevents.1000000000.earlier")
    with monkeypatch.context() as patch:
        scandir = os.scandir
        patch.setattr(os, "scandir", lambda at: (refuse if at.endswith("/run") else scandir)(at))
        own = logs.record(range(3))
    assert logs.record(range(3, 4)) == own
    assert list(layerboard.read(own).scalars["loss"].steps) == [0, 1, 2, 3]
    assert list(layerboard.read("run").scalars["loss"].steps) == list(range(6))


def test_a_resume_stays_out_of_a_run_that_the_user_has_named_by_date():
    own = logs.record(range(3))
    logs.only_file("run").rename("run/events.out.tfevents.1000000000.earlier")
    other = logs.record(range(6), logdir="run/run_2025-01-31_12-00-00")
    assert logs.record(range(2, 4)) == own
    assert list(layerboard.read(other).scalars["loss"].steps) == list(range(6))


def test_a_network_disk_that_fails_only_on_close_leaves_no_torn_file(monkeypatch):
    writer, close = Writer("run"), os.close
    file = logs.only_file("run")

    def lose_the_end(descriptor):
        close(descriptor)
        os.truncate(file, file.stat().st_size - 5)
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    with pytest.warns(LayerboardWarning) as caught:  # noqa: PT031 (one run, several warnings)
        with monkeypatch.context() as patch:
            patch.setattr(os, "close", lose_the_end)
            writer.add_scalar("x", 0, 0)
            writer.flush()
        writer.add_scalar("x", 1, 1)
        writer.close()
    assert number_in(caught[1].message) == 1
    assert logs.payloads_in(file.read_bytes())
    assert list(layerboard.read("run").scalars["x"].steps) == [1]


def test_one_long_write_to_a_slow_disk_is_no_stall(monkeypatch):
    writer, write, clock = Writer("run", strict=True), os.write, [0.0]

    def at_100_kb_a_second(descriptor, data):
        clock[0] += len(data) / 100_000
        time.sleep(0.06)  # the caller looks at the clock meanwhile
        return write(descriptor, data)

    monkeypatch.setattr(worker, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(os, "write", at_100_kb_a_second)
    writer.add_text("long", "x" * 1_500_000)
    writer.close()
    assert logs.only_file("run").stat().st_size > 1_500_000


def test_a_disk_that_is_only_slow_loses_nothing(monkeypatch):
    monkeypatch.setattr(sink, "MOST_QUEUED_BYTES", 10_000)
    with Writer("run", strict=True) as writer:
        for step in range(1000):
            writer.add_scalar("x", step, step)
    assert len(layerboard.read("run").scalars["x"].steps) == 1000


def test_a_stalled_disk_does_not_hold_up_the_exit():
    _, (stall, waiting) = processes.run("""
        from layerboard.storage import stalls
        from tests.core.logs import only_file
        stalls.DISK_SECONDS = 0.2
        writer = Writer("run")
        file = only_file("run")
        file.unlink()
        os.mkfifo(file)
        writer.add_scalar("x", 0, 0)
    """)
    assert "has stalled" in stall
    assert number_in(waiting) == 1


def test_a_value_that_fails_on_the_writing_thread_costs_only_its_entry():
    session = logs.started(strict=False)
    session.log(0, {"broken": object()})
    with pytest.warns(LayerboardWarning) as caught:  # noqa: PT031 (either call may report it)
        session.log(0, {"x": 1.0})
        session.writer.close()
    assert "could not encode an entry" in str(caught[0].message)
    assert number_in(caught[1].message) == 1
    assert list(layerboard.read("run").scalars) == ["x"]
