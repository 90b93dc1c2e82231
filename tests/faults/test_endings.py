"""However a process ends, its log is whole."""

import signal
import time

import pytest

import layerboard
from tests.core import logs
from tests.faults import processes
from tests.support.tensorboard_readers import READERS


def steps(path="run", tag="x"):
    return list(layerboard.read(path).scalars[tag].steps)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("pass", 0),
        ("del writer; import gc; gc.collect()", 0),
        ("sys.exit(3)", 3),
        ("raise RuntimeError", 1),
        ("raise KeyboardInterrupt", -signal.SIGINT),
    ],
)
def test_nothing_is_lost_at_exit(ending, status):
    code = f"""
        writer = Writer("run")
        for step in range(100):
            writer.add_scalar("x", step, step)
        {ending}
    """
    assert processes.run(code, status=status) == ("", [])
    assert steps() == list(range(100))


def test_late_threads_and_exit_handlers_can_still_log():
    processes.run("""
        import atexit, threading
        atexit.register(lambda: Writer("late").add_scalar("x", 0, 0))
        atexit.register(lambda: writer.add_scalar("x", 0, 2))
        writer = Writer("run")
        writer.add_scalar("x", 0, 0)
        def outlive_the_main_thread():
            threading.main_thread().join()
            writer.add_scalar("x", 0, 1)
        threading.Thread(target=outlive_the_main_thread).start()
    """)
    assert (steps(), steps("late")) == ([0, 1, 2], [0])


def test_a_writer_may_be_closed_by_a_finalizer_after_the_exit_handlers():
    processes.run("""
        class Logger:
            def __init__(self):
                self.writer = Writer("run")
            def __del__(self):
                self.writer.add_scalar("x", 0, 1)
                self.writer.close()
        logger = Logger()
        logger.writer.add_scalar("x", 0, 0)
    """)
    assert steps() == [0, 1]


def test_a_writing_thread_that_has_died_is_replaced():
    processes.run("""
        writer = Writer("run")
        writer._entries.destination.put(sys.exit)
        writer.flush()
        writer.add_scalar("x", 0, 0)
    """)
    assert steps() == [0]


def test_a_process_with_no_thread_to_spare_still_logs():
    processes.run("""
        import threading
        threading.stack_size(1 << 50)
        writer = Writer("run", strict=True)
        for step in range(3):
            writer.add_scalar("x", 0, step)
        assert threading.active_count() == 1
    """)
    assert steps() == [0, 1, 2]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_multiprocessing_child_flushes_its_own_writer(method):
    code = """
        import multiprocessing
        early = Writer(__name__)  # a child that is not forked from here makes its own
        def log():
            Writer("child").add_scalar("x", 0, 1)
        if __name__ == "__main__":
            Writer("run").add_scalar("x", 0, 0)
            multiprocessing.get_context(sys.argv[1]).Process(target=log).start()
    """
    processes.run(code, method)
    assert (steps(), steps("child")) == ([0], [1])


def test_ctrl_c_at_any_line_loses_nothing_that_was_logged():
    """A trace function interrupts each line of `add_scalar` and `flush` in turn."""
    output, warnings = processes.run("""
        import itertools
        writer = Writer("run", strict=True)
        def interrupt(frame, event, argument):
            global lines
            # Python delivers no signal between a with block's end and its lock's release.
            source = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
            if "layerboard" not in frame.f_globals["__name__"]:
                return None
            if event == "line" and not source.startswith("with "):
                lines -= 1
                if lines < 0:
                    raise KeyboardInterrupt
            return interrupt
        import linecache
        for step in itertools.count():
            lines = step
            writer.add_scalar("x", 0, step)
            try:
                sys.settrace(interrupt)
                writer.add_scalar("interrupted", 0, step)
                writer.close()
                writer.add_scalar("interrupted", 0, step)
                sys.settrace(None)
                break
            except KeyboardInterrupt:
                writer.flush()
                assert len(layerboard.read("run").scalars["x"].steps) == step + 1
        print(step)
    """)
    assert int(output) > 50
    assert (steps(), warnings) == (list(range(int(output) + 1)), [])


@pytest.mark.parametrize("delay", [0, 0.013, 0.1])
def test_kill_9_leaves_all_that_was_flushed(delay):
    process = processes.start("""
        import itertools
        from tests.core import logs
        session = logs.started(every=1)
        for step in itertools.count():
            logs.sample(session, step).commit()
            session.log(step, {"x": 0.0})
            if step % 5 == 0:
                session.flush()
                print(step, flush=True)
    """)
    first = process.stdout.readline()
    time.sleep(delay)
    process.kill()
    flushed = int((first + process.stdout.read()).split()[-1])
    processes.finish(process, -signal.SIGKILL)
    expected = list(range(flushed + 1))
    assert steps()[: flushed + 1] == expected
    for reader in READERS:
        assert reader("run").steps("a/weights")[: flushed + 1] == expected


@pytest.mark.parametrize("reader", READERS)
def test_a_run_killed_inside_a_record_can_be_resumed(reader):
    logs.record(range(6))
    file = logs.only_file("run")
    file.write_bytes(file.read_bytes()[:-300])
    logs.record(range(3, 8))
    assert steps(tag="loss") == reader("run").steps("loss") == list(range(8))
    assert reader("run").steps("a/weights") == list(range(9))
