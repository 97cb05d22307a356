"""Runs damaged models in a child process, under caps on memory and time.

As a script it is that child: ``fuzzing.py CORPUS SEED FIRST STOP``. It prints the number of each trial as
that starts, and any fault after it.
"""

import faulthandler
import os
import pickle
import re
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from contextlib import contextmanager

import numpy as np
import onnx
from damage import damaged, pick
from processes import IS_SANITIZED, run
from systems import IS_WINDOWS

import fastnorm.onnx
from fastnorm._native.runtime import _pool
from fastnorm.runtime import isa
from fastnorm.runtime.precision import PRECISIONS

if not IS_WINDOWS:
    import resource

SECONDS, MEMORY_LIMIT, MEGABYTES = 20 if IS_SANITIZED else 5, 16 << 20, 1024
LARGEST_MODEL = 100_000
CLEAR = re.compile(
    r"^cannot load the model: |^[\w.]+ node b?['\"]|"
    r"\binput ['\"]|memory_limit|(2\*\*63|\d{19}) bytes|as an output"
)
# What Python says when code meets something that it did not expect.
UNCLEAR = re.compile(
    r"has no attribute|NoneType|(tuple|list) index|values to unpack|by zero|positional argument|keyword"
    r"|not subscriptable|not iterable|unsupported operand|not supported between|Tracer"
    r"|object cannot be|': \S*$"
)


class Overdue(BaseException):
    pass


def _interrupt(*_):
    raise Overdue


def _outcome(function, *arguments):
    """The result, or None after a clear error."""
    try:
        return function(*arguments)
    except (ValueError, TypeError, MemoryError) as error:
        if not CLEAR.search(str(error)) or UNCLEAR.search(str(error)):
            raise
    return None


def _load(data, precision):
    return fastnorm.onnx.load(data, precision=precision, memory_limit=MEMORY_LIMIT)


def _kinds(results):
    return results and [(result.shape, result.dtype) for result in results]


def _try(data, feeds, precision):
    if (model := _outcome(_load, data, precision)) is None:
        return "refused"
    outcomes = [_outcome(model.run, None, feed) for feed in feeds]
    if outcomes[0] is not None and outcomes[-1] is not None:
        # A plan that was made for other inputs must not let through what a new one would refuse.
        assert _kinds(outcomes[-1]) == _kinds(_outcome(_load(data, precision).run, None, feeds[-1])), (
            "a guard is missing"
        )
    return "failed" if outcomes[0] is None else "answered"


def trial(corpus, seed, number):
    rng = np.random.default_rng([seed, number])
    isa.select(pick(rng, isa.AVAILABLE))
    return *damaged(rng, *pick(rng, pick(rng, corpus))), pick(rng, PRECISIONS)


@contextmanager
def _posix_alarm(seconds):
    faulthandler.register(signal.SIGXCPU, chain=True)
    signal.signal(signal.SIGPROF, _interrupt)
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 2 * SECONDS, resource.RLIM_INFINITY))
    signal.setitimer(signal.ITIMER_PROF, seconds, 0.1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


@contextmanager
def _windows_alarm(seconds):
    def watch():
        while not finished.wait(0.1):
            if time.process_time() > due:
                signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, _interrupt)
    finished, due = threading.Event(), time.process_time() + seconds
    threading.Thread(target=watch).start()
    try:
        yield
    finally:
        finished.set()


def _within_time(data, feeds, precision):
    # A damaged Loop may rightly never end, but it must answer a signal. If nothing does, the limit kills.
    may_be_endless = b"Loop" in data
    try:
        with (_windows_alarm if IS_WINDOWS else _posix_alarm)(SECONDS / 10 if may_be_endless else SECONDS):
            return _try(data, feeds, precision)
    except Overdue:
        if may_be_endless:
            return "interrupted"
        raise


def main(path, seed, first, stop):
    with open(path, "rb") as file:
        corpus = pickle.load(file)
    faulthandler.enable()
    _pool.set_poisoning(True)
    fastnorm.set_num_threads(2)
    if sys.platform == "linux" and not IS_SANITIZED:
        with open("/proc/self/statm") as file:
            most = int(file.read().split()[0]) * resource.getpagesize() + (MEGABYTES << 20)
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
    for number in range(first, stop):
        data, feeds, precision = trial(corpus, seed, number)
        print(number, end=" ", flush=True)
        try:
            print(_within_time(data, feeds, precision))
        except (Exception, Overdue):
            print("FAULT", repr(traceback.format_exc()))


def write_corpus(path, groups):
    """`groups` are lists of models, each with its feed. All groups are drawn from equally often."""
    corpus = [
        [
            (model.SerializeToString(), feed)
            for model, feed in group
            if model.ByteSize() + sum(array.nbytes for array in feed.values()) < LARGEST_MODEL
        ]
        for group in groups
    ]
    path.write_bytes(pickle.dumps(corpus := list(filter(None, corpus))))
    return corpus


def described(data, feeds, precision):
    try:
        text = onnx.printer.to_text(onnx.load_model_from_string(data))
    except Exception:
        text = repr(data)
    kinds = [{name: (x.dtype.name, x.shape) for name, x in feed.items()} for feed in feeds]
    return f"{text[:3000]}\n{kinds}\n{precision=}"


def assert_no_fault(path, groups, seed, trials):
    corpus, options = write_corpus(path, groups), os.getenv("ASAN_OPTIONS", "")
    command = sys.executable, __file__, *map(str, (path, seed, 0, trials))
    child = run(*command, timeout=600 + trials, ASAN_OPTIONS=f"{options}:max_allocation_size_mb={MEGABYTES}")
    lines = [line.split(" ", 2) for line in child.stdout.splitlines()]
    assert lines, child.stderr
    for number, outcome, *report in lines:
        assert outcome not in ("FAULT", ""), "\n".join(
            [
                f"trial {number} of seed {seed}",
                described(*trial(corpus, seed, int(number))),
                report[0].replace("\\n", "\n") if report else child.stderr[-6000:],
            ]
        )
    counts = Counter(outcome for _, outcome in lines)
    assert not child.returncode and len(lines) == trials, child.stderr
    assert min(counts["answered"], counts["failed"], counts["refused"]) > trials / 20, counts


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
