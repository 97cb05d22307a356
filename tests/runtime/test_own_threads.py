"""The team with threads of its own, as in a build without OpenMP, and either team when threads are scarce."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import workload
from arrays import assert_same_bits, normal
from processes import IS_SANITIZED, MEGABYTES, python

import fastnorm as fn
from fastnorm._native.runtime import _team
from fastnorm.runtime.threads import openmp_stack_bytes

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc")
# The start of a source for `python`. The kernel has been loaded, and no helper has started.
START = """
        import os, threading, numpy as np, fastnorm as fn
        from arrays import normal
        team, x = fn._native.runtime._team, normal((600, 1000))
        team.set_adapting(False)
        fn.set_num_threads(1)
        expected, earlier = fn.layer_norm(x), set(os.listdir("/proc/self/task"))
        is_right = lambda: np.array_equal(fn.layer_norm(x), expected)
        helpers = lambda: set(os.listdir("/proc/self/task")) - earlier
"""


@pytest.fixture
def own_threads():
    _team.set_openmp(False)
    yield
    _team.set_openmp(True)
    _team.stop_threads()


def test_any_count_gives_the_same_bits(own_threads):
    digests = set()
    for count in (1, 2, 7, 3):
        fn.set_num_threads(count)
        digests.add(workload.digest())
    assert len(digests) == 1


def test_python_threads_may_run_calls_and_plans_at_once(own_threads):
    x, plan = normal((128, 1024)), fn.compile(lambda x: fn.layer_norm(fn.layer_norm(x).T @ x[:, :64]))
    calls = [fn.layer_norm, plan]
    fn.set_num_threads(1)
    expected = [call(x) for call in calls]
    fn.set_num_threads(3)
    with ThreadPoolExecutor(4) as pool:
        for found, wanted in zip(pool.map(lambda call: call(x), calls * 40, timeout=60), expected * 40):
            assert_same_bits(found, wanted)


@linux_only
def test_helpers_sleep_when_idle_outlive_their_callers_and_work_again():
    source = f"""{START}
        import pathlib, signal, time
        def of_helpers(name):
            texts = [pathlib.Path(f"/proc/self/task/{{task}}/status").read_text() for task in first]
            return [text.split(f"\\n{{name}}:")[1].split()[0] for text in texts]
        def naps():
            while set(of_helpers("State")) != {{"S"}}:
                time.sleep(0.01)
            return of_helpers("voluntary_ctxt_switches")
        team.set_openmp(False)
        fn.set_num_threads(3)
        assert is_right() and len(first := helpers()) == 2
        assert all(int(mask, 16) >> signal.SIGINT - 1 & 1 for mask in of_helpers("SigBlk"))
        before = naps()
        for _ in range(5):
            (caller := threading.Thread(target=is_right)).start()
            caller.join()
            earlier.add(str(caller.native_id))
        assert helpers() == first and naps() != before
        team.stop_threads()
        print(len(helpers()), is_right(), len(helpers()))
    """
    assert python(source) == "0 True 2"


@linux_only
def test_callers_that_come_and_go_end_up_sharing_helpers():
    source = f"""{START}
        fn.set_num_threads(2)
        seen = []
        for _ in range(40):
            (caller := threading.Thread(target=lambda: is_right() and seen.append(helpers()))).start()
            caller.join()
        print(len(seen), len(set.intersection(*seen[-5:])))
    """
    assert python(source) == "40 1"


@linux_only
def test_parent_and_child_have_helpers_after_a_fork_beside_another_caller():
    source = f"""{START}
        team.set_openmp(False)
        fn.set_num_threads(3)
        stop, results = threading.Event(), set()
        def keep_calling():
            while not stop.is_set():
                results.add(is_right())
        (thread := threading.Thread(target=keep_calling)).start()
        for _ in range(8):
            results.add(is_right())
            if (child := os.fork()) == 0:
                os._exit(not (is_right() and len(os.listdir("/proc/self/task")) == 3))
            results.add(os.waitpid(child, 0)[1] == 0)
        stop.set()
        thread.join()
        print(results)
    """
    assert python(source) == "{True}"


@linux_only
@pytest.mark.skipif(IS_SANITIZED, reason="the sanitizer needs its address space")
@pytest.mark.parametrize(
    ("openmp", "room", "variables"),
    [(True, 48, {}), (False, 48, {}), (True, 400, {"OMP_STACKSIZE": "100M"})],
    ids=["OpenMP", "own threads", "large stacks"],
)
def test_little_address_space_means_fewer_threads(openmp, room, variables):
    source = f"""{START}{MEGABYTES}
        team.set_openmp({openmp})
        resource.setrlimit(resource.RLIMIT_AS, (int(megabytes("VmSize") + {room}) << 20, -1))
        fn.set_num_threads(200)
        print(is_right(), 0 < len(helpers()) < 199, np.ones(16 << 20, "B").all())
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        before = helpers()
        fn.set_num_threads(len(before) + 2)
        print(is_right(), helpers() > before)
    """
    assert python(source, **variables).split() == ["True"] * 5


@linux_only
@pytest.mark.parametrize("openmp", [True, False], ids=["OpenMP", "own threads"])
def test_a_limit_on_tasks_means_fewer_threads_for_each_caller(openmp):
    """The limit counts all of a user's tasks, and does not hold for root."""
    source = f"""{START}
        import resource
        team.set_openmp({openmp})
        fn.set_num_threads(8)
        together, results = threading.Barrier(5), []
        def call():
            together.wait()
            results.extend(is_right() for _ in range(3))
            together.wait()
        callers = [threading.Thread(target=call) for _ in range(4)]
        for caller in callers:
            caller.start()
        if os.getuid() == 0:
            os.setuid(54321)
        resource.setrlimit(resource.RLIMIT_NPROC, (20, 20))
        call()
        print(results == [True] * 15)
    """
    assert python(source) == "True"


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, 0),
        ({"OMP_STACKSIZE": " 10 m ", "GOMP_STACKSIZE": "1"}, 10 << 20),
        ({"OMP_STACKSIZE": "large", "GOMP_STACKSIZE": "20000"}, 20000 << 10),
        ({"OMP_STACKSIZE": "2000500B"}, 2000500),
    ],
    ids=str,
)
def test_the_size_of_openmps_stacks(environ, expected):
    assert openmp_stack_bytes(environ) == expected
